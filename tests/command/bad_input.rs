//! Each mistake gets one line that names the thing and the remedy.

use std::fs;

use crate::user::{Ran, TRAIN, User, walk};

#[test]
fn a_wrong_url_is_named_with_the_right_forms() {
    let user = User::new();
    user.run("ls ftp://bucket/train").fails(2, &["ftp://bucket/train", "s3://"]);
    user.run("ls s3:/bucket/train").fails(2, &["s3:/bucket/train", "two slashes"]);
    user.run("ls s3://").fails(2, &["s3://BUCKET/PREFIX"]);
    user.run("ls s3://other/train").fails(1, &["s3://other/train", "check its name"]);
    user.run("ls nowhere").fails(1, &["nowhere", "check the path"]);
    user.run(&format!("ls {}", user.web())).fails(2, &[&user.web(), "key list"]);
}

#[test]
fn missing_credentials_are_named_with_their_sources() {
    let user = User::new().with("AWS_ACCESS_KEY_ID", "").with("AWS_SECRET_ACCESS_KEY", "");
    user.run(&format!("warm {TRAIN}")).fails(1, &[TRAIN, "AWS_ACCESS_KEY_ID", "~/.aws"]);
    assert_eq!(user.store.requests(), 0);
}

#[test]
fn a_dataset_without_samples_says_why() {
    let user = User::new();
    user.write("litter/.DS_Store", "");
    fs::create_dir(user.path("empty")).unwrap();
    user.folder("data", 2, 10);
    for command in ["ls", "warm", "epoch", "index -o manifest", "demo"] {
        user.run(&format!("{command} empty")).fails(1, &["empty", "no samples", "check the path"]);
        user.run(&format!("{command} litter")).fails(1, &["litter", "system files"]);
        user.run(&format!("{command} data --include *.jpg")).fails(1, &["no samples", "*.jpg"]);
    }
    assert!(!user.path("manifest").exists());
}

#[test]
fn a_missing_key_index_or_field_is_named() {
    let user = User::new();
    user.folder("data", 4, 10);
    user.run("get data cat.jpg").fails(1, &["cat.jpg", "tailcut ls"]);
    user.run("get data --index 4").fails(1, &["no sample 4", "numbered from 0"]);
    user.run("get data --index 0 --field jpg").fails(2, &["jpg", "fields are: data"]);
    user.run("get data").fails(2, &["KEY", "--help"]);
    user.run("get data cat.jpg --index 0").fails(2, &["--index", "KEY"]);
}

#[test]
fn a_rank_beyond_the_world_size_is_refused() {
    let user = User::new();
    user.folder("data", 4, 10);
    user.run("epoch data --rank 4 --world-size 4").fails(2, &["rank 4", "0 to 3"]);
    user.run("epoch data --rank 1").fails(2, &["--world-size", "give both"]);
    user.run("epoch data --rank -1 --world-size 4").fails(2, &["--rank", "-1", "whole number"]);
    user.with("RANK", "first")
        .with("WORLD_SIZE", "4")
        .run("epoch data")
        .fails(2, &["RANK", "first"]);
}

#[test]
fn a_wrong_value_is_named_with_its_option() {
    let user = User::new();
    user.folder("data", 4, 10);
    let cases: [(&str, &[&str]); 16] = [
        ("--max-replace 101%", &["--max-replace", "101%", "0% to 100%"]),
        ("--hedge-budget 5", &["--hedge-budget", "0% to 100%"]),
        ("--cache-size lots", &["--cache-size", "lots", "500GiB"]),
        ("--step 50", &["--step", "250ms"]),
        ("--deadline soon", &["--deadline", "soon"]),
        ("--on-late skip", &["--on-late", "wait, swap, replace"]),
        ("--engine lmdb", &["--engine", "sled or rocksdb"]),
        ("--format rar", &["--format", "auto, files"]),
        ("--include [", &["include pattern"]),
        ("--batch-size 0", &["batch size is 0"]),
        ("--epochs 0", &["epochs is 0"]),
        ("--epoch 18446744073709551615", &["too far"]),
        ("--concurrency 0", &["--concurrency must be", "not 0"]),
        ("--timeout 0s", &["--timeout of 0"]),
        ("--eval --drop-last", &["leave out --eval or --drop-last"]),
        ("--sead 1", &["--sead", "--seed"]),
    ];
    for (options, words) in cases {
        user.run(&format!("epoch data {options}")).fails(2, words);
    }
    user.run("wram data").fails(2, &["wram", "warm"]);
    user.with("TAILCUT_CACHE_SIZE", "lots").run("status").fails(2, &["TAILCUT_CACHE_SIZE", "lots"]);
}

