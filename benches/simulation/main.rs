//! Runs the shipped policy for whole jobs in virtual time, so the figures are the same on any machine.
//!
//! `cargo bench --bench simulation` writes its tables into docs/benchmarks.md.
//! `-- --seeds N` checks the promises in N jobs of every shape instead, and `-- --seed S` in one.

// The policy needs nothing else of the crate, and the simulation is among its tests.
#[allow(unused)]
#[path = "../../src/policy/mod.rs"]
mod policy;

use std::{fmt::Write, fs, path::Path, process::ExitCode, time::Duration};

use policy::{
    schedule::OnLate,
    tests::{
        cap::{CappedJob, Counting},
        job::{Faults, Job},
    },
};

/// 0.01%, in millionths.
const RARE: u64 = 100;
const UTILISATION: f64 = 0.97;
/// In the first 30 s: the least share of the cap that is used, and the most that is refused.
const UNDER_A_CAP: (f64, f64) = (0.9, 0.05);
const MARKS: [&str; 2] = ["<!-- simulation: begin -->\n", "<!-- simulation: end -->\n"];

/// Markdown, and whether any goal in it is missed.
#[derive(Default)]
struct Tables {
    text: String,
    has_missed: bool,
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
    let mut tables = Tables::default();
    tables.utilisation();
    tables.under_a_cap();
    print!("{}", tables.text);

    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = fs::read_to_string(docs.join("benchmarks.md")).unwrap();
    let [begin, end] = MARKS.map(|mark| page.find(mark).expect("the page has lost a mark"));
    let page = [&page[..begin], MARKS[0], "\n", &tables.text, &page[end..]].concat();
    fs::write(docs.join("benchmarks.md"), page).unwrap();

    if tables.has_missed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

impl Tables {
    fn utilisation(&mut self) {
        let job =
            |ranks, epochs, faults: &Faults| Job { epochs, ..Job::imagenet(ranks, faults.clone()) };
        let stalls = Faults { stalls: RARE, ..Faults::default() };
        let sick = Faults { sick: RARE, ..Faults::default() };
        let some = job(64, 1, &sick);
        let needed = 8 * some.batch * some.sample_bytes * 1000 / some.step.as_millis() as u64;
        let cases = [
            ("0.01% of requests take 1 to 5 s", job(64, 1, &stalls)),
            ("the same", job(2048, 4, &stalls)),
            ("0.01% of samples always take 5 s", some.clone()),
            ("the same, under a sampler", Job { sampler_depth: Some(8), ..some.clone() }),
            ("the same, in shards", Job { shard_samples: Some(1000), ..some.clone() }),
            (
                "the same, 8 ranks to a link of twice their need",
                Job { link: Some((8, 2 * needed)), ..some },
            ),
            ("the same samples", job(512, 4, &sick)),
            ("the same", job(512, 16, &sick)),
            ("the same", job(2048, 16, &sick)),
            ("the same", job(2048, 64, &sick)),
        ];
        self.text += "| case | ranks | seconds of steps | window alone | defaults (goal 0.97) | from 7 s on | replaced |\n";
        self.text += "|---|---|---|---|---|---|---|\n";
        for (name, job) in cases {
            let (ranks, outcome) = (job.ranks, job.run());
            let seconds =
                (job.step * (job.epochs * job.items / ranks / job.batch) as u32).as_secs();
            let plain =
                Job { lookahead: Duration::ZERO, hedge_budget: 0.0, on_late: OnLate::Wait, ..job };
            // The longest run would take as long as all others together.
            let plain = match plain.epochs {
                ..=16 => format!("{:.3}", plain.run().utilisation),
                _ => String::new(),
            };
            let (all, later) = (outcome.utilisation, outcome.later_utilisation);
            let later = if seconds > 7 { format!("{later:.3}") } else { String::new() };
            let (verdict, replaced) = (
                self.verdict(all >= UTILISATION),
                outcome.replaced as f64 * 100.0 / outcome.samples as f64,
            );
            self.row(format!(
                "| {name} | {ranks} | {seconds} | {plain} | {all:.3}{verdict} | {later} | {replaced:.4}% |"
            ));
        }
        self.text += "\n";
    }

    fn under_a_cap(&mut self) {
        self.text += "| 2,048 ranks start on a cap of 5,500 a second, and the store | used in 30 s (goal 90%) | refused (goal 5%) | the next minute | slowest rank over the mean |\n";
        self.text += "|---|---|---|---|---|\n";
        for (name, counting) in [
            ("saves up a second's requests", Counting::Bucket(Duration::from_secs(1))),
            ("saves up 100 ms", Counting::Bucket(Duration::from_millis(100))),
            ("counts afresh each second", Counting::BySecond),
        ] {
            let served = CappedJob { ranks: 2048, cap: 5500, counting, seconds: 90 }.run();
            let ((used, refused), later) = (served.shares(0..30), served.shares(30..90));
            let [enough, few] =
                [used >= UNDER_A_CAP.0, refused < UNDER_A_CAP.1].map(|is_met| self.verdict(is_met));
            let [used, refused, used_later, refused_later] =
                [used, refused, later.0, later.1].map(|share| format!("{:.1}%", share * 100.0));
            self.row(format!(
                "| {name} | {used}{enough} | {refused}{few} | {used_later}, {refused_later} | {:.2} |",
                served.fairness()
            ));
        }
        self.text += "\n";
    }

    fn verdict(&mut self, is_met: bool) -> &'static str {
        self.has_missed |= !is_met;
        if is_met { "" } else { ", **missed**" }
    }

    fn row(&mut self, row: String) {
        eprintln!("{row}");
        writeln!(self.text, "{row}").unwrap();
    }
}
