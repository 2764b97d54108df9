//! Commands other than `checkpoint` lose none of a user's files or secrets, and do as they are told.

use std::{
    fs,
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::Path,
};

use crate::{
    checkpoints::{RUN, find, load, state, state_in},
    support::{ACCESS_KEY, store::Store},
    user::{TRAIN, User, assert_fields, copy, walk},
};

/// Flips a bit, and leaves the file's size, time and inode.
fn flip(path: &Path) {
    let (found, byte) = (path.metadata().unwrap(), fs::read(path).unwrap()[40]);
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[byte ^ 1], 40).and_then(|()| file.set_modified(found.modified()?)).unwrap();
}

fn fetch(user: &User, url: &str) -> std::path::PathBuf {
    user.json(&format!("fetch {url}"))["path"].as_str().unwrap().into()
}

#[test]
fn evict_and_discard_leave_what_the_user_has_put_under_bundles() {
    let user = User::new();
    let model = state(&user, "model", 100);
    user.run("checkpoint put run staged model --no-wait").succeeds();
    let (fetched, staged) = (fetch(&user, "model"), find(&user, ".cache", "staged.jsonl"));
    let bundles = user.cache().join("bundles");
    copy(fetched.parent().unwrap(), &bundles.join("my-copy"));
    user.write("elsewhere/é #1?.bin", "mine");
    fs::remove_dir_all(fetched.join("optimiser")).unwrap();
    symlink(user.path("elsewhere"), fetched.join("optimiser")).unwrap();
    let mut own =
        ["notes", "results/a", "draft.new/a", "fetched-1/a"].map(|it| bundles.join(it)).to_vec();
    own.extend([
        fetched.join("adapter"),
        fetched.with_file_name("notes"),
        staged.with_file_name("files/notes"),
    ]);
    own.iter().for_each(|path| user.write(path.to_str().unwrap(), "mine"));
    own.extend([bundles.join("my-copy/files/model.pt"), fetched.join("optimiser/é #1?.bin")]);

    user.run("checkpoint discard run staged").succeeds();
    for _ in 0..2 {
        user.run("evict --all").succeeds();
        assert!(own.iter().all(|path| path.exists()), "{:#?}", walk(&bundles));
        assert!(
            !fetched.join("model.pt").exists() && !staged.with_file_name("files/model.pt").exists()
        );
        assert_eq!(user.json("status")["bundles"], serde_json::json!([]));
    }
    fs::remove_file(fetched.join("optimiser")).unwrap();
    assert_eq!(fs::read(fetch(&user, "model").join("model.pt")).unwrap(), model["model.pt"]);
    user.run("evict --all").succeeds();
    assert!(fetched.join("adapter").exists() && !fetched.join("model.pt").exists());
}

#[test]
fn verify_finds_a_flipped_bit_in_a_model_or_a_checkpoint_and_keeps_an_only_copy() {
    for staging in ["", "staging"] {
        let user = User::new().with("TAILCUT_STAGING_DIR", staging);
        let (saved, area) =
            (state(&user, "model", 100), if staging.is_empty() { ".cache" } else { staging });
        user.run(&format!("checkpoint put {RUN} 1 model")).succeeds();
        flip(&find(&user, area, "model.pt"));
        flip(&fetch(&user, "model").join("model.pt"));
        for name in ["model", RUN] {
            let found = user.run(&format!("verify {name} --json")).fails(1, &["1 damaged"]).json();
            assert_fields!(found, checked: 3, damaged: 1, evicted: 1);
        }
        assert_fields!(user.json("verify"), damaged: 0);
        assert!(state_in(&fetch(&user, "model")) == saved && load(&user, RUN, "1") == saved);

        user.run(&format!("checkpoint put {RUN} 2 model --no-wait")).succeeds();
        let only = find(&user, area, "staged.jsonl").with_file_name("files/model.pt");
        flip(&only);
        let ran = user.run("verify --json");
        assert_fields!(ran.json(), damaged: 1, evicted: 0);
        assert!(ran.status == Some(1) && ran.stderr.contains("staged checkpoint") && only.exists());
    }
}

