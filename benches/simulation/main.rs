//! Runs the shipped policy for whole jobs in virtual time, so the figures are the same on any machine.
//!
//! `cargo bench --bench simulation` writes its tables into docs/benchmarks.md.
//! `-- --seeds N` checks the promises in N jobs of every shape instead, and `-- --seed S` in one.

// The policy needs nothing else of the crate, and the simulation is among its tests.
#[allow(unused)]
#[path = "../../src/policy/mod.rs"]
mod policy;

use std::{fmt::Write, fs, path::Path, process::ExitCode};

use policy::{
    schedule::{OnLate, Window},
    tests::job::{Faults, Job, Outcome},
};

const RANKS: [u64; 5] = [1, 8, 64, 512, 2048];
const COLUMNS: [&str; 5] = ["window of 256", "prefetch", "+ hedge", "+ swap", "+ replace"];
/// A run is one epoch, or as many as give a rank this many samples. The second earns an allowance.
const LEAST_SAMPLES: [u64; 2] = [2500, 10_000];
/// 0.01%, in millionths.
const RARE: u64 = 100;
const GOAL: (u64, f64) = (64, 0.97);
const MARKS: [&str; 2] = ["<!-- simulation: begin -->\n", "<!-- simulation: end -->\n"];

/// One kind of fault, with a row for each of `RANKS` and a column for each of `COLUMNS`.
struct Sweep {
    title: &'static str,
    faults: Faults,
    rows: Vec<[Outcome; COLUMNS.len()]>,
}

fn main() -> ExitCode {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, unoptimised and without the flag.
    let Some(flag) = arguments.iter().position(|argument| argument == "--bench") else {
        return ExitCode::SUCCESS;
    };
    arguments.remove(flag);
    match &arguments[..] {
        [] => return figures(),
        [option, number] => match (option.as_str(), number.parse()) {
            ("--seed", Ok(seed)) => {
                println!("{:#?}", Job::drawn(seed));
                println!("{:#?}", Job::trial(seed));
            }
            ("--seeds", Ok(seeds)) => {
                let samples: u64 = (0..seeds).map(|seed| Job::trial(seed).samples).sum();
                println!("{seeds} jobs served {samples} samples and kept every promise.");
            }
            _ => return usage(),
        },
        _ => return usage(),
    }
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: cargo bench --bench simulation [-- --seeds N | --seed S]");
    ExitCode::from(2)
}

