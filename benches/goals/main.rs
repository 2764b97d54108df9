//! Measures tailcut against its goals, and prints a Markdown table.
//!
//! `cargo bench --bench goals [-- CASE... --seeds N]`
//!
//! Reads go over S3 to a store in this process, through a proxy that injects the faults. Scratch
//! folders are made under `TMPDIR`, which needs 12 GiB.

mod brownout;
mod disk;
mod engine;
mod filled;
mod gets;
mod group;
mod half;
mod hits;
mod listing;
mod load;
mod manifest;
mod mirror;
mod mlperf;
mod outage;
mod partition;
mod pipeline;
mod probe;
mod scale;
mod sick;
mod soak;
#[path = "../../tests/support/mod.rs"]
mod support;
mod table;
mod tail;
mod warm;
mod workload;

use std::{process::ExitCode, time::Instant};

use table::Row;

/// Takes the number of seeds.
type Case = fn(u64) -> Vec<Row>;

const CASES: [(&str, Case); 23] = [
    ("tail", tail::run),
    ("gets", gets::run),
    ("sick", sick::run),
    ("brownout", brownout::run),
    ("outage", outage::run),
    ("stalls", load::long_stalls),
    ("load", load::run),
    ("mirror", mirror::run),
    ("half", half::run),
    ("partition", partition::run),
    ("warm", warm::run),
    ("hits", hits::run),
    ("disk", disk::run),
    ("pipeline", pipeline::run),
    ("mlperf", mlperf::run),
    ("listing", listing::run),
    ("manifest", manifest::run),
    ("engine", engine::run),
    ("scale", scale::run),
    ("soak", soak::run),
    ("group-hit", group::hit),
    ("group-epochs", group::epochs),
    ("group-model", group::model),
];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if let [probe::CHILD, job, rest @ ..] = &arguments[..] {
        let figures = match *job {
            "index" => manifest::index(rest),
            "open" => manifest::open(rest),
            "fill" => engine::fill(rest),
            "reopen" => engine::reopen(rest),
            "epochs" => scale::epochs(rest),
            "hits" => hits::in_a_child(rest),
            "outage" => outage::train(rest),
            "soak" => soak::soak(rest),
            _ => panic!("{job} is no child's job"),
        };
        figures.iter().for_each(|figure| println!("{figure}"));
        return ExitCode::SUCCESS;
    }
    // `cargo test --all-targets` runs this too, unoptimised and without the flag.
    if !arguments.contains(&"--bench") {
        return ExitCode::SUCCESS;
    }
    let Some((cases, seeds)) = parse(&arguments) else {
        let names = CASES.map(|(name, _)| name).join("|");
        eprintln!("usage: cargo bench --bench goals [-- [{names}]... [--seeds N]]");
        return ExitCode::from(2);
    };
    println!(
        "The median of {seeds} seed(s), with the range in brackets; the soak runs once.\n\n{}",
        table::HEAD
    );
    let mut missed = false;
    // The soak takes as long as all others together, so it has to be named.
    let is_chosen = |name| cases.contains(&name) || (cases.is_empty() && name != "soak");
    for (name, case) in CASES.iter().filter(|(name, _)| is_chosen(*name)) {
        let began = Instant::now();
        for row in case(seeds) {
            missed |= row.is_met() == Some(false);
            println!("| {name} {row}");
        }
        eprintln!("({name} took {:.0?})", began.elapsed());
    }
    if missed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn parse<'a>(arguments: &[&'a str]) -> Option<(Vec<&'a str>, u64)> {
    let (mut cases, mut seeds, mut arguments) = (Vec::new(), 5, arguments.iter());
    while let Some(&argument) = arguments.next() {
        match argument {
            "--bench" => {}
            "--seeds" => seeds = arguments.next()?.parse().ok().filter(|&seeds| seeds > 0)?,
            case if CASES.iter().any(|(name, _)| *name == case) => cases.push(case),
            _ => return None,
        }
    }
    Some((cases, seeds))
}
