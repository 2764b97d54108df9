//! A manifest that was copied with its folder must not read the folder that it came from.

use std::{fs, path::Path, process::Command};

use crate::{
    support::bytes_of,
    user::{TRAIN, User, keys},
};

fn copy(user: &User, from: impl AsRef<Path>, to: &str) {
    let copied = Command::new("cp").arg("-R").arg(from.as_ref()).arg(user.path(to)).status();
    assert!(copied.unwrap().success());
}

fn fixture(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

#[test]
fn a_manifest_that_was_copied_with_a_local_folder_is_refused() {
    for place in ["train/m.manifest", "train/meta/m.manifest", "m.manifest", "meta/m.manifest"] {
        let user = User::new();
        let keys = user.folder("old/train", 8, 100);
        fs::create_dir_all(user.path(&format!("old/{place}")).parent().unwrap()).unwrap();
        user.run(&format!("index old/train -o old/{place}")).succeeds();
        copy(&user, user.path("old"), "new");
        copy(&user, user.path(&format!("old/{place}")), "alone.manifest");
        user.write(&format!("new/train/{}", keys[0]), "mended");
        for manifest in [format!("old/{place}"), "alone.manifest".to_owned()] {
            let read = user.run(&format!("get {manifest} --index 0")).succeeds();
            assert_eq!(read.bytes, bytes_of(&keys[0], 100));
        }
        let words = ["old/train", "another copy", "new/train;", "tailcut index"];
        user.run(&format!("get new/{place} --index 0")).fails(2, &words);
        fs::remove_dir_all(user.path("old")).unwrap();
        user.run(&format!("get new/{place} --index 0")).fails(2, &words);

        user.run(&format!("index new/train -o new/{place}")).succeeds();
        assert_eq!(user.run(&format!("get new/{place} --index 0")).succeeds().stdout, "mended");
    }
}

#[test]
fn so_is_one_whose_copy_was_relabelled_or_converted_also_through_a_link() {
    for place in ["m.manifest", "a/b/c/m.manifest"] {
        let user = User::new();
        for name in ["cat/1", "cat/2", "dog/3"] {
            user.write(&format!("old/{name}.jpg"), "old");
            user.write(&format!("new/the-{name}.png"), "new");
        }
        fs::create_dir_all(user.path("old/a/b/c")).unwrap();
        user.run(&format!("index old -o old/{place}")).succeeds();
        for folder in ["new", "elsewhere"] {
            user.write(
                &format!("{folder}/{place}"),
                fs::read(user.path("old").join(place)).unwrap(),
            );
        }
        user.write("elsewhere/notes.txt", "");
        std::os::unix::fs::symlink(user.path("new").join(place), user.path("link")).unwrap();
        user.run(&format!("ls new/{place}")).fails(2, &["another copy"]);
        user.run("ls link").fails(2, &["another copy"]);
        user.run(&format!("ls elsewhere/{place}")).succeeds();
    }
}

#[test]
fn one_that_lies_beside_its_folder_among_files_of_the_same_names_opens() {
    let user = User::new();
    ["images/a.jpg", "images/thumbs/a.jpg"].iter().for_each(|name| user.write(name, name));
    user.run("index images/thumbs -o images/thumbs.manifest").succeeds();
    let read = user.run("get images/thumbs.manifest a.jpg").succeeds();
    assert_eq!(read.stdout, "images/thumbs/a.jpg");
}

#[test]
fn so_is_one_of_version_1_that_was_copied_in_a_store_or_out_of_it() {
    let user = User::new();
    let manifest = fs::read(fixture("v1/train.manifest")).unwrap();
    for key in user.upload(8, 10) {
        user.store.put(format!("copy/{key}"), "mended");
        user.write(&format!("train/{key}"), "mended");
    }
    for folder in ["train", "copy", "manifests"] {
        user.store.put(format!("{folder}/m.manifest"), manifest.clone());
    }
    ["train/m.manifest", "m.manifest"].iter().for_each(|name| user.write(name, &manifest));
    for own in ["s3://bucket/train/m.manifest", "s3://bucket/manifests/m.manifest", "m.manifest"] {
        assert_eq!(user.run(&format!("ls {own}")).succeeds().lines(), keys(8));
    }
    user.run("ls s3://bucket/copy/m.manifest").fails(2, &[TRAIN, "in s3://bucket/copy;"]);
    user.run("ls train/m.manifest").fails(2, &[TRAIN, "another copy"]);
}

/// The files under `tests/fixtures/v2` are never made anew.
#[test]
fn manifests_of_version_2_open_with_their_order_and_urls() {
    let user = User::new();
    copy(&user, fixture("v2/urls.manifest"), "urls.manifest");
    let listed = user.run("ls urls.manifest").succeeds();
    assert_eq!(listed.lines(), ["img?id=2", "a+b.jpg", "img?id=2", "._c.jpg"]);
    let saved = user.json("index urls.manifest --include *.jpg -o again");
    assert_eq!(saved["dataset"], "http://127.0.0.1:1/d?rev=v1");
    let again = fs::read(user.path("again")).unwrap();
    assert!(String::from_utf8_lossy(&again).contains("/d/a+b.jpg"));
}
