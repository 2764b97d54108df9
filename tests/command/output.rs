//! What reaches standard output and standard error, and how options are given.

use std::process::Stdio;

use crate::{
    support::SECRET_KEY,
    user::{Ran, TRAIN, User, assert_fields},
};

const COMMANDS: [&str; 11] =
    ["demo", "index", "ls", "warm", "get", "epoch", "report", "status", "verify", "evict", "serve"];

#[test]
fn every_command_has_help_that_shows_variables_but_not_their_values() {
    let user = User::new().with("TAILCUT_CACHE_DIR", "private-place");
    let overview = user.run("");
    assert_eq!(overview.status, Some(2));
    for command in COMMANDS {
        assert!(overview.stderr.contains(&format!("\n  {command} ")), "{}", overview.stderr);
        let help = user.run(&format!("{command} --help")).succeeds().stdout;
        assert!(help.contains("TAILCUT_CACHE_DIR") && !help.contains("private-place"), "{help}");
    }
    assert_eq!(user.run("--version").lines(), [concat!("tailcut ", env!("CARGO_PKG_VERSION"))]);
}

#[test]
fn variables_stand_for_options_and_yield_to_them() {
    let user = (User::new().with("TAILCUT_CACHE_DIR", "by-variable"))
        .with("TAILCUT_CACHE_SIZE", "3MiB")
        .with("TAILCUT_JSON", "1")
        .with("TAILCUT_MMAP", "false")
        .with("TAILCUT_TIMEOUT", "");
    let path = |name| user.path(name).display().to_string();
    assert_fields!(user.run("status").json(), path: path("by-variable"), capacity: 3 << 20);
    let status = user.run("status --cache-dir by-option --cache-size 5MiB").json();
    assert_fields!(status, path: path("by-option"), capacity: 5 << 20);
}

#[test]
fn shared_options_are_harmless_where_they_have_no_bearing() {
    let user = User::new();
    user.folder("data", 3, 10);
    let options = "--cache-size 8MiB --engine sled --format files --refresh always \
                   --mmap --hedge-budget 0 --concurrency 4 --timeout 1m --json";
    let lines = ["index data -o m", "ls m", "warm m", "epoch m", "status", "verify", "evict m"];
    for line in lines.into_iter().chain(["serve --idle 0s"]) {
        let ran = user.run(&format!("{line} {options}")).succeeds();
        assert!(ran.json().is_object() && ran.stderr.is_empty(), "{line}: {ran:?}");
    }
    assert_eq!(user.run(&format!("get m --index 0 {options}")).bytes.len(), 10);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly_but_hides_no_verdict() {
    let user = User::new();
    user.folder("data", 3, 10);
    let run = |line| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        Ran::from(user.command(line).stdin(Stdio::null()).stdout(writer).output().unwrap())
    };
    run("warm data --check").fails(1, &["lacks 3"]);
    for line in ["ls data", "get data --index 0", "epoch data --samples -", "status", "--help"] {
        assert_eq!(run(line).succeeds().stderr, "", "{line}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_is_an_error() {
    let user = User::new();
    user.folder("data", 3, 10);
    for line in ["ls data", "get data --index 0"] {
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        Ran::from(user.command(line).stdout(full).output().unwrap()).fails(1, &["standard output"]);
    }
}

#[test]
fn a_key_with_control_characters_stays_on_one_line() {
    let user = User::new();
    let key = "two\nlines\u{1b}[31m";
    user.write(&format!("data/{key}"), "bytes");
    assert_eq!(user.run("ls data").lines(), ["two\\nlines\\u{1b}[31m"]);
    assert_eq!(user.json("ls data")["keys"][0], key);
    let served = user.run("epoch data --samples -").succeeds();
    assert_eq!((served.lines().len(), &served.json()["key"]), (1, &key.into()));
    let get = |key| {
        let mut command = user.command("get data");
        command.arg(key);
        Ran::of(command, b"")
    };
    assert_eq!(get(key).stdout, "bytes");
    get("no\nsuch").fails(1, &["no\\nsuch"]);
}

#[test]
fn credentials_reach_neither_the_output_nor_the_files() {
    let user = User::new().with("AWS_SESSION_TOKEN", "hunter2");
    user.write("list", user.upload(2, 10).join("\n"));
    let web = user.web().replace("://", "://me:hunter2@") + "?token=hunter2";
    let lines = [
        format!("index {web} --keys list -o manifest"),
        format!("warm {web} --keys list --json"),
        format!("epoch {web} --keys list --ledger ledger --state state"),
        "status".to_owned(),
        format!("verify {web}"),
        format!("evict {web}"),
        format!("evict {web}"),
        format!("verify {web}"),
        format!("ls {web}"),
        format!("get {web} gone"),
        format!("get {TRAIN} {web}"),
        format!("ls {TRAIN} {web}"),
        format!("ls {TRAIN} --keys {web}"),
        format!("ls {TRAIN} --timeout {web}"),
        format!("index {TRAIN} -o {web}"),
        "ls s3://me:hunter2@bucket/train".to_owned(),
    ];
    let mut said: Vec<_> = lines.iter().map(|line| user.run(line)).collect();
    user.store.change(|switches| switches.access_key = Some("another".into()));
    said.push(user.run(&format!("ls {TRAIN}")).fails(1, &["denied"]));
    let files = ["manifest", "ledger", "state"].map(|name| std::fs::read(user.path(name)).unwrap());
    let files = files.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    for text in said.into_iter().map(|ran| ran.stdout + &ran.stderr).chain(files) {
        assert!(
            !text.is_empty() && !text.contains("hunter2") && !text.contains(SECRET_KEY),
            "{text}"
        );
    }
}

#[test]
fn get_of_a_row_without_a_field_prints_all_of_it() {
    let user = User::new();
    user.write("rows.csv", "id,label\n7,cat\n");
    assert_eq!(user.json("get rows.csv --index 0"), serde_json::json!({"id": "7", "label": "cat"}));
    assert_eq!(user.run("get rows.csv --index 0 --field label").succeeds().stdout, "cat");
}