fn figures() -> ExitCode {
    let stalls = Faults { stalls: RARE, ..Faults::default() };
    let sick = Faults { sick: RARE, ..Faults::default() };
    let sweeps = [
        Sweep::run("0.01% of requests take 1 to 5 s", &stalls),
        Sweep::run("0.01% of samples always take 5 s", &sick),
    ];
    let (goal, least) = goal(&sick);
    let tables = goal
        + &sweeps.iter().map(Sweep::table).collect::<String>()
        + &remedies(&sick)
        + &paths(&sick);
    print!("{tables}");

    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = fs::read_to_string(docs.join("benchmarks.md")).unwrap();
    let [begin, end] = MARKS.map(|mark| page.find(mark).expect("the page has lost a mark"));
    let page = [&page[..begin], MARKS[0], "\n", &tables, &page[end..]].concat();
    fs::write(docs.join("benchmarks.md"), page).unwrap();

    if least < GOAL.1 { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// A sentence, and the lowest utilisation of five seeds.
fn goal(sick: &Faults) -> (String, f64) {
    let (ranks, goal) = GOAL;
    let outcomes = [0, 1, 2, 3, 4].map(|seed| Job { seed, ..job(ranks, sick) }.run());
    let least = outcomes.iter().map(|outcome| outcome.utilisation).fold(1.0, f64::min);
    let most = outcomes.iter().map(percent_replaced).fold(0.0, f64::max);
    let verdict = if least < goal { "**missed**" } else { "met" };
    let text = format!(
        "The goal, {goal} at {ranks} ranks with 0.01% of samples 5 s late, is {verdict}: over five seeds,\nutilisation is {least:.3} at least, with {most:.4}% replaced at most.\n\n"
    );
    (text, least)
}

fn job(ranks: u64, faults: &Faults) -> Job {
    let job = Job::imagenet(ranks, faults.clone());
    Job { epochs: (LEAST_SAMPLES[usize::from(faults.sick > 0)] * ranks).div_ceil(job.items), ..job }
}

fn percent_replaced(outcome: &Outcome) -> f64 {
    outcome.replaced as f64 * 100.0 / outcome.samples as f64
}

impl Sweep {
    fn run(title: &'static str, faults: &Faults) -> Self {
        let row = |ranks| {
            eprintln!("({title}: {ranks} ranks)");
            let replace = job(ranks, faults);
            let swap = Job { on_late: OnLate::Swap, ..replace.clone() };
            let hedge = Job { on_late: OnLate::Wait, ..swap.clone() };
            let prefetch = Job { hedge_budget: 0.0, ..hedge.clone() };
            let window = Window { samples: 256, ..prefetch.window };
            [Job { window, ..prefetch.clone() }, prefetch, hedge, swap, replace]
                .map(|job| job.run())
        };
        Self { title, faults: faults.clone(), rows: RANKS.into_iter().map(row).collect() }
    }

    fn table(&self) -> String {
        let (columns, rule) = (COLUMNS.join(" | "), "---|".repeat(COLUMNS.len() + 4));
        let mut text = format!(
            "Utilisation when {}:\n\n| ranks | epochs | {columns} | replaced | hedges |\n|{rule}\n",
            self.title
        );
        for (ranks, row) in RANKS.into_iter().zip(&self.rows) {
            let (epochs, top) = (job(ranks, &self.faults).epochs, &row[COLUMNS.len() - 1]);
            let columns = row.map(|outcome| format!("{:.3}", outcome.utilisation)).join(" | ");
            let (replaced, hedges) =
                (percent_replaced(top), top.hedges as f64 * 100.0 / top.reads as f64);
            writeln!(text, "| {ranks} | {epochs} | {columns} | {replaced:.4}% | {hedges:.2}% |")
                .unwrap();
        }
        text + "\n"
    }
}

/// What matters where the defaults fall short: at 2,048 ranks, with samples that are always slow.
fn remedies(sick: &Faults) -> String {
    let default = job(2048, sick);
    let window = Window { bytes: 512 << 20, ..default.window };
    let cases = [
        ("reading only one epoch ahead", Job { epochs_ahead: 1, ..default.clone() }),
        ("`--max-replace 0.1%`", Job { max_replace: 1000, ..default.clone() }),
        (
            "`--window-bytes 512MiB --on-late swap`",
            Job { window, on_late: OnLate::Swap, ..default.clone() },
        ),
    ];
    cases_table("the same samples, at 2,048 ranks", cases)
}

/// The other ways to read, at 64 ranks.
fn paths(sick: &Faults) -> String {
    let default = job(64, sick);
    let needed = 8 * default.batch * default.sample_bytes * 1000 / default.step.as_millis() as u64;
    let cases = [
        ("a sampler, 8 batches ahead", Job { sampler_depth: Some(8), ..default.clone() }),
        ("ranges of shards", Job { shard_samples: Some(1000), ..default.clone() }),
        ("8 ranks on a link of twice their need", Job { link: Some((8, 2 * needed)), ..default }),
    ];
    cases_table("at 64 ranks", cases)
}

fn cases_table(title: &str, cases: [(&str, Job); 3]) -> String {
    let mut text = format!("| {title} | epochs | utilisation | replaced |\n|---|---|---|---|\n");
    for (name, job) in cases {
        eprintln!("({name})");
        let (outcome, epochs) = (job.run(), job.epochs);
        let (utilisation, replaced) = (outcome.utilisation, percent_replaced(&outcome));
        writeln!(text, "| {name} | {epochs} | {utilisation:.3} | {replaced:.4}% |").unwrap();
    }
    text + "\n"
}
