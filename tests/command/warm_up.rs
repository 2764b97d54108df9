//! `warm` reports what is really resident, and goes on where it stopped.

use std::time::Duration;

use crate::user::{TRAIN, User, assert_fields, eventually, number, on_each_engine, sorted};

/// Without hedges, requests can be counted exactly.
const WARM: &str = "warm s3://bucket/train --hedge-budget 0";

#[test]
fn what_was_warmed_is_all_hits_for_the_next_process() {
    on_each_engine(|user| {
        let keys = user.upload(1000, 500);
        assert_fields!(user.json(WARM), samples: 1000, resident: 1000, fetched: 1000, failed: 0);
        user.proxy.change(|faults| faults.refuse_bodies = true);
        user.proxy.reset();
        for mapping in ["", "--mmap"] {
            let report = user.json(&format!("epoch {TRAIN} --samples served {mapping}"));
            assert_fields!(report["epochs"][0], samples: 1000, hits: 1000, bytes: 500_000);
            assert_eq!(sorted(user.served_keys("served")), keys);
        }
        assert_eq!(user.proxy.gets(), 0);
    });
}

#[test]
fn a_missing_key_is_named_and_the_good_ones_are_cached() {
    let user = User::new();
    let keys = user.upload(30, 100);
    user.write("list", keys.join("\n") + "\nclass1/gone.bin\n");
    let ran = user.run(&format!("{WARM} --keys list --json")).fails(1, &["class1/gone.bin"]);
    assert_fields!(ran.json(), samples: 31, resident: 30, fetched: 30, failed: 1);
    assert_fields!(user.json(&format!("{WARM} --check")), resident: 30);
}

#[test]
fn many_failures_are_cut_short_and_counted() {
    let user = User::new();
    user.write("list", crate::user::keys(100).join("\n"));
    let ran = user.run(&format!("{WARM} --keys list"));
    assert_eq!(ran.status, Some(1));
    assert!(
        ran.stderr.lines().count() < 25 && ran.stderr.contains("100 samples failed"),
        "{ran:?}"
    );
}

#[test]
fn a_prefix_that_matches_nothing_is_named() {
    let user = User::new();
    user.upload(3, 100);
    user.run("warm s3://bucket/trai").fails(1, &["s3://bucket/trai ", "no samples"]);
}

#[test]
fn check_fetches_nothing_and_fails_until_the_cache_is_complete() {
    let user = User::new();
    user.upload(40, 100);
    user.run(&format!("{WARM} --include class0/*")).succeeds();
    let ran = user.run(&format!("{WARM} --check --json")).fails(1, &["lacks 30 of the 40", TRAIN]);
    assert_fields!(ran.json(), samples: 40, resident: 10, fetched: 0, complete: false);
    assert_eq!(user.proxy.gets(), 10);
    assert!(user.run(WARM).succeeds().stdout.contains("40 of 40 samples resident"));
    assert_fields!(user.json(&format!("{WARM} --check")), complete: true);
}

#[test]
fn a_shortfall_is_flagged_and_a_rerun_with_more_room_fetches_only_what_is_missing() {
    // 95% and 200% of the limit.
    for (samples, size) in [(243, "7.6 MiB"), (512, "16.0 MiB")] {
        on_each_engine(|user| {
            user.upload(samples, 32 << 10);
            let mut ran = user.run(&format!("{WARM} --cache-size 8MiB --json")).succeeds();
            let resident = number(&ran.json()["resident"]);
            let missing = samples as u64 - resident;
            assert!((200..256).contains(&resident) && user.disk_use() <= 8 << 20, "{ran:?}");
            if missing > 0 {
                ran = ran.warns(&[size, "8.0 MiB", "--cache-size"]);
            }
            assert_fields!(ran.json(), full: missing > 0, failed: 0);
            assert_fields!(user.json("verify"), checked: resident, damaged: 0);

            user.proxy.reset();
            let rerun = user.json(&format!("{WARM} --cache-size 64MiB"));
            assert_fields!(rerun, resident: samples, fetched: missing, full: false);
            assert_eq!(user.proxy.gets(), missing);
        });
    }
}

#[test]
fn when_writes_fail_halfway_the_status_is_1_and_the_count_is_true() {
    on_each_engine(|user| {
        user.upload(200, 32 << 10);
        let ran = user.run_with_file_limit(&format!("{WARM} --cache-size 1GiB --json"), 3 << 19);
        assert!(ran.status == Some(1) && ran.stderr.contains("error: "), "{ran:?}");
        let report = ran.json();
        let resident = number(&report["resident"]);
        assert!((1..200).contains(&resident) && number(&report["failed"]) > 0, "{report}");
        assert_fields!(report, resident_bytes: resident * (32 << 10));

        user.proxy.reset();
        let epoch = user.json(&format!("epoch {TRAIN} --hedge-budget 0 --samples served"));
        assert_fields!(epoch["epochs"][0], hits: resident);
        assert_eq!((user.proxy.gets(), user.served("served").len()), (200 - resident, 200));
    });
}

