//! Stores that are slow, silent or wrong, and credentials that are missing or expire.

use std::time::Duration;

use crate::{
    support::{
        bytes_of,
        proxy::{Attempts, millis},
        store::Store,
    },
    user::{TRAIN, User, assert_fields, eventually, number, sorted},
};

const KEY: &str = "class0/0000.bin";
const OBJECT: &str = "train/class0/0000.bin";

/// A user whose keys are in `~/.aws` alone.
fn with_a_profile(token: &str) -> User {
    let names = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"];
    let user = names.iter().fold(User::new(), |user, name| user.with(&format!("AWS_{name}"), ""));
    write_token(&user, token);
    accept_token(&user, token);
    user
}

fn write_token(user: &User, token: &str) {
    let keys = "[default]\naws_access_key_id = made-up\naws_secret_access_key = made-up-secret";
    user.write(".aws/credentials", format!("{keys}\naws_session_token = {token}\n"));
}

fn accept_token(user: &User, token: &str) {
    user.store.change(|switches| switches.session_token = Some(token.into()));
}

#[test]
fn every_kind_of_store_serves_the_same_samples() {
    let user = User::new();
    let keys = user.upload(20, 300);
    user.folder("train", 20, 300);
    let file = format!("file://{}", user.path("train").display());
    for dataset in [TRAIN, "gs://bucket/train", "az://bucket/train", "train", &file] {
        user.run(&format!("epoch {dataset} --shuffle none --samples served")).succeeds();
        assert_eq!(user.served_keys("served"), keys, "{dataset}");
    }
}

#[test]
fn a_body_that_comes_steadily_may_take_longer_than_the_timeout() {
    let user = User::new();
    user.upload(1, 200_000);
    user.proxy.change(|faults| faults.drip = Some(Duration::from_secs(7)));
    let ran = user.run(&format!("get {TRAIN} {KEY} --timeout 4s")).succeeds();
    assert!(ran.bytes == bytes_of(KEY, 200_000));
    assert!(user.proxy.gets() <= 3, "{}", user.proxy.gets());
}

#[test]
fn a_body_that_goes_silent_once_is_rescued_by_a_hedge() {
    let user = User::new();
    user.upload(1, 10_000);
    user.proxy.change(|faults| faults.silent_after_half = Attempts::First);
    let ran = user.run(&format!("get {TRAIN} {KEY} --timeout 1h")).succeeds();
    assert!(ran.bytes == bytes_of(KEY, 10_000));
    assert!((2..=3).contains(&user.proxy.gets_of(OBJECT)));
}

#[test]
fn a_body_that_always_goes_silent_times_out_naming_the_key() {
    let user = User::new();
    user.upload(1, 10_000);
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    user.proxy.change(|faults| faults.silent_after_half = Attempts::All);
    for command in ["get manifest --index 0", "epoch manifest", "warm manifest"] {
        let ran = user.run(&format!("{command} --timeout 2s")).fails(1, &[KEY, TRAIN, "for 2s"]);
        assert!(command.starts_with("warm") || ran.bytes.is_empty());
    }
    assert_fields!(user.json("verify"), checked: 0);
}

#[test]
fn a_deadline_ends_the_command_while_its_read_is_stuck() {
    let user = User::new();
    user.upload(1, 100);
    user.proxy.change(|faults| faults.latency = millis(3_600_000..3_600_000));
    for sample in [KEY, "--index 0"] {
        let line = format!("get {TRAIN} {sample} --deadline 100ms --timeout 1h");
        user.run(&line).fails(1, &[KEY, "100ms"]);
    }
}

#[test]
fn cut_bodies_and_refusals_are_retried_and_never_served() {
    let user = User::new();
    let keys = user.upload(200, 3000);
    user.proxy.change(|faults| (faults.cut_share, faults.throttle_share) = (0.05, 0.05));
    user.run(&format!("epoch {TRAIN} --samples served")).succeeds();
    assert_eq!(sorted(user.served_keys("served")), keys);
    assert!(user.served("served").iter().all(|line| line["size"] == 3000));
    assert!((201..300).contains(&user.proxy.gets()));
}

#[test]
fn a_store_that_ignores_ranges_serves_a_manifest_and_its_samples_exactly() {
    let user = User::new();
    let keys = user.upload(10, 300);
    user.run(&format!("index {TRAIN} -o manifest --cache-size 0")).succeeds();
    user.store.put("train.manifest", std::fs::read(user.path("manifest")).unwrap());
    user.store.change(|switches| switches.ignore_range = true);
    user.run("epoch s3://bucket/train.manifest --samples served").succeeds();
    assert_eq!(sorted(user.served_keys("served")), keys);
}

#[test]
fn a_store_that_ignores_conditions_cannot_pass_off_a_new_version() {
    let user = User::new();
    user.upload(1, 300);
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    user.store.change(|switches| switches.ignore_if_match = true);
    user.store.put(OBJECT, vec![7; 300]);
    assert!(user.run("get manifest --index 0").fails(1, &[KEY, "changed"]).bytes.is_empty());
    assert_fields!(user.json("verify"), checked: 0);
}

#[test]
fn a_token_that_expires_mid_epoch_is_renewed_or_reported_but_never_covered_up() {
    for renewed in [true, false] {
        let user = with_a_profile("first-token");
        let keys = user.upload(100, 100);
        user.hold(&keys[5..]);
        // Only a refusal could make a sample late under this deadline.
        let line =
            format!("epoch {TRAIN} --window 2 --deadline 1m --max-replace 50% --samples out");
        let epoch =
            user.start(&format!("{line} --shuffle none --on-late replace --batch-size 1 --json"));
        eventually("the epoch is under way", || {
            user.proxy.gets_of(&format!("train/{}", keys[5])) > 0
        });
        if renewed {
            write_token(&user, "second-token");
        }
        accept_token(&user, "second-token");
        user.hold(&[]);
        if renewed {
            assert_fields!(epoch.finish().succeeds().json()["epochs"][0], replaced: 0);
            assert_eq!(sorted(user.served_keys("out")), keys);
        } else {
            let ran = epoch.finish().fails(1, &[TRAIN, "credentials have expired"]);
            assert!(
                !ran.stderr.contains("first-token") && !user.read("out").contains("instead_of")
            );
        }
    }
}

#[test]
fn keys_in_the_default_profile_are_used_and_the_metadata_service_is_not_asked() {
    let metadata = Store::start();
    let user = with_a_profile("token")
        .with("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.endpoint())
        .with("AWS_EC2_METADATA_DISABLED", "true");
    user.upload(5, 100);
    assert_eq!(number(&user.json(&format!("warm {TRAIN}"))["resident"]), 5);
    assert_eq!(metadata.requests(), 0);
}
