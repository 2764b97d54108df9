//! The demo measures every row, says what it injected, and leaves nothing behind.

use rustix::process::{Pid, Signal, kill_process};

use crate::user::{TRAIN, User, assert_fields, eventually, number, walk};

const ROWS: [&str; 8] = [
    "plain reads",
    "+ prefetch",
    "+ hedge",
    "+ swap",
    "+ replace",
    "second epoch",
    "outage",
    "outage + lead",
];

#[test]
fn each_row_uses_only_its_remedies_and_the_users_cache_is_not_touched() {
    let user = User::new().with("TAILCUT_CACHE_DIR", "cache");
    let report = user.json("demo --speed 20");
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["name"]).collect::<Vec<_>>(), ROWS);
    for row in rows {
        assert_fields!(row, samples: 3200);
        assert!((0.0..=1.0).contains(&row["utilisation"].as_f64().unwrap()), "{row}");
    }
    rows[..2].iter().for_each(|row| assert_fields!(row, requests: 3200, extra_requests: 0));
    rows[..3].iter().for_each(|row| assert_fields!(row, swapped: 0));
    rows[..4].iter().for_each(|row| assert_fields!(row, replaced: 0));
    assert!(number(&rows[2]["extra_requests"]) <= 170 && number(&rows[4]["replaced"]) <= 16);
    assert!(number(&rows[5]["requests"]) <= 32, "{}", rows[5]);
    assert_eq!(walk(&user.path("")).len(), 1);
}

#[test]
fn it_takes_the_users_dataset_and_says_that_the_stalls_are_injected() {
    let user = User::new();
    user.upload(40, 100);
    user.folder("data", 40, 100);
    user.write("data/.DS_Store", "");
    user.run("index data -o manifest --cache-size 0").succeeds();
    for dataset in [TRAIN, "data", "manifest"] {
        let text = user.run(&format!("demo {dataset} --speed 50")).succeeds().stdout;
        assert!(text.contains("40 samples of ") && text.contains("injected"), "{text}");
        assert!(ROWS.iter().all(|row| text.contains(&format!("\n{row} "))), "{text}");
    }
}

#[test]
fn an_interrupted_demo_removes_its_folder() {
    let user = User::new();
    let demo = user.start("demo");
    eventually("it has made its folder", || walk(&user.path("")).len() > 1);
    kill_process(Pid::from_child(&demo.child), Signal::INT).unwrap();
    assert_eq!(demo.finish().status, Some(130));
    assert_eq!(walk(&user.path("")).len(), 1);
}