#[test]
fn a_killed_warm_up_goes_on_without_fetching_what_it_had() {
    on_each_engine(|user| {
        let keys = user.upload(300, 5000);
        user.proxy.change(|faults| {
            faults.slow_keys = keys[200..].iter().map(|key| format!("train/{key}")).collect();
            faults.slow = Duration::from_secs(3600);
        });
        let warming = user.start(&format!("{WARM} --cache-size 64MiB"));
        eventually("the quick samples are resident", || {
            user.run(&format!("{WARM} --check --json")).json()["resident"] == 200
        });
        warming.kill();

        user.proxy.change(|faults| faults.slow_keys.clear());
        user.proxy.reset();
        assert_fields!(user.json(WARM), resident: 300, fetched: 100);
        assert!(keys[..200].iter().all(|key| user.proxy.gets_of(&format!("train/{key}")) == 0));
        assert_fields!(user.json("verify"), checked: 300, damaged: 0);
        // The space that the dead process had reserved is free again.
        assert!(user.disk_use() < 2 << 20, "{}", user.disk_use());
    });
}

#[test]
fn a_key_list_whose_sizes_outgrow_every_guess_is_warmed_whole() {
    let user = User::new();
    let mut keys = user.folder("data", 40, 10);
    for nth in 0..5 {
        keys.push(format!("large{nth}"));
        std::fs::File::create(user.path(&format!("data/large{nth}")))
            .unwrap()
            .set_len(70 << 20)
            .unwrap();
    }
    user.write("list", keys.join("\n"));
    assert_fields!(user.json("warm data --keys list --cache-size 4GiB"), resident: 45, failed: 0);
}

#[test]
fn a_deleted_shard_is_not_asked_for_once_for_each_sample() {
    let user = User::new();
    let lines = format!("\"{}\"\n", "x".repeat(20_000)).repeat(1000);
    user.store.put("train/0.jsonl", lines);
    user.run(&format!("index {TRAIN} -o saved --cache-size 0")).succeeds();
    user.store.remove("train/0.jsonl");
    for command in ["epoch", "warm"] {
        user.proxy.reset();
        let ran = user.run(&format!("{command} saved --concurrency 8"));
        assert!(ran.status == Some(1) && ran.stderr.contains("does not exist"), "{ran:?}");
        assert!(user.proxy.gets() < 100, "{command}: {}", user.proxy.gets());
    }
}

/// Two datasets of 4.7 MiB each.
fn with_two_datasets() -> User {
    let user = User::new();
    user.upload(150, 32 << 10);
    user.folder("other", 150, 32 << 10);
    user
}

#[test]
fn warming_says_which_dataset_made_room() {
    let user = with_two_datasets();
    assert_eq!(user.json(&format!("{WARM} --cache-size 8MiB"))["evicted"], serde_json::json!([]));
    let warmed = user.run("warm other --json").warns(&["evicted", TRAIN, "--cache-size"]).json();
    assert_fields!(warmed, resident: 150);
    let (evicted, status) = (&warmed["evicted"][0], user.json("status"));
    let datasets = status["datasets"].as_array().unwrap();
    let train = datasets.iter().find(|it| it["name"] == evicted["name"]).unwrap();
    assert!(number(&evicted["bytes"]) > 1 << 20, "{warmed}");
    assert_fields!(train, bytes: evicted["left"], evicted_bytes: status["evicted_bytes"]);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(datasets.iter().all(|it| now.abs_diff(number(&it["last_used"])) < 3600), "{status}");
}

#[test]
fn several_datasets_are_warmed_and_checked_as_one() {
    let user = with_two_datasets();
    let short = user.run(&format!("{WARM} other --cache-size 8MiB --json")).warns(&[]).json();
    assert_fields!(short, samples: 300, complete: false, full: true);
    assert_fields!(short["datasets"][0], resident: 150);
    let checked = user.run(&format!("{WARM} other --check --json")).fails(1, &["other"]).json();
    assert_eq!(checked["datasets"], short["datasets"]);
    assert_fields!(user.json(&format!("{WARM} other --cache-size 32MiB")), resident: 300);
    assert_fields!(user.json(&format!("{WARM} other --check")), complete: true);
}
