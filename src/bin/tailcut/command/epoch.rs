//! `tailcut epoch`.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde_json::json;
use tailcut::{
    LoaderBuilder, LoaderState, OnError, OnLate, Shuffle, Stats,
    blocking::{Dataset, Loader},
    internal::parse_time,
};

use super::{
    accelerator::{Accelerator, Timing},
    epoch_files::{SamplesFile, StateFile},
    failure::{Failure, Outcome},
    job::Job,
    options::{Given, ON_ERROR, ON_LATE, Options, OrAuto, SHUFFLE, Samples, one_of},
    output,
    words::{count, number, percent, size, time},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Samples,
    #[command(flatten)]
    job: Job,
    /// The number of the first epoch [default: 0]
    #[arg(long, value_name = "FIRST")]
    epoch: Option<u64>,
    /// How many epochs to serve [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<u64>,
    /// Samples in a batch
    #[arg(long, value_name = "B", default_value_t = 32)]
    batch_size: usize,
    /// Sleep this long for each batch, as an accelerator would compute
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = parse_time)]
    step: Duration,
    /// The order: full, blocks (shards in shuffled order, mixed within a span) or none
    #[arg(long, value_name = "HOW", default_value = "full")]
    #[arg(value_parser = |text: &str| one_of(text, SHUFFLE))]
    shuffle: Shuffle,
    /// The samples that the block shuffle mixes at a time [default: about 96 MiB of them]
    #[arg(long, value_name = "N")]
    span: Option<u64>,
    /// Lay the block shuffle out for this many readers, so that every world size has the same steps
    #[arg(long, value_name = "N")]
    lanes: Option<u64>,
    /// Serve each sample exactly once over all ranks: never pad, swap or replace
    #[arg(long)]
    eval: bool,
    /// Cut every rank to the same number of whole batches, in place of padding
    #[arg(long)]
    drop_last: bool,
    /// The most samples that are read ahead into memory [default: 4096]
    #[arg(long, value_name = "N")]
    window: Option<u64>,
    /// The most bytes that are read ahead into memory [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    window_bytes: Option<u64>,
    /// How far beyond the window to read onto the disk, in the training's time; 0 for not at all [default: 2m]
    #[arg(long, env = "TAILCUT_LOOKAHEAD", value_name = "TIME", value_parser = parse_time)]
    lookahead: Option<Duration>,
    /// For a late sample: wait, swap or replace [default: replace, or wait with lanes or no shuffle]
    #[arg(long, value_name = "WHAT", value_parser = |text: &str| one_of(text, ON_LATE))]
    on_late: Option<OnLate>,
    /// For a sample that is missing or damaged: raise, or replace it within --max-replace [default: raise]
    #[arg(long, value_name = "WHAT", value_parser = |text: &str| one_of(text, ON_ERROR))]
    on_error: Option<OnError>,
    /// The age at which a read is late: a time, or auto for five times the usual latency
    #[arg(long, value_name = "TIME", default_value = "auto", value_parser = deadline)]
    deadline: OrAuto<Duration>,
    /// The share of this rank's samples that may be replaced [default: 0.01%]
    #[arg(long, value_name = "SHARE")]
    max_replace: Option<f64>,
    /// Draw a stand-in from the late sample's top folder
    #[arg(long)]
    replace_within_class: bool,
    /// Write a JSON line for each sample served; {rank} stands for the rank, - for standard output
    #[arg(long, value_name = "FILE")]
    samples: Option<PathBuf>,
    /// Add every step's times, swap and replacement to this file; {rank} stands for the rank
    #[arg(long, value_name = "FILE")]
    ledger: Option<PathBuf>,
    /// Serve the order that this ledger recorded
    #[arg(long, value_name = "LEDGER")]
    replay: Option<PathBuf>,
    /// Save the loader's place in this file each second, and go on from there if it exists
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
}

#[derive(serde::Serialize)]
struct EpochReport {
    epoch: u64,
    #[serde(flatten)]
    stats: Stats,
    #[serde(flatten)]
    timing: Timing,
}

struct Run {
    loader: Loader,
    step: Duration,
    samples: Option<SamplesFile>,
    state: Option<StateFile>,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let samples_on_stdout = arguments.samples.as_deref() == Some(Path::new("-"));
    if samples_on_stdout && options.json {
        return Err(Failure::usage(
            "--samples - and --json both need standard output; give --samples a file",
        ));
    }
    let files = [&arguments.samples, &arguments.state, &arguments.ledger, &arguments.replay]
        .map(|path| path.as_deref().and_then(|path| std::path::absolute(path).ok()));
    if let Some(path) = (1..files.len())
        .find_map(|at| files[at].as_ref().filter(|_| files[..at].contains(&files[at])))
    {
        return Err(Failure::usage(format_args!(
            "{} is named for two purposes; give --samples, --state, --ledger and --replay a file each",
            path.display()
        )));
    }
    let shard = arguments.job.ranks.shard()?;
    let rank = shard.map_or(0, |(rank, _)| rank);
    let state = arguments.state.as_deref().map(|path| StateFile::open(path, rank)).transpose()?;
    let (state, resumed) = state.map_or((None, None), |(file, state)| (Some(file), state));
    if let Some(other) =
        resumed.as_ref().map(LoaderState::rank).filter(|&other| other != rank && shard.is_some())
    {
        return Err(Failure::usage(format_args!(
            "the file of --state is rank {other}'s, and this is rank {rank}; put {{rank}} in its name"
        )));
    }

