//! `tailcut report` on the ledgers of real runs: why each was slow, and which run is which.

use serde_json::json;

use crate::{
    support::proxy::millis,
    user::{TRAIN, User, assert_fields},
};

#[test]
fn one_rank_that_its_concurrency_held_back_is_told_so() {
    let user = User::new();
    user.upload(64, 100);
    user.proxy.change(|faults| faults.latency = millis(40..41));
    let options = "--concurrency 2 --batch-size 4 --epochs 2 --on-late wait --ledger ledger";
    user.run(&format!("epoch {TRAIN} {options}")).succeeds();
    let report = user.json("report ledger");
    assert_fields!(report["bottleneck"], cause: "concurrency", settings: json!(["concurrency"]));
    assert_fields!(report["epochs"][0], epoch: 0, samples: 64, bytes: 6400, hits: 0);
    assert_fields!(report["epochs"][1], epoch: 1, samples: 64, hits: 64);
    assert!(report["epochs"][0]["samples_per_second"].as_f64().unwrap() > 0.0);
    let text = user.run("report ledger --html page").succeeds().stdout;
    for text in [text, user.read("page")] {
        assert!(text.contains("Raise concurrency to"), "{text}");
    }
}

#[test]
fn runs_that_share_a_ledger_are_reported_apart_and_a_resume_is_no_new_run() {
    let user = User::new();
    user.folder("data", 32, 10);
    for options in [
        "--batch-size 4",
        "--batch-size 8 --state state",
        "--batch-size 8 --state state --epochs 3",
    ] {
        user.run(&format!("epoch data --ledger ledger {options}")).succeeds();
    }
    let latest = user.json("report ledger");
    assert_fields!(latest, run: 2, steps: 12);
    assert_eq!(latest["runs"].as_array().unwrap().len(), 2);
    assert_fields!(user.json("report ledger --run 1"), run: 1, steps: 8);
    assert!(user.run("report ledger").succeeds().stdout.contains("--run"));
    user.run("report ledger --run 3").fails(2, &["2 runs"]);
}