#[test]
fn a_command_that_only_looks_changes_nothing() {
    let user = User::new();
    user.upload(100, 40_000);
    user.run(&format!("warm {TRAIN} --cache-size 16MiB")).succeeds();
    let (check, list) = (format!("warm {TRAIN} --check"), format!("checkpoint list {RUN}"));
    for line in ["status", "verify", &check, &list, &format!("ls {TRAIN}")] {
        user.run(&format!("{line} --cache-size 1MiB")).succeeds();
        assert_fields!(user.json("status"), capacity: 16 << 20);
    }
    assert_fields!(user.json(&check), resident: 100);
    user.run("status --cache-size 1MiB").warns(&["evict --cache-size"]);
    for line in ["status", "verify", "evict --all"] {
        user.run(&format!("{line} --cache-dir typo")).warns(&["no cache in typo"]);
    }
    user.run(&format!("{check} --cache-dir typo")).fails(1, &["lacks 100"]);
    user.run(&format!("{list} --cache-dir typo --staging-dir typo")).succeeds();
    assert!(!user.path("typo").exists());
}

#[test]
fn no_command_ignores_an_option() {
    let user = User::new();
    user.folder("data", 8, 10);
    user.run("warm data").succeeds();
    for line in [
        "evict data",
        "evict --all",
        "verify",
        "checkpoint put run 1 data",
        "checkpoint get run 1 out",
    ] {
        user.run(&format!("{line} --include class1/*")).fails(2, &["--include", "only a part"]);
    }
    for line in ["evict data", "mirror data copy", "fetch data"] {
        user.run(&format!("{line} --columns a")).fails(2, &["--columns"]);
    }
    user.run("status --mirror copy --refresh never").warns(&["no use for --refresh, --mirror"]);
    let user = user.with("TAILCUT_INCLUDE", "*");
    user.run("evict data").fails(2, &["TAILCUT_INCLUDE"]);
    assert_eq!(user.json("status")["datasets"][0]["samples"], 8);
}

#[test]
fn a_url_is_never_taken_for_a_local_path_nor_shown_with_its_password() {
    let user = User::new();
    user.folder("data", 2, 10);
    user.run("checkpoint put run 1 data").succeeds();
    let local = [
        "warm data --cache-dir",
        "warm data --keys",
        "index data -o",
        "epoch data --samples",
        "epoch data --ledger",
        "epoch data --replay",
        "epoch data --state",
        "report",
        "report ledger --html",
        "verify --staging-dir",
        "checkpoint put run 2",
        "checkpoint put run 2 data --staging-dir",
        "checkpoint get run 1",
    ];
    let others = ["checkpoint list", "fetch", "ls", "mirror data", "ls data --mirror"];
    let text = [
        "checkpoint get run URL out",
        "checkpoint discard run",
        "ls data --include",
        "get data",
        "ls data --dtype",
        "ls data --metrics",
    ];
    let (whole, folded) =
        ("https://me:hunter2@127.0.0.1:1/a?token=hunter2", "https:/me:hunter2@127.0.0.1:1/a");
    let lines = local
        .iter()
        .chain(&text)
        .map(|line| (line, whole))
        .chain(local.iter().chain(&others).map(|line| (line, folded)));
    for (line, url) in lines {
        let ran = user.run(&if line.contains("URL") {
            line.replace("URL", url)
        } else {
            format!("{line} {url}")
        });
        assert!(ran.status == Some(2) || text.contains(line), "{line} {url}: {ran:?}");
        assert!(!(ran.stdout + &ran.stderr).contains("hunter2"), "{line} {url}");
    }
    assert!(!user.path("https:").exists());
}

