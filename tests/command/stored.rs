//! Manifests and checkpoints that version 1 of each format stored must open in every
//! release. The files under `tests/fixtures/v1` are never made anew.

use std::{path::Path, process::Command};

use crate::{
    checkpoints::{RUN, State, listed, load},
    user::{User, keys},
};

fn with_fixture(name: &str) -> User {
    let user = User::new();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1").join(name);
    let copied = Command::new("cp").arg("-R").arg(fixture).arg(user.path(name)).status();
    assert!(copied.unwrap().success());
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
