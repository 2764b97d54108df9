//! `tailcut warm`.

use std::{ffi::OsString, time::Instant};

use tailcut::{Format, Partition, Warmed, blocking::Dataset, internal::free_large_buffers_at_once};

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
    /// More datasets, which are warmed and checked as one: none makes room for another
    #[arg(value_name = "DATASET")]
    more: Vec<OsString>,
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
    datasets: Vec<Part>,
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

#[derive(serde::Serialize)]
struct Part {
    dataset: String,
    samples: u64,
    resident: u64,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let cache = match arguments.check {
        true => options.cache_to_look_at()?,
        false => options.cache_on_disk()?,
    };
    if arguments.samples.keys.is_some() && !arguments.more.is_empty() {
        return Err(Failure::usage("a key list is of one dataset; warm the others apart"));
    }
    let before = cache.status().ok();
    // All are open, and so in use, before any is warmed, or one would make room for the next.
    let more = arguments.more.iter().map(|it| Samples { dataset: it.clone(), keys: None });
    // A node's share is a share of what the job reads.
    let open = |samples: &Samples| options.dataset(&cache, samples, !arguments.job.names_a_share());
    let all = [open(&arguments.samples)].into_iter().chain(more.map(|it| open(&it)));
    let all: Vec<Dataset> = all.collect::<Outcome<_>>()?;
    // Shards come in ranges of one size, whose buffers are worth using again.
    if all.iter().all(|data| data.format() == Format::Files) {
        free_large_buffers_at_once();
    }
    if arguments.job.names_a_share() && arguments.job.ranks.shard()?.is_none() {
        output::warning(
            "no launcher names a rank, so this node's share is everything; give --rank and --world-size",
        );
    }
    let began = Instant::now();
    let mut each = Vec::new();
    for data in &all {
        each.push(warm(data, arguments, arguments.check)?);
    }
    // What counts is what is there at the end.
    for (data, warmed) in all.iter().zip(&mut each).take(all.len() - 1).filter(|_| !arguments.check)
    {
        let now = warm(data, arguments, true)?;
        (warmed.resident, warmed.resident_bytes) = (now.resident, now.resident_bytes);
    }
    let mut warmed = each[0].clone();
    each[1..].iter().for_each(|other| warmed.add(other.clone()));
    let (names, after): (Vec<_>, _) =
        (all.iter().map(|data| data.name()).collect(), cache.status().ok());
    if let Some((before, after)) = before.zip(after.as_ref()) {
        warmed.evicted = after.evicted_since(&before, &names);
    }
    let part = |(&dataset, it): (&&str, &Warmed)| Part {
        dataset: dataset.to_owned(),
        samples: it.samples,
        resident: it.resident,
    };
    let what = names.join(" and ");
    let report = WarmReport {
        dataset: names[0],
        datasets: names.iter().zip(&each).map(part).collect(),
        what: if arguments.job.names_a_share() {
            format!("this node's share of {what}")
        } else {
            what
        },
        warmed: &warmed,
        complete: warmed.is_complete(),
        capacity: after.map(|status| status.capacity),
        seconds: began.elapsed().as_secs_f64(),
        errors: warmed.errors.iter().map(ToString::to_string).collect(),
        copies: all.iter().flat_map(|data| data.copies()).collect(),
    };
    let printed = options.print(&report, &report.summary(arguments.check));
    // The verdict comes first, so that a closed pipe cannot pass for a warm cache.
    report.judge(arguments.check).and(printed)
}

/// With `check` it only counts.
fn warm(data: &Dataset, arguments: &Arguments, check: bool) -> Outcome<Warmed> {
    let progress = || {
        let bar = output::bar("warming", data.len(), "samples");
        move |done| bar.set_position(done)
    };
    if !arguments.job.names_a_share() {
        return Ok(if check { data.residency() } else { data.warm_with(progress()) }?);
    }
    let loader =
        arguments.job.apply(data.loader())?.partition(Partition::Node).exchange(0.0).build()?;
    Ok(if check { loader.residency() } else { loader.warm_with(progress()) }?)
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
        text += &words::any_of(&[(self.warmed.group_hits, "from the group"), (failed, "failed")]);
        let short =
            self.datasets.iter().filter(|it| self.datasets.len() > 1 && it.resident < it.samples);
        short.fold(text, |text, it| {
            format!("{text}; {} lacks {}", it.dataset, number(it.samples - it.resident))
        })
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
        if !self.warmed.evicted.is_empty() {
            let evicted: Vec<_> = self.warmed.evicted.iter().map(ToString::to_string).collect();
            output::warning(format_args!(
                "to make room, the cache evicted {}; raise --cache-size to keep that too, and name all that a job reads in one \"tailcut warm\"",
                evicted.join(", ")
            ));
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