    let cache = options.cache()?;
    let data = options.dataset(&cache, &arguments.data, false)?;
    let mut began = Instant::now();
    let loader = arguments.loader(&data, resumed.clone())?;
    let epochs = arguments.epochs(&loader)?;
    let samples = (arguments.samples.as_deref())
        .map(|path| SamplesFile::open(path, rank, resumed.is_some()))
        .transpose()?;
    let mut run = Run { loader, step: arguments.step, samples, state };

    let mut reports = Vec::new();
    for epoch in epochs.skip_while(|&epoch| resumed.as_ref().is_some_and(|at| epoch < at.epoch())) {
        let served = resumed.as_ref().filter(|at| at.epoch() == epoch).map(LoaderState::served);
        let report = run.serve(epoch, served.unwrap_or(0), began)?;
        if served.is_none() || report.stats.samples > 0 {
            match (options.json, samples_on_stdout) {
                (true, _) => {}
                (_, true) => output::note(report.summary(run.step)),
                _ => output::print(report.summary(run.step))?,
            }
            reports.push(report);
        }
        began = Instant::now();
    }
    if reports.is_empty() {
        output::note("the saved state is past these epochs; raise --epochs, or name a new file");
    }
    let json = json!({ "dataset": data.name(), "epochs": reports, "copies": data.copies() });
    if options.json { output::json(&json) } else { Ok(()) }
}

impl Arguments {
    fn loader(&self, data: &Dataset, resumed: Option<LoaderState>) -> Outcome<Loader> {
        // A replay's length is the ledger's, and it replaces nothing anew.
        let epochs = self.epochs.or(self.replay.is_none().then_some(1));
        let builder = (self.job.apply(data.loader())?)
            .batch_size(self.batch_size)
            .shuffle(self.shuffle)
            .eval(self.eval)
            .drop_last(self.drop_last)
            .replace_within_class(self.replace_within_class)
            .given(epochs, LoaderBuilder::epochs)
            .given(self.span, LoaderBuilder::span)
            .given(self.lanes, LoaderBuilder::lanes)
            .given(self.on_error, LoaderBuilder::on_error)
            .given(self.window, LoaderBuilder::window)
            .given(self.window_bytes, LoaderBuilder::window_bytes)
            .given(self.lookahead, LoaderBuilder::lookahead)
            .given(self.on_late, LoaderBuilder::on_late)
            .given(self.deadline, LoaderBuilder::deadline)
            .given(self.max_replace, LoaderBuilder::max_replace)
            .given(self.ledger.clone(), LoaderBuilder::ledger)
            .given(self.replay.clone(), LoaderBuilder::replay)
            .given(resumed, LoaderBuilder::resume);
        Ok(builder.build()?)
    }

    fn epochs(&self, loader: &Loader) -> Outcome<Box<dyn Iterator<Item = u64>>> {
        let recorded = loader.recorded_epochs();
        if self.replay.is_some() && self.epoch.is_none() && self.epochs.is_none() {
            return Ok(Box::new(recorded.into_iter()));
        }
        let first = self.epoch.or(recorded.first().copied()).unwrap_or(0);
        let end = first.checked_add(self.epochs.unwrap_or(1)).ok_or_else(|| {
            Failure::usage(format_args!("epoch {first} is too far on; start at a lower one"))
        })?;
        Ok(Box::new(first..end))
    }
}

impl Run {
    /// `served` samples of this epoch went to an earlier run.
    fn serve(&mut self, epoch: u64, served: u64, began: Instant) -> Outcome<EpochReport> {
        let bar = output::bar(format!("epoch {epoch}"), self.loader.samples(), "samples");
        bar.set_position(served);
        let mut accelerator = Accelerator::new(self.step, began);
        let mut batches = self.loader.epoch(epoch);
        for batch in &mut batches {
            let batch = batch.inspect_err(|_| drop(self.save()))?;
            let got = Instant::now();
            // A batch that could not be written down must not be saved as served.
            accelerator.step(|| {
                bar.inc(batch.len() as u64);
                self.samples.as_mut().map_or(Ok(()), |file| file.add(epoch, &batch))?;
                let is_due = self.state.as_ref().is_some_and(StateFile::is_due);
                if is_due { self.save() } else { Ok(()) }
            })?;
            self.loader.mark_compute(got.elapsed());
        }
        self.save()?;
        Ok(EpochReport { epoch, stats: self.loader.stats(), timing: accelerator.timing() })
    }

    fn save(&mut self) -> Outcome {
        self.state.as_mut().map_or(Ok(()), |file| file.save(&self.loader.state()))
    }
}

impl EpochReport {
    fn summary(&self, step: Duration) -> String {
        let Self { epoch, stats, timing } = self;
        // Without a step there is nothing to keep busy.
        let utilisation = match step.is_zero() {
            true => String::new(),
            false => format!("utilisation {}, ", percent(timing.utilisation)),
        };
        let group_hits = match stats.group_hits {
            0 => String::new(),
            hits => format!("{}, ", count(hits, "group hit")),
        };
        format!(
            "epoch {epoch}: {} ({}) in {}; {utilisation}first batch {}, longest wait {}; {}, {group_hits}{}, {} swapped, {} replaced",
            count(stats.samples, "sample"),
            size(stats.bytes),
            time(timing.seconds),
            time(timing.first_batch_seconds),
            time(timing.longest_wait_seconds),
            count(stats.hits, "hit"),
            count(stats.hedges, "hedge"),
            number(stats.swapped),
            number(stats.replaced),
        )
    }
}

fn deadline(text: &str) -> tailcut::Result<OrAuto<Duration>> {
    let auto = text.trim().eq_ignore_ascii_case("auto");
    (!auto).then(|| parse_time(text)).transpose()
}
