//! Manifests and checkpoints that version 1 of each format stored must open in every
//! release. The files under `tests/fixtures/v1` are never made anew.

use std::{
    fs::File,
    path::Path,
    time::{Duration, SystemTime},
};

use crate::{
    checkpoints::{RUN, State, listed, load},
    user::{User, copy, keys},
};

fn with_fixture(name: &str) -> User {
    with_fixture_of("v1", name)
}

fn with_fixture_of(version: &str, name: &str) -> User {
    let user = User::new();
    let fixture =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(version).join(name);
    copy(&fixture, &user.path(name));
    user
}

fn files(files: &[(&str, &str)]) -> State {
    files.iter().map(|&(path, text)| (path.to_owned(), text.into())).collect()
}

#[test]
fn a_committed_checkpoint_loads_and_its_store_can_be_pruned() {
    let user = with_fixture("checkpoints");
    assert_eq!(listed(&user, "checkpoints"), "step-2:committed");
    let parts = [("rank-0.pt", "zero\n"), ("rank-1.pt", "one\n")];
    assert_eq!(load(&user, "checkpoints", "latest"), files(&parts));
    assert_eq!(load(&user, "checkpoints", "latest --job 7 --rank 1"), files(&parts[1..]));
    user.write("model.pt", "new");
    user.run("checkpoint put checkpoints step-3 model.pt --keep 1").succeeds();
    assert_eq!(listed(&user, "checkpoints"), "step-3:committed");
    assert!(!user.path("checkpoints/step-2").exists());
    let backup = with_fixture("checkpoints");
    copy(&backup.path("checkpoints/step-2"), &user.path("checkpoints/step-2"));
    user.run("checkpoint put checkpoints step-4 model.pt --keep 1").succeeds();
    assert_eq!(load(&user, "checkpoints", "step-2"), files(&parts));
}

#[test]
fn a_committed_checkpoint_is_entered_in_the_index_and_can_be_deleted() {
    let user = with_fixture("checkpoints");
    user.write("model.pt", "new");
    user.run("checkpoint put checkpoints step-3 model.pt").succeeds();
    assert_eq!(std::fs::read_dir(user.path("checkpoints/_tailcut/index-v1")).unwrap().count(), 2);
    user.run("checkpoint delete checkpoints step-3").succeeds();
    assert_eq!(load(&user, "checkpoints", "latest").len(), 2);
    user.run("checkpoint delete checkpoints step-2").succeeds();
    assert!(!user.path("checkpoints/step-2").exists());
}

#[test]
fn a_version_1_checkpoint_from_a_clock_that_was_fast_is_older_than_what_follows() {
    let user = with_fixture("checkpoints");
    let written = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    let commit = File::open(user.path("checkpoints/step-2/_tailcut/commit-1.jsonl"));
    commit.unwrap().set_modified(written).unwrap();
    assert_eq!(
        user.json("checkpoint list checkpoints")["checkpoints"][0]["saved"],
        "2023-11-14T22:13:20Z"
    );
}

#[test]
fn checkpoints_of_version_2_load_and_their_store_can_be_pruned() {
    let user = with_fixture_of("v2", "checkpoints");
    assert_eq!(listed(&user, "checkpoints"), "step-1:committed step-2:committed");
    let parts = [("rank-0.pt", "zero\n"), ("rank-1.pt", "one\n")];
    assert_eq!(load(&user, "checkpoints", "latest"), files(&parts));
    user.write("model.pt", "new");
    for name in ["step-3", "step-4"] {
        let put = user.run(&format!("checkpoint put checkpoints {name} model.pt --keep 1"));
        assert_eq!(put.succeeds().stderr, "");
    }
    // The fixture was saved under another path.
    assert_eq!(listed(&user, "checkpoints"), "step-1:committed step-2:committed step-4:committed");

    let user = with_fixture_of("v2", "staging");
    user.run(&format!("checkpoint flush {RUN} --staging-dir staging")).succeeds();
    assert_eq!(load(&user, RUN, "step-1"), files(&parts[..1]));
}

#[test]
fn a_staged_checkpoint_is_uploaded_from_a_cache_or_a_staging_folder() {
    for (fixture, option) in [("cache-staged", "--cache-dir"), ("staging", "--staging-dir")] {
        let user = with_fixture(fixture);
        user.run(&format!("evict --all --cache-dir {}", fixture.replace("staging", "other")))
            .succeeds();
        assert_eq!(listed(&user, &format!("{RUN} {option} {fixture}")), "step-1:staged");
        user.run(&format!("checkpoint flush {RUN} {option} {fixture}")).succeeds();
        assert_eq!(load(&user, RUN, "step-1"), files(&[("rank-0.pt", "zero\n")]));
    }
}

#[test]
fn a_manifest_opens_with_its_keys_and_versions() {
    let user = with_fixture("train.manifest");
    user.upload(8, 10);
    assert_eq!(user.run("ls train.manifest").succeeds().lines(), keys(8));
    user.run("epoch train.manifest --samples served").succeeds();
    assert_eq!((user.served("served").len(), user.proxy.listings()), (8, 0));
}
