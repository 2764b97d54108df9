//! `status`, `verify`, `evict` and `serve`.

use std::fs;

use crate::user::{TRAIN, User, assert_fields, eventually, number, on_each_engine, sorted};

fn flip_a_byte(user: &User) {
    let path = &user.segments()[0];
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn status_shows_each_dataset_and_the_stored_capacity() {
    on_each_engine(|user| {
        user.upload(30, 10_000);
        user.run(&format!("warm {TRAIN} --cache-size 32MiB")).succeeds();
        let status = user.json("status");
        assert_fields!(status, capacity: 32 << 20);
        assert_fields!(status["datasets"][0], samples: 30, in_use: false);
        assert!((300_000..2 << 20).contains(&number(&status["bytes"])), "{status}");
        let text = user.run("status").succeeds().stdout;
        assert!(text.contains("of 32.0 MiB") && text.contains(TRAIN), "{text}");
    });
}

#[test]
fn verify_finds_a_flipped_byte_and_evicts_what_warm_then_fetches_again() {
    on_each_engine(|user| {
        user.upload(60, 10_000);
        user.folder("other", 5, 100);
        user.run(&format!("warm {TRAIN} --cache-size 16MiB")).succeeds();
        assert_fields!(user.json("verify"), checked: 60, damaged: 0);
        flip_a_byte(&user);
        user.run("warm other").succeeds();
        assert_fields!(user.json("verify other"), checked: 5, damaged: 0);

        let line = format!("verify {TRAIN} --json");
        let found = user.run(&line).fails(1, &["1 damaged record", "evicted", "warm"]).json();
        assert_fields!(found, checked: 60, damaged: 1);
        assert_fields!(user.json(&format!("warm {TRAIN}")), resident: 60, fetched: found["evicted"]);
        assert_fields!(user.json("verify"), checked: 65, damaged: 0);
    });
}

#[test]
fn a_damaged_record_is_a_miss_with_a_warning() {
    let user = User::new();
    let keys = user.upload(60, 10_000);
    user.run(&format!("warm {TRAIN}")).succeeds();
    flip_a_byte(&user);
    let ran = user.run(&format!("epoch {TRAIN} --samples served --json")).warns(&["verify"]);
    assert_fields!(ran.json()["epochs"][0], hits: 59);
    assert_eq!(sorted(user.served_keys("served")), keys);
}

#[test]
fn a_lost_catalogue_costs_no_samples() {
    on_each_engine(|user| {
        user.upload(40, 1000);
        user.run(&format!("warm {TRAIN}")).succeeds();
        let engine = user.json("status")["engine"].as_str().unwrap().to_owned();
        fs::remove_dir_all(user.cache().join(format!("catalogue-{engine}"))).unwrap();
        assert_fields!(user.json(&format!("warm {TRAIN}")), resident: 40, fetched: 0);
    });
}

#[test]
fn evict_removes_one_dataset_or_all_without_asking_the_store() {
    on_each_engine(|user| {
        user.upload(20, 10_000);
        user.folder("other", 5, 100);
        user.run(&format!("index {TRAIN} -o manifest")).succeeds();
        user.run("warm other").succeeds();
        for name in [TRAIN, "s3://bucket/train/", "manifest"] {
            assert_fields!(user.json("warm manifest"), fetched: 20);
            let requests = user.store.requests();
            assert!(number(&user.json(&format!("evict {name}"))["freed"]) > 200_000);
            assert!(user.run(&format!("evict {name}")).succeeds().stdout.contains("is not cached"));
            assert_eq!(user.store.requests(), requests);
        }
        assert_fields!(user.json("warm other --check"), resident: 5);
        user.run("evict").fails(2, &["DATASET"]);
        assert!(user.run("evict --all").succeeds().stdout.starts_with("evicted everything"));
        assert!(user.segments().is_empty() && user.json("status")["datasets"][0].is_null());
    });
}

#[test]
fn serve_owns_the_folder_for_others_and_steps_back_for_an_owner() {
    on_each_engine(|user| {
        user.folder("data", 20, 100);
        let server = user.start("serve --idle 1h --cache-size 8MiB");
        eventually("it owns the folder", || user.cache().join("owner.socket").exists());
        assert_fields!(user.json("warm data"), resident: 20);
        assert_fields!(user.json("status"), owner: server.child.id(), capacity: 8 << 20);
        user.run("serve").succeeds().says("the cache folder has an owner", &[]);
        server.kill();
        assert_fields!(user.json("warm data --check"), resident: 20);
        assert_fields!(user.json("serve --idle 100ms"), served: true);
    });
}

#[test]
fn a_record_that_a_killed_writer_left_torn_is_no_damage() {
    let user = User::new();
    let keys = user.upload(4, 10_000);
    user.hold(&keys[3..]);
    let warm = user.start(&format!("warm {TRAIN} --cache-size 64MiB"));
    let end = 32 + 3 * 10_040;
    eventually("three samples are cached", || {
        let bytes = user.segments().first().and_then(|path| fs::read(path).ok());
        bytes.is_some_and(|bytes| bytes.get(end - 16..end).is_some_and(|last| last != [0; 16]))
    });
    warm.kill();
    let path = &user.segments()[0];
    let mut bytes = fs::read(path).unwrap();
    bytes[end / 4096 * 4096..end].fill(0);
    fs::write(path, bytes).unwrap();
    assert_fields!(user.json("verify"), checked: 2, damaged: 0);
}
