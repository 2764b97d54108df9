//! Listings, manifests, and when a store is asked for its keys.

use std::fs;

use crate::{
    support::bytes_of,
    user::{TRAIN, User, assert_fields, sorted},
};

#[test]
fn markers_and_litter_are_left_out_and_counted() {
    let user = User::new();
    for key in ["sub/", "sub/a", "b", ".DS_Store", "sub/._a", "_SUCCESS"] {
        user.store.put(format!("train/{key}"), "");
    }
    user.store.put("train2/c", "");
    let ran = user.run(&format!("ls {TRAIN}")).succeeds().says("left out 4 ", &[]);
    assert_eq!(ran.lines(), ["b", "sub/a"]);
    assert_fields!(user.json(&format!("index {TRAIN} -o manifest")), samples: 2, left_out: 4);
    assert!(user.run(&format!("index {TRAIN} -o manifest")).stdout.contains("left out 4 "));
}

#[test]
fn globs_choose_among_the_keys_of_a_folder_or_a_manifest() {
    let user = User::new();
    let keys = user.folder("data", 8, 10);
    user.run("index data -o manifest").succeeds();
    for dataset in ["data", "manifest"] {
        let ran = user.run(&format!("ls {dataset} --include class0/* --include *3.bin")).succeeds();
        assert_eq!(ran.lines(), [&keys[0], &keys[1], &keys[6]]);
    }
}

#[test]
fn a_manifest_on_disk_or_in_the_store_opens_without_a_listing() {
    let user = User::new();
    let keys = user.upload(50, 100);
    assert_fields!(user.json(&format!("index {TRAIN} -o manifest")), samples: 50, bytes: 5000);
    user.store.put("train.manifest", fs::read(user.path("manifest")).unwrap());
    user.store.put("train/added-later", "");
    user.proxy.reset();
    for (cache, manifest) in [("first", "manifest"), ("second", "s3://bucket/train.manifest")] {
        user.run(&format!("epoch {manifest} --cache-dir {cache} --samples served")).succeeds();
        assert_eq!(sorted(user.served_keys("served")), keys);
    }
    assert_eq!(user.proxy.listings(), 0);
}

#[test]
fn an_object_that_changed_after_indexing_is_an_error_until_it_is_indexed_again() {
    let user = User::new();
    let key = &user.upload(10, 100)[3];
    user.folder("data", 10, 100);
    for dataset in [TRAIN, "data"] {
        user.run(&format!("index {dataset} -o manifest")).succeeds();
        match dataset {
            TRAIN => user.store.put(format!("train/{key}"), bytes_of(key, 101)),
            _ => user.write(&format!("data/{key}"), bytes_of(key, 101)),
        }
        user.run("epoch manifest --max-replace 100% --deadline 1h")
            .fails(1, &[key, "changed", "tailcut index"]);
        user.run(&format!("index {dataset} -o manifest")).succeeds();
        assert_fields!(user.json("epoch manifest")["epochs"][0], bytes: 1001);
    }
}

#[test]
fn after_a_new_listing_only_what_changed_is_fetched() {
    let user = User::new();
    let keys = user.upload(20, 100);
    user.run(&format!("warm {TRAIN}")).succeeds();
    user.store.put(format!("train/{}", keys[5]), "new");
    user.store.put("train/added", "added");
    user.store.remove(&format!("train/{}", keys[9]));
    assert_fields!(user.json(&format!("warm {TRAIN}")), samples: 20, resident: 20, fetched: 2);
    assert_eq!(user.run(&format!("get {TRAIN} {}", keys[5])).stdout, "new");
}

#[test]
fn refresh_never_keeps_the_saved_listing_which_index_ignores_unless_told() {
    let user = User::new();
    user.upload(5, 100);
    user.run(&format!("ls {TRAIN}")).succeeds();
    user.store.put("train/added", "");
    assert_fields!(user.json(&format!("ls {TRAIN} --refresh never")), samples: 5);
    assert_fields!(user.json(&format!("index {TRAIN} -o manifest --refresh never")), samples: 5);
    assert_eq!(user.proxy.listings(), 1);
    assert_fields!(user.json(&format!("index {TRAIN} -o manifest")), samples: 6);
}

#[test]
fn with_the_store_away_the_saved_listing_and_the_cache_serve_an_epoch() {
    let user = User::new();
    user.upload(30, 100);
    user.run(&format!("warm {TRAIN}")).succeeds();
    user.proxy.change(|faults| faults.silent = true);
    let ran = user.run(&format!("epoch {TRAIN} --timeout 1s --json")).warns(&[TRAIN, " ago"]);
    assert_fields!(ran.json()["epochs"][0], samples: 30, hits: 30);
    user.run(&format!("ls {TRAIN} --timeout 1s --refresh always"))
        .fails(1, &[TRAIN, "no progress"]);
}

#[cfg(target_os = "linux")]
#[test]
fn data_that_cannot_be_read_is_an_error_unless_it_is_not_wanted() {
    use std::{
        ffi::OsStr,
        os::unix::{ffi::OsStrExt, fs::symlink},
    };
    let user = User::new();
    let keys = user.folder("data", 4, 10);
    let (link, misnamed) =
        (user.path("data/b.jpg"), user.path("data").join(OsStr::from_bytes(b"caf\xe9")));
    symlink("nothing", user.path("data/.#lock.bin")).unwrap();
    symlink("nothing", &link).unwrap();
    for command in ["ls", "fetch"] {
        user.run(&format!("{command} data")).fails(1, &["b.jpg", "link to nothing", "--include"]);
    }
    fs::write(misnamed, "").unwrap();
    assert_eq!(user.run("ls data --include *.bin").succeeds().lines(), keys);
    fs::remove_file(link).unwrap();
    user.run("ls data").fails(1, &["caf", "UTF-8", "rename"]);
}
