//! What was stored in version 1 of each format must open in every release. The files under
//! `tests/fixtures/v1` are never made anew: a new version gets a folder of its own.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tailcut::{LoaderState, Refresh, blocking::Cache};

use crate::{
    shards::{Shards, serve},
    stage::Stage,
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1").join(name)
}

fn copy_of(name: &str, stage: &Stage) -> Cache {
    let folder = stage.folder.path().join("old");
    let copied = Command::new("cp").arg("-R").arg(fixture(name)).arg(&folder).status();
    assert!(copied.unwrap().success());
    Cache::builder(folder).open().unwrap()
}

#[test]
fn a_cache_folder_opens_with_its_listings_samples_and_values() {
    let (stage, shards) = (Stage::new(20, 50), Shards::new(1, true));
    let cache = copy_of("cache", &stage);
    assert_eq!(cache.get("key").unwrap().unwrap(), "value");

    let files = cache.dataset_from(stage.clone()).refresh(Refresh::Never).open().unwrap();
    assert_eq!(stage.serve(files.loader().build().unwrap().epoch(0)).len(), 20);
    let listings = stage.script().listings;
    assert_eq!((stage.reads(), listings), (0, 0));

    let lines = cache.dataset_from(shards.clone()).refresh(Refresh::Never).open().unwrap();
    assert_eq!(serve([lines.get_many(&[7, 8])].into_iter()), [7, 8]);
    assert_eq!((lines.len(), shards.reads().1), (200, 0));
}

#[test]
fn a_ledger_replays_and_a_state_resumes() {
    let stage = Stage::new(20, 50);
    let data = stage.open();
    let replayed =
        stage.serve(data.loader().replay(fixture("ledger.jsonl")).build().unwrap().epoch(1));
    assert_eq!(replayed, [16, 3, 1, 5, 11, 18, 12, 10, 4, 13, 7, 19, 9, 8, 0, 17, 15, 14, 6, 11]);

    let state =
        LoaderState::from_json(&fs::read_to_string(fixture("state.json")).unwrap()).unwrap();
    let mut resumed =
        data.loader().seed(7).on_late(tailcut::OnLate::Wait).resume(state).build().unwrap();
    assert_eq!(stage.serve(resumed.epoch(1)), [2, 7, 19, 9, 8, 0, 17, 15, 14, 6]);
}

#[cfg(feature = "rocksdb")]
#[test]
fn a_rocksdb_cache_folder_opens_with_its_samples_and_values() {
    let stage = Stage::new(20, 50);
    let cache = copy_of("cache-rocksdb", &stage);
    assert_eq!(cache.status().unwrap().engine, tailcut::Engine::RocksDb);
    assert_eq!(cache.get("key").unwrap().unwrap(), "value");
    let files = cache.dataset_from(stage.clone()).refresh(Refresh::Never).open().unwrap();
    assert_eq!(stage.serve(files.loader().build().unwrap().epoch(0)).len(), 20);
    assert_eq!(stage.reads(), 0);
}
