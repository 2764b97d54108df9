//! `tailcut demo`: one epoch under the same injected stalls, with plain reads and with each variant.

mod data;
mod interrupt;
mod rows;
mod stalls;

use std::{ffi::OsString, path::Path, sync::Arc, time::Duration};

use serde_json::json;
use tailcut::internal::{Random, one_line};

use self::{
    data::DemoData,
    rows::{
        BATCH_SIZE, BATCHES_AHEAD, Comparison, HEDGE_BUDGET, MAX_REPLACE, Row, VARIANTS, WINDOW,
    },
    stalls::{Requests, Stalls},
};
use super::{
    failure::{Failure, Outcome},
    options::Options,
    output,
    words::{count, number, percent, setting, size, time},
};

/// Five seconds of steps, which the slowest row stretches to half a minute.
const SAMPLES: u64 = 3200;
const SAMPLES_FOR_EACH_SLOW_ONE: usize = 1600;

#[derive(clap::Args)]
pub struct Arguments {
    /// A dataset to take the first few thousand samples of [default: a made-up one]
    dataset: Option<OsString>,
    /// The seed of the order and of the stalls
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Divide every time by this
    #[arg(long, hide = true, default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    speed: u32,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let _watch = interrupt::InterruptGuard::start();
    let scratch = tempfile::Builder::new().prefix("tailcut-demo-").tempdir();
    let scratch = scratch.map_err(|cause| no_scratch(&std::env::temp_dir(), cause))?;
    let scratch = scratch.path();
    let Arguments { dataset, seed, speed } = arguments;
    let made = scratch.join("data");
    if dataset.is_none() {
        data::make(&made, SAMPLES).map_err(|cause| no_scratch(&made, cause))?;
    }
    let place = dataset.as_deref().unwrap_or(made.as_os_str());
    let data = Arc::new(DemoData::open(place, SAMPLES, options)?);
    let samples = data.objects.len();

    let orders = [0, 1].map(|epoch| shuffled(samples, *seed, epoch));
    // Evenly spread, since a slow sample costs more or less with its place in the epoch.
    let slow = samples.div_ceil(SAMPLES_FOR_EACH_SLOW_ONE);
    let slow_samples = (0..slow).map(|nth| orders[0][(2 * nth + 1) * samples / (2 * slow)]);
    let millis = |millis| Duration::from_millis(millis) / *speed;
    let stalls = Arc::new(Stalls {
        seed: *seed,
        latency: millis(30)..millis(50),
        stall_share: 0.01,
        stall: millis(1000)..millis(2000),
        slow_samples: slow_samples.collect(),
        slow: millis(3000),
        outage: millis(2000)..millis(4500),
    });
    let step = millis(50);
    let name = dataset.as_ref().map(|_| &*data.name);
    if !options.json {
        output::print(introduction(name, &data, &stalls, step))?;
    }

    let bar = output::bar("running", (samples * (VARIANTS.len() + 2)) as u64, "samples");

    let engine = options.engine;
    let comparison =
        Comparison { data: &data, stalls: &stalls, orders, step, engine, scratch, bar: &bar };
    let rows = comparison.run()?;
    bar.finish_and_clear();
    if !options.json {
        return output::print(table(&rows));
    }
    let seconds =
        |range: &std::ops::Range<Duration>| [range.start, range.end].map(|t| t.as_secs_f64());
    output::json(&json!({
        "dataset": name,
        "samples": samples,
        "bytes": data.bytes(),
        "injected": {
            "seed": seed,
            "latency_seconds": seconds(&stalls.latency),
            "stall_share": stalls.stall_share,
            "stall_seconds": seconds(&stalls.stall),
            "slow_samples": slow,
            "slow_seconds": stalls.slow.as_secs_f64(),
            "outage_seconds": seconds(&stalls.outage),
        },
        "settings": {
            "batch_size": BATCH_SIZE,
            "step_seconds": step.as_secs_f64(),
            "plain_batches_ahead": BATCHES_AHEAD,
            "window": WINDOW,
            "hedge_budget": HEDGE_BUDGET,
            "max_replace": MAX_REPLACE,
        },
        "rows": rows,
    }))
}

fn no_scratch(path: &Path, cause: std::io::Error) -> Failure {
    Failure::file("write to", path, format_args!("{cause}; set TMPDIR to another folder"))
}

fn shuffled(samples: usize, seed: u64, epoch: u64) -> Vec<u64> {
    let mut random = Random::new("demo order", &[seed, epoch]);
    let mut order: Vec<u64> = (0..samples as u64).collect();
    for last in (1..samples).rev() {
        order.swap(last, random.below(last as u64 + 1) as usize);
    }
    order
}

fn introduction(name: Option<&str>, data: &DemoData, stalls: &Stalls, step: Duration) -> String {
    let samples = data.objects.len() as u64;
    let samples = match name {
        Some(name) => format!("{} of {}", count(samples, "sample"), one_line(name)),
        None => count(samples, "made-up sample"),
    };
    let [latency, stall, outage] = [&stalls.latency, &stalls.stall, &stalls.outage]
        .map(|range| format!("{} to {}", setting(range.start), setting(range.end)));
    let [stalled, hedged, replaced] =
        [stalls.stall_share, HEDGE_BUDGET, MAX_REPLACE].map(|share| share * 100.0);
    let (bytes, step, slow) = (size(data.bytes()), setting(step), setting(stalls.slow));
    let slow_samples = count(stalls.slow_samples.len() as u64, "slow sample");
    format!(
        "One epoch of {samples} ({bytes}), in batches of {BATCH_SIZE}, for a simulated {step} step.\n\
         The stalls are injected, and the same for every row: a read takes {latency},\n\
         {stalled}% of requests take {stall}, and every request for {slow_samples} takes {slow}.\n\
         In the last two rows the store also answers nothing from {outage} into the epoch.\n\
         Plain reads: concurrent, {BATCHES_AHEAD} batches ahead, served in order.\n\
         tailcut: an empty cache, --window {WINDOW} --hedge-budget {hedged}% --max-replace {replaced}%,\n\
         and --lookahead 0 in all rows but the last.\n"
    )
}

fn table(rows: &[Row]) -> String {
    let line = |[name, busy, wait, requests, extra, swapped, replaced]: [&str; 7]| {
        format!("{name:<13}{busy:>12}{wait:>14}{requests:>10}{extra:>7}{swapped:>9}{replaced:>10}")
    };
    let heading = ["", "utilisation", "slowest wait", "requests", "extra", "swapped", "replaced"];
    let lines = rows.iter().map(|row| {
        let Requests { requests, extra_requests } = row.requests;
        line([
            row.name,
            &percent(row.timing.utilisation),
            &time(row.timing.longest_wait_seconds),
            &number(requests),
            &percent(extra_requests as f64 / row.samples.max(1) as f64),
            &number(row.swapped),
            &number(row.replaced),
        ])
    });
    std::iter::once(line(heading)).chain(lines).collect::<Vec<_>>().join("\n")
}
