//! `tailcut warm`.

use std::time::Instant;

use tailcut::{Format, Partition, Warmed, internal::free_large_buffers_at_once};

use super::{
    failure::{Failure, Outcome},
    job::Job,
    options::{Options, Samples},
    output,
    words::{self, count, number, size},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    samples: Samples,
    /// Fetch nothing, and fail unless every sample is resident
    #[arg(long)]
    check: bool,
    #[command(
        flatten,
        next_help_heading = "To warm one node's share, as --partition node reads it"
    )]
    job: Job,
}

#[derive(serde::Serialize)]
struct WarmReport<'a> {
    dataset: &'a str,
    /// The dataset, or the share of it.
    #[serde(skip)]
    what: String,
    #[serde(flatten)]
    warmed: &'a Warmed,
    complete: bool,
    capacity: Option<u64>,
    seconds: f64,
    errors: Vec<String>,
    copies: Vec<tailcut::CopyStatus>,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let cache = match arguments.check {
        true => options.cache_to_look_at()?,
        false => options.cache_on_disk()?,
    };
    // A node's share is a share of what the job reads.
    let data = options.dataset(&cache, &arguments.samples, !arguments.job.names_a_share())?;
    // Shards come in ranges of one size, whose buffers are worth using again.
    if data.format() == Format::Files {
        free_large_buffers_at_once();
    }
    let began = Instant::now();
    let progress = || {
        let bar = output::bar("warming", data.len(), "samples");
        move |done| bar.set_position(done)
    };
    let (what, warmed) = if arguments.job.names_a_share() {
        if arguments.job.shard()?.is_none() {
            output::warning(
                "no launcher names a rank, so this node's share is everything; give --rank and --world-size",
            );
        }
        let builder = arguments.job.apply(data.loader())?;
        let loader = builder.partition(Partition::Node).exchange(0.0).build()?;
        let warmed =
            if arguments.check { loader.residency() } else { loader.warm_with(progress()) };
        (format!("this node's share of {}", data.name()), warmed?)
    } else {
        let warmed = if arguments.check { data.residency() } else { data.warm_with(progress()) };
        (data.name().to_owned(), warmed?)
    };
    let report = WarmReport {
        dataset: data.name(),
        what,
        warmed: &warmed,
        complete: warmed.is_complete(),
        capacity: cache.status().ok().map(|status| status.capacity),
        seconds: began.elapsed().as_secs_f64(),
        errors: warmed.errors.iter().map(ToString::to_string).collect(),
        copies: data.copies(),
    };
    let printed = options.print(&report, &report.summary(arguments.check));
    // The verdict comes first, so that a closed pipe cannot pass for a warm cache.
    report.judge(arguments.check).and(printed)
}

impl WarmReport<'_> {
    fn summary(&self, check: bool) -> String {
        let Warmed { samples, resident, resident_bytes, fetched, failed, .. } = *self.warmed;
        let mut text = format!(
            "{}: {} of {} resident ({})",
            self.what,
            number(resident),
            count(samples, "sample"),
            size(resident_bytes)
        );
        if !check {
            text += &format!("; fetched {} in {}", number(fetched), words::time(self.seconds));
        }
        text + &words::any_of(&[(self.warmed.group_hits, "from the group"), (failed, "failed")])
    }

    fn judge(&self, check: bool) -> Outcome {
        let Warmed { samples, resident, failed, full, .. } = *self.warmed;
        let missing = samples - resident;
        if check && missing > 0 {
            return Err(Failure::new(format_args!(
                "the cache lacks {} of the {} of {}; run \"tailcut warm\" without --check",
                number(missing),
                count(samples, "sample"),
                self.what
            )));
        }
        if full {
            output::warning(self.shortfall());
        }
        if failed > 0 {
            self.errors.iter().for_each(output::error);
            if failed > self.errors.len() as u64 {
                output::error(format_args!(
                    "{} failed in all; put that right and warm again, which fetches only what is missing",
                    count(failed, "sample")
                ));
            }
            return Err(Failure::silent(1));
        }
        if missing > 0 && !full {
            return Err(Failure::new(format_args!(
                "{} of {} left the cache while it was being warmed; warm it again",
                count(missing, "sample"),
                self.what
            )));
        }
        Ok(())
    }

    fn shortfall(&self) -> String {
        let Warmed { samples, resident, resident_bytes, bytes, .. } = *self.warmed;
        // A key list has no sizes, so the resident samples speak for the rest.
        let guess = resident_bytes.checked_div(resident).map(|mean| mean.saturating_mul(samples));
        let data = match (bytes, guess) {
            (Some(bytes), _) => size(bytes),
            (None, Some(guess)) => format!("about {}", size(guess)),
            (None, None) => count(samples, "sample"),
        };
        format!(
            "{} ({data}) does not fit in the cache{}, so {} will be read from the store; raise --cache-size or evict other datasets, and warm it again",
            self.what,
            self.capacity.map(|bytes| format!(" ({})", size(bytes))).unwrap_or_default(),
            count(samples - resident, "sample"),
        )
    }
}
