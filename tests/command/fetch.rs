//! `tailcut fetch`.

use std::{fs, path::PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{
    support::{bytes_of, proxy::Attempts},
    user::{Running, User, assert_fields, eventually, number, walk},
};

const MODEL: &str = "s3://bucket/model";
/// Three blocks.
const WEIGHTS: usize = 9 << 20;
const FILES: [(&str, usize); 4] =
    [("weights.bin", WEIGHTS), (".metadata", 10), ("text/naïve #1.json", 200), ("empty", 0)];
const BYTES: usize = WEIGHTS + 210;

fn user() -> User {
    let user = User::new().with("TAILCUT_HEDGE_BUDGET", "0");
    for (name, size) in FILES {
        user.store.put(format!("model/{name}"), bytes_of(name, size));
    }
    user
}

fn path_of(result: &Value) -> PathBuf {
    result["path"].as_str().unwrap().into()
}

#[track_caller]
fn assert_whole(result: &Value) {
    for (name, size) in FILES {
        assert!(fs::read(path_of(result).join(name)).unwrap() == bytes_of(name, size), "{name}");
    }
    assert_eq!(walk(&path_of(result)).iter().filter(|path| path.is_file()).count(), FILES.len());
}

fn hold_the_weights(user: &User, held: bool) {
    let keys = held.then(|| "model/weights.bin".to_owned()).into_iter().collect();
    user.proxy.change(|faults| faults.held_keys = keys);
}

/// A download that has asked for all of the weights, and has none of them.
fn stuck(user: &User, options: &str) -> Running {
    hold_the_weights(user, true);
    let running = user.start(&format!("fetch {MODEL} --json {options}"));
    eventually("the weights are asked for", || user.proxy.gets_of("model/weights.bin") >= 3);
    running
}

#[test]
fn a_folder_is_fetched_once_and_then_only_what_changed() {
    let user = user();
    // Ways in which stores mark a folder.
    for marker in ["model", "model/text", "model/text/"] {
        user.store.put(marker, "");
    }
    let first = user.json(&format!("fetch {MODEL} --preload --keep-for 0s"));
    assert_fields!(first, files: 4, bytes: BYTES, downloaded: BYTES);
    assert_whole(&first);
    let again = user.run(&format!("fetch {MODEL}/ --keep-for 0s")).succeeds();
    assert_eq!((again.lines(), &*again.stderr), (vec![first["path"].as_str().unwrap()], ""));
    assert_eq!(user.proxy.gets_of("model/weights.bin"), 3);

    user.store.put("model/.metadata", "0123456789");
    user.store.remove("model/empty");
    let changed = user.json(&format!("fetch {MODEL}"));
    assert_fields!(changed, files: 3, downloaded: 10);
    assert_eq!(fs::read(path_of(&changed).join(".metadata")).unwrap(), b"0123456789");
    assert!(!path_of(&changed).join("empty").exists() && !path_of(&first).exists());
    assert_fields!(user.json(&format!("fetch {MODEL} --include *.json")), files: 1, downloaded: 0);
}

#[test]
fn a_file_comes_from_every_kind_of_store() {
    let user = user();
    user.write("disk/weights.bin", bytes_of("weights.bin", WEIGHTS));
    let web = format!("{}/bucket/model", user.proxy.endpoint());
    for root in [MODEL, "gs://bucket/model", "az://bucket/model", &web, "disk"] {
        let result = user.json(&format!("fetch {root}/weights.bin"));
        assert_fields!(result, files: 1, downloaded: WEIGHTS);
        assert!(path_of(&result).ends_with("weights.bin"));
        assert!(fs::read(path_of(&result)).unwrap() == bytes_of("weights.bin", WEIGHTS));
        assert_fields!(user.json(&format!("fetch {root}/weights.bin")), downloaded: 0);
    }
    assert_fields!(user.json("fetch disk"), files: 1, bytes: WEIGHTS);
    assert!(path_of(&user.json(&format!("fetch {MODEL}/empty"))).is_file());
    user.store.put("model/weights.bin", "new");
    assert_eq!(fs::read(path_of(&user.json(&format!("fetch {web}/weights.bin")))).unwrap(), b"new");
}

#[test]
fn what_cannot_be_fetched_is_a_clear_error() {
    let user = user();
    user.run("fetch s3://bucket/absent").fails(1, &["s3://bucket/absent", "no files"]);
    user.run("fetch absent").fails(1, &["absent", "does not exist"]);
    user.run(&format!("fetch {}/bucket/absent", user.proxy.endpoint())).fails(1, &["absent"]);
    user.run(&format!("fetch {MODEL} --include *.pt")).fails(1, &["*.pt"]);
    user.run("fetch ftp://host/model").fails(2, &["ftp://"]);
    let small = user.run(&format!("fetch {MODEL} --cache-size 4MiB"));
    assert_eq!(small.fails(1, &["9.0 MiB", "4.0 MiB", "--cache-size"]).stdout, "");
    assert_eq!(user.run(&format!("fetch {MODEL} --cache-size 0")).status, Some(1));
    let full = user.run_with_file_limit(&format!("fetch {MODEL} --cache-size 64MiB"), 2 << 20);
    full.fails(1, &["cannot write"]);
    user.store.put("model/weights.bin/inside", "x");
    user.run(&format!("fetch {MODEL}")).fails(1, &["weights.bin", "folder"]);
    assert_eq!(user.json("status")["bundles"], serde_json::json!([]));
}

#[test]
fn eight_processes_download_once() {
    let user = user();
    let first = stuck(&user, "");
    let others: Vec<_> = (1..8).map(|_| user.start(&format!("fetch {MODEL} --json"))).collect();
    eventually("all have listed the folder", || user.proxy.listings() >= 8);
    hold_the_weights(&user, false);
    let results: Vec<_> =
        others.into_iter().chain([first]).map(|run| run.finish().succeeds().json()).collect();
    assert_eq!(results.iter().map(|r| number(&r["downloaded"])).sum::<u64>(), BYTES as u64);
    assert!(results.iter().all(|result| result["path"] == results[0]["path"]));
    assert_whole(&results[0]);
}

#[test]
fn a_killed_download_leaves_nothing_and_whoever_waits_takes_over() {
    let user = user();
    stuck(&user, "").kill();
    assert_eq!(user.json("status")["bundles"], serde_json::json!([]));
    user.proxy.reset();
    let holder = stuck(&user, "");
    let waiter = user.start(&format!("fetch {MODEL} --json"));
    eventually("both have listed the folder", || user.proxy.listings() >= 2);
    holder.kill();
    hold_the_weights(&user, false);
    assert_whole(&waiter.finish().succeeds().json());
}

#[test]
fn a_stopped_download_is_taken_over_and_does_no_harm_when_it_wakes() {
    let user = user();
    let _owner = user.start("serve");
    eventually("the folder has an owner", || user.cache().join("owner.socket").exists());
    let holder = stuck(&user, "--timeout 10m");
    let signal = |signal| kill_process(Pid::from_child(&holder.child), signal).unwrap();
    signal(Signal::STOP);
    hold_the_weights(&user, false);
    let taken_over = user.json(&format!("fetch {MODEL}"));
    assert_whole(&taken_over);
    signal(Signal::CONT);
    assert_fields!(holder.finish().succeeds().json(), path: taken_over["path"]);
    assert_whole(&taken_over);
}

#[test]
fn a_block_that_stalls_is_hedged() {
    let user = user().with("TAILCUT_HEDGE_BUDGET", "5%");
    user.proxy.change(|faults| faults.silent_after_half = Attempts::First);
    // Without a hedge, the retry would come after a third of the timeout.
    let result = user.json(&format!("fetch {MODEL} --include weights.bin --timeout 1h"));
    assert!(
        fs::read(path_of(&result).join("weights.bin")).unwrap() == bytes_of("weights.bin", WEIGHTS)
    );
    assert!(user.proxy.gets_of("model/weights.bin") > 3);
}

#[test]
fn an_earlier_copy_serves_while_the_store_is_down() {
    let user = user();
    let file = format!("{MODEL}/weights.bin");
    let paths = [MODEL, &file].map(|url| user.run(&format!("fetch {url}")).succeeds().stdout);
    user.proxy.change(|faults| faults.silent = true);
    for (url, path) in [MODEL, &file].into_iter().zip(paths) {
        let served = user.run(&format!("fetch {url} --timeout 300ms"));
        assert_eq!(served.warns(&["earlier copy", url]).stdout, path);
        assert_eq!(user.run(&format!("fetch {url} --refresh never")).succeeds().stdout, path);
    }
    user.run(&format!("fetch {MODEL} --timeout 300ms --refresh always")).fails(1, &["progress"]);
}

#[test]
fn a_copy_is_kept_for_its_grace_period_within_the_capacity_until_it_is_evicted() {
    let user = user().with("TAILCUT_CACHE_SIZE", "12MiB");
    user.upload(80, 100_000);
    let warm = format!("warm {}", crate::user::TRAIN);
    user.run(&warm).succeeds();
    let result = user.json(&format!("fetch {MODEL}"));
    assert!(user.disk_use() <= 12 << 20);
    assert_fields!(user.json(&warm), full: true);
    assert!(user.disk_use() <= 12 << 20);
    assert_whole(&result);
    assert_fields!(user.json("status")["bundles"][0], name: MODEL, staged: false, in_use: true);
    assert!(user.run("status").succeeds().stdout.contains(MODEL));

    assert!(number(&user.json(&format!("evict {MODEL}/"))["freed"]) >= BYTES as u64);
    assert!(!path_of(&result).exists());
    let result = user.json(&format!("fetch {MODEL} --keep-for 0s"));
    assert_fields!(user.json(&warm), complete: true);
    assert!(!path_of(&result).exists());
    let result = user.json(&format!("fetch {MODEL}"));
    user.run("evict --all").succeeds();
    assert!(!path_of(&result).exists());
}
