//! An object is cached once, under whichever folder it is opened.

use crate::{
    support::bytes_of,
    user::{TRAIN, User, assert_fields, number, on_each_engine},
};

const SIZE: usize = 16 << 10;

fn resident(user: &User, folder: &str) -> u64 {
    number(&user.run(&format!("warm {folder} --check --json")).json()["resident"])
}

#[test]
fn a_subfolder_of_what_was_warmed_has_only_hits() {
    on_each_engine(|user| {
        user.upload(200, SIZE);
        user.run("warm s3://bucket").succeeds();
        let before = user.disk_use();
        user.proxy.reset();
        let report = user.json(&format!("epoch {TRAIN} --samples served"));
        assert_fields!(report["epochs"][0], samples: 200, hits: 200);
        assert_eq!(user.served("served").len(), 200);
        let got = user.run(&format!("get {TRAIN}/class1 0005.bin")).succeeds();
        assert!(got.bytes == bytes_of("class1/0005.bin", SIZE));
        assert_eq!(user.proxy.gets(), 0);
        assert!(user.disk_use() < before + (256 << 10));
    });
}

#[test]
fn a_folder_fetches_only_what_its_subfolders_lack_or_what_has_changed() {
    let user = User::new().with("TAILCUT_HEDGE_BUDGET", "0");
    user.upload(200, SIZE);
    user.store.put("train2/class0/0000.bin", "of a folder whose name starts alike");
    user.run(&format!("warm {TRAIN}/class0 {TRAIN}/class1 {TRAIN}2")).succeeds();
    user.store.put("train/class1/0001.bin", bytes_of("class1/0001.bin", 7));
    assert_fields!(user.json(&format!("warm {TRAIN}")), resident: 200, fetched: 101);
    user.run(&format!("epoch {TRAIN} --samples served")).succeeds();
    assert_eq!(user.served("served").iter().filter(|it| it["size"] == 7).count(), 1);
}

#[test]
fn shards_are_neither_indexed_nor_fetched_again() {
    let user = User::new();
    for folder in ["a", "b"] {
        let lines: String = (0..50).map(|n| format!("{{\"{folder}\":{n}}}\n")).collect();
        user.store.put(format!("corpus/{folder}/part-0.jsonl"), lines);
    }
    user.run("warm s3://bucket/corpus").succeeds();
    assert_fields!(user.json("warm s3://bucket/corpus/b"), resident: 50, fetched: 0);
    assert_eq!(user.run("get s3://bucket/corpus/b --index 3").succeeds().stdout, "{\"b\":3}");
}

#[test]
fn evict_takes_what_lies_below_and_nothing_beside_it() {
    for (warmed, evicted, left) in [
        (format!("{TRAIN}/class0 {TRAIN}/class1"), TRAIN.to_owned(), [0, 0]),
        (TRAIN.to_owned(), format!("{TRAIN}/class0"), [0, 50]),
    ] {
        let user = User::new();
        user.upload(200, SIZE);
        user.store.put("train2/a.bin", "beside");
        user.run(&format!("warm {warmed} {TRAIN}2")).succeeds();
        assert!(number(&user.json(&format!("evict {evicted}"))["freed"]) > 0);
        assert_eq!([0, 1].map(|class| resident(&user, &format!("{TRAIN}/class{class}"))), left);
        assert_eq!(resident(&user, &format!("{TRAIN}2")), 1);
        user.run(&format!("epoch {TRAIN} --samples served")).succeeds();
        assert_eq!(user.served("served").len(), 200);
    }
}

#[test]
fn folders_that_are_warmed_together_share_their_objects() {
    for folders in [format!("{TRAIN} {TRAIN}/class0"), format!("{TRAIN}/class0 {TRAIN}")] {
        let user = User::new();
        user.upload(200, SIZE);
        assert_fields!(user.json(&format!("warm {folders}")), resident: 250, fetched: 200);
    }
}

#[test]
fn evicting_a_shard_or_a_pattern_leaves_the_folders_beside_it() {
    let user = User::new();
    user.upload(8, 10);
    user.store.put("a.jsonl", "{}\n");
    for shards in ["a.jsonl", "*.jsonl", "{a,b}.jsonl"] {
        user.run(&format!("warm {TRAIN} s3://bucket/a.jsonl")).succeeds();
        user.run(&format!("evict s3://bucket/{shards}")).succeeds();
        assert_eq!(resident(&user, TRAIN), 8);
    }
}
