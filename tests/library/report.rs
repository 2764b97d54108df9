//! What a loader's ledger tells a report.

use std::{fs, path::Path, time::Duration};

use serde_json::{Value, json};
use tailcut::Report;

use crate::stage::{DEADLINE, Stage};

fn report(ledger: impl AsRef<Path>) -> Value {
    serde_json::to_value(Report::read([ledger]).unwrap()).unwrap()
}

#[test]
fn marked_compute_names_the_slow_rank() {
    let stage = Stage::new(300, 50);
    let (data, ledger) = (stage.open(), stage.folder.path().join("ledger-{rank}"));
    for rank in 0..3 {
        let mut loader =
            data.loader().shard(rank, 3).batch_size(5).ledger(&ledger).build().unwrap();
        for epoch in 0..2 {
            for _ in loader.epoch(epoch) {
                // Far longer than any wait that the machine can add, and in two parts.
                loader.mark_compute(Duration::from_secs(500));
                loader.mark_compute(Duration::from_secs(if rank == 1 { 1500 } else { 500 }));
            }
        }
    }
    let report = report(ledger);
    assert_eq!((&report["ranks"], &report["steps"]), (&json!(3), &json!(40)));
    let [found] = &report["stragglers"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(
        json!([found["rank"], found["kind"], found["cause"]]),
        json!([1, "persistent", "compute"])
    );
    assert_eq!(report["by_rank"][1]["compute_seconds"], 2000.0);
}

#[test]
fn an_epoch_that_is_left_early_keeps_its_steps_and_still_replays() {
    let stage = Stage::new(2000, 10);
    let (data, ledger) = (stage.open(), stage.folder.path().join("ledger"));
    let served = stage.serve(data.loader().ledger(&ledger).build().unwrap().epoch(0).take(1200));
    assert_eq!(report(&ledger)["steps"], 1200);

    let mut text = fs::read_to_string(&ledger).unwrap();
    assert!(text.matches(r#""event":"steps""#).count() >= 3, "they are written as they come");
    text += r#"{"event":"steps","pass":{"ra"#;
    fs::write(&ledger, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    let replayed = data.loader().replay(&ledger).build().unwrap().epoch(0);
    assert_eq!(stage.serve(replayed.take(1200)), served);
    stage.serve(data.loader().ledger(&ledger).build().unwrap().epoch(1).take(3));
    let report = report(&ledger);
    assert_eq!((&report["steps"], &report["damaged_lines"]), (&json!(1203), &json!(1)));
}

#[test]
fn a_read_that_a_hedge_answered_is_only_bounded_without_hedges() {
    let stage = Stage::new(1, 50);
    let key = stage.key(0);
    stage.script().first_hangs.insert(key.clone());
    let data = stage.open_in(stage.cache().hedge_budget(1.0));
    let ledger = stage.folder.path().join("ledger");
    stage.serve(data.loader().epochs(1).ledger(&ledger).build().unwrap().epoch(0));
    assert!(Report::read([&ledger]).unwrap().to_string().contains("at least as slow as it got"));
    let report = report(ledger);
    let (reads, slowest) = (&report["reads"], &report["slowest_objects"][0]);
    assert_eq!((&reads["count"], &reads["rescued"]), (&json!(1), &json!(1)));
    let bar = &reads["histogram"][0];
    assert_eq!((&bar["without_hedges"], &bar["without_hedges_at_least"]), (&json!(0), &json!(1)));
    assert_eq!(reads["percentiles"][0]["same_without_hedges"], false);
    assert_eq!((&slowest["key"], &slowest["at_least"]), (&json!(key), &json!(false)));
}

#[test]
fn replacements_are_counted_against_the_allowance_and_by_label() {
    let stage = Stage::new(200, 50);
    let (data, ledger) = (stage.open(), stage.folder.path().join("ledger"));
    let late = [3, 13, 64];
    let others: Vec<_> = (0..200).filter(|index| !late.contains(index)).collect();
    data.get_many(&others).unwrap();
    stage.hold(&late);
    let loader = data.loader().batch_size(10).deadline(DEADLINE).epochs(1).max_replace(0.025);
    let loader = loader.labels((0..200).map(|index| 70 + index % 10)).replace_within_class(true);
    stage.serve(loader.ledger(&ledger).build().unwrap().epoch(0));
    let report = report(ledger);
    let replacements = &report["replacements"];
    assert_eq!((&replacements["replaced"], &replacements["allowed"]), (&json!(3), &json!(5)));
    assert_eq!(
        replacements["by_class"],
        json!([
            {"class": "73", "missed": 2, "stood_in": 2},
            {"class": "74", "missed": 1, "stood_in": 1},
        ])
    );
    let slowest = report["slowest_objects"].as_array().unwrap();
    for key in late.map(|index| stage.key(index)) {
        assert!(slowest.iter().any(|slow| slow["key"] == key && slow["at_least"] == true), "{key}");
    }
}

#[test]
fn a_ledger_without_timings_gives_what_it_has_and_says_what_it_lacks() {
    let report = report(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1/ledger.jsonl"));
    assert_eq!((&report["ranks"], &report["stragglers"]), (&json!(1), &json!([])));
    assert_eq!(
        report["replacements"],
        json!({"swapped": 1, "replaced": 1, "allowed": null, "spent_ranks": [], "by_class": [
            {"class": "class0", "missed": 1, "stood_in": 0},
            {"class": "class2", "missed": 0, "stood_in": 1},
        ]})
    );
    assert!(report["notes"][0].as_str().unwrap().contains("No step was timed"));
}