#[test]
fn a_key_that_is_pasted_in_place_of_its_file_is_not_shown() {
    for key in [
        "{\n \"private_key\": \"hunter2\"\n}",
        "{\"private_key\":\"hunter2\"}",
        &"hunter2".repeat(99),
    ] {
        for (variable, url) in [
            ("GOOGLE_APPLICATION_CREDENTIALS", "gs://bucket"),
            ("AWS_SHARED_CREDENTIALS_FILE", TRAIN),
        ] {
            let ran = User::new().with(variable, key).run(&format!("ls {url}"));
            assert!(!ran.fails(2, &[variable, "must name a file"]).stderr.contains("hunter2"));
        }
    }
}

#[test]
fn fetch_escapes_a_name_that_could_drive_a_terminal() {
    let user = User::new();
    user.write("model\x1b[2J.bin", "weights");
    assert!(
        user.run("fetch model\x1b[2J.bin").succeeds().stdout.ends_with("model\\u{1b}[2J.bin\n")
    );
}

#[test]
fn a_mirror_at_another_endpoint_gets_only_its_own_credentials() {
    let (site, user) = (Store::start(), User::new().with("AWS_SESSION_TOKEN", "primarys"));
    user.write(
        ".aws/credentials",
        "[default]\naws_access_key_id = home\naws_secret_access_key = home",
    );
    let user = user.with("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
    user.upload(2, 10);
    let line = format!("mirror {TRAIN} s3://bucket/copy,endpoint={}", site.endpoint());
    for sent in ["primarys", ACCESS_KEY, "Credential="] {
        site.change(|switches| switches.demand = Some(sent.into()));
        for settings in ["", ",env=SITE"] {
            user.run(&format!("{line}{settings}")).fails(1, &["no credentials were sent", "env="]);
        }
    }
    let user =
        user.with("SITE_AWS_ACCESS_KEY_ID", "site").with("SITE_AWS_SECRET_ACCESS_KEY", "site");
    site.change(|switches| switches.access_key = Some("site".into()));
    assert_fields!(user.json(&format!("{line},env=SITE")), copied: 2);
}

#[test]
fn a_mirror_neither_follows_a_link_nor_replaces_a_file_that_is_not_its_copy() {
    let user = User::new();
    ["a/1", "a/2", "b/1"].iter().for_each(|key| user.write(&format!("data/{key}"), key));
    user.run("mirror data copy").succeeds();
    fs::rename(user.path("copy/a"), user.path("moved"))
        .and_then(|()| symlink("../moved", user.path("copy/a")))
        .unwrap();
    fs::remove_file(user.path("data/a/1")).unwrap();
    for (key, primary, mirror) in
        [("a/2", "changed", None), ("notes", "new", Some("own")), ("same", "same", Some("same"))]
    {
        user.write(&format!("data/{key}"), primary);
        mirror.iter().for_each(|text| user.write(&format!("copy/{key}"), text));
    }
    let ran = user.run("mirror data copy --delete --json");
    assert_fields!(ran.json(), deleted: 0, copied: 1, failed: 2);
    assert!(
        ran.stderr.contains("is a link") && ran.stderr.contains("--overwrite"),
        "{}",
        ran.stderr
    );
    assert_eq!(
        ["moved/1", "moved/2", "copy/notes"].map(|path| user.read(path)),
        ["a/1", "a/2", "own"]
    );
    assert_fields!(user.run("mirror data copy --overwrite --json").json(), copied: 1, failed: 1);
}

#[test]
fn an_output_replaces_only_its_own_kind_and_a_tilde_is_the_home_folder() {
    let user = User::new();
    user.folder("data", 2, 10);
    user.write("thesis", "mine");
    for line in ["epoch data --ledger ledger --samples", "report ledger --html"] {
        user.run(&format!("{line} thesis")).fails(2, &["thesis", "would be lost"]);
        (0..2).for_each(|_| drop(user.run(&format!("{line} ~/out")).succeeds()));
        fs::remove_file(user.path("out")).unwrap();
    }
    user.run("checkpoint put ~/run 1 data").succeeds();
    assert!(
        user.read("thesis") == "mine" && user.path("run/1").exists() && !user.path("~").exists()
    );
}