#[test]
fn a_damaged_manifest_is_refused() {
    let user = User::new();
    user.folder("data", 40, 10);
    user.run("index data -o manifest").succeeds();
    let whole = fs::read(user.path("manifest")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for bytes in [&flipped[..], &whole[..whole.len() / 2], &whole[..3], b"", b"a.jpg\nb.jpg\n"] {
        user.write("broken", bytes);
        user.run("epoch broken").fails(1, &["broken", "index"]);
    }
}

#[test]
fn a_cache_folder_with_other_files_is_refused_and_left_alone() {
    let user = User::new();
    user.folder("data", 8, 10);
    user.write("papers/thesis.tex", "years of work");
    for folder in ["papers", "data"] {
        let before = walk(&user.path(folder));
        for command in ["warm data", "epoch data", "evict --all", "verify", "status", "serve"] {
            let ran = user.run(&format!("{command} --cache-dir {folder} --cache-size 1MiB"));
            ran.fails(2, &[folder, "did not make", "empty cache folder"]);
        }
        assert_eq!(walk(&user.path(folder)), before);
    }
    user.run("status --cache-dir papers/thesis.tex").fails(2, &["thesis.tex", "not a folder"]);
    assert_eq!(user.read("papers/thesis.tex"), "years of work");
}

#[test]
fn an_output_that_is_another_kind_of_file_is_not_overwritten() {
    let user = User::new();
    user.folder("data", 4, 10);
    user.write("notes", "mine");
    user.run("index data -o notes").fails(2, &["notes", "another name"]);
    user.run("epoch data --ledger notes").fails(2, &["notes", "another name"]);
    user.run("epoch data --state notes").fails(1, &["notes", "new file"]);
    assert_eq!(user.read("notes"), "mine");
}

#[test]
fn a_file_that_cannot_be_used_is_named() {
    let user = User::new();
    user.folder("data", 4, 10);
    for line in [
        "index data -o no/file",
        "warm data --keys no/file",
        "epoch data --samples no/file",
        "epoch data --replay no/file",
        "epoch data --state no/file",
    ] {
        user.run(line).fails(1, &["no/file"]);
    }
    user.write("plain", "");
    user.run("epoch data --ledger plain/file").fails(1, &["plain"]);
    user.run("index data -o s3://bucket/manifest").fails(2, &["local folder", "data"]);
}

#[test]
fn a_path_that_is_not_utf8_is_refused() {
    use std::os::unix::ffi::OsStrExt;
    let user = User::new();
    let mut command = user.command("ls");
    command.arg(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    Ran::of(command, b"").fails(2, &["caf", "UTF-8"]);
}

#[test]
#[cfg(not(feature = "rocksdb"))]
fn an_engine_that_was_not_built_names_its_feature() {
    User::new().run("status --engine rocksdb").fails(2, &["cargo feature \"rocksdb\""]);
}

#[test]
#[cfg(feature = "rocksdb")]
fn a_folder_refuses_another_engine_than_its_own() {
    let user = User::new();
    user.run("serve --idle 0s --engine rocksdb").succeeds();
    user.run("status --engine sled").fails(2, &["rocksdb", "another folder"]);
}
