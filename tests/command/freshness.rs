//! A run reads the store as it is when the run begins.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    thread::sleep,
    time::{Duration, SystemTime},
};

use crate::{
    checkpoints::{RUN, state},
    support::{
        bytes_of,
        proxy::{Action, Rule},
    },
    user::{Running, TRAIN, User, assert_fields, eventually, number, sorted, walk},
};

/// Longer than the clocks of files and processes take to tick.
const A_MOMENT: Duration = Duration::from_millis(50);

#[test]
fn a_slow_store_is_waited_for_and_listed_again_by_the_next_run() {
    let user = User::new();
    user.upload(5, 10);
    user.store.put("model/weights", "old");
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    user.store.put("train.manifest", fs::read(user.path("manifest")).unwrap());
    state(&user, "one", 10);
    user.run(&format!("checkpoint put {RUN} committed one --cache-dir other")).succeeds();
    user.run(&format!("checkpoint put {RUN} staged one --no-wait")).succeeds();
    let lines = [
        format!("ls {TRAIN}"),
        "ls s3://bucket/train.manifest".to_owned(),
        "fetch s3://bucket/model".to_owned(),
        "fetch s3://bucket/model/weights".to_owned(),
        format!("checkpoint list {RUN}"),
    ];
    lines.iter().for_each(|line| drop(user.json(line)));

    user.store.put("train/added", "");
    user.store.put("model/weights", "newer");
    user.run(&format!("index {TRAIN} -o manifest --cache-dir other")).succeeds();
    user.store.put("train.manifest", fs::read(user.path("manifest")).unwrap());
    user.proxy.change(|faults| faults.silent = true);
    let running = lines.map(|line| user.start(&format!("{line} --json")));
    eventually("the user is told", || {
        running[0].said().contains("still listing s3://bucket/train")
    });
    sleep(Duration::from_secs(1));
    user.proxy.change(|faults| faults.silent = false);

    let [listed, manifest, folder, file, checkpoints] = running.map(|running| {
        let ended = running.finish().succeeds();
        assert!(!ended.stderr.contains("using the"), "{}", ended.stderr);
        ended.json()
    });
    assert_eq!([&listed["samples"], &manifest["samples"]].map(number), [6, 6]);
    assert_eq!([&folder["bytes"], &file["bytes"]].map(number), [5, 5]);
    assert_fields!(checkpoints["checkpoints"][0], name: "committed", state: "committed");
    user.store.remove("train/added");
    assert_fields!(user.json(&format!("ls {TRAIN}")), samples: 5);
}

#[test]
fn a_store_that_asks_for_fewer_requests_is_waited_for() {
    let user = User::new();
    user.store.put("train/a", "old");
    user.write("list", "a");
    let lines = [format!("get {TRAIN} a"), format!("get {TRAIN} --keys list a")];
    lines.iter().for_each(|line| drop(user.run(line).succeeds()));
    user.store.put("train/a", "new");
    let throttling = user.proxy.add(Rule::new("GET", "", Action::Refuse(503, "SlowDown")));
    let running = lines.map(|line| user.start(&line));
    sleep(Duration::from_secs(6));
    user.proxy.lift(&throttling);
    assert_eq!(running.map(|it| it.finish().succeeds().stdout), ["new", "new"]);
}

#[test]
fn a_new_shard_that_cannot_be_read_is_an_error_and_brings_back_no_earlier_listing() {
    let user = User::new();
    user.store.put("train/a.jsonl", "1\n");
    user.run(&format!("ls {TRAIN}")).succeeds();
    user.store.put("train/b.jsonl", "2\n");
    user.proxy.change(|faults| faults.held_keys = ["train/b.jsonl".to_owned()].into());
    user.run(&format!("ls {TRAIN} --timeout 1s")).fails(1, &["b.jsonl"]);
}

#[test]
fn a_change_is_seen_at_once_while_another_process_has_the_dataset_open() {
    let user = User::new();
    let keys = user.upload(5, 10);
    user.run(&format!("get {TRAIN} {}", keys[0])).succeeds();
    user.hold(&keys[4..]);
    let _reader = user.start(&format!("epoch {TRAIN} --on-late wait"));
    eventually("it reads", || user.proxy.gets_of(&format!("train/{}", keys[4])) > 0);
    user.store.put(format!("train/{}", keys[0]), "new");
    assert_eq!(user.run(&format!("get {TRAIN} {}", keys[0])).succeeds().stdout, "new");
}

/// A process that has started, and lists the dataset once the file `gate` exists.
#[cfg(target_os = "linux")]
fn gated(user: &User, gate: &str, variables: &str) -> Running {
    let script = format!("until [ -e {gate} ]; do sleep 0.02; done; exec \"$0\" ls {TRAIN} --json");
    let mut command = user.command_of("/bin/sh".as_ref(), "-c");
    command.args([&script, env!("CARGO_BIN_EXE_tailcut")]);
    command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
    Running::of(command)
}

#[cfg(target_os = "linux")]
#[test]
fn only_the_ranks_of_one_start_share_a_listing() {
    for (job, rank) in [
        ("TORCHELASTIC_RUN_ID", "RANK"),
        ("MASTER_PORT", "LOCAL_RANK"),
        ("SLURM_STEP_ID", "SLURM_PROCID"),
        ("PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK"),
    ] {
        let user = User::new();
        user.upload(5, 10);
        let start =
            |gate, id: u32, nth: u32| gated(&user, gate, &format!("{job}={id} {rank}={nth}"));
        let samples = |running: Running, gate| {
            user.write(gate, "");
            number(&running.finish().succeeds().json()["samples"])
        };
        let (first, peer, stranger) = (start("a", 1, 0), start("b", 1, 1), start("c", 2, 1));
        sleep(A_MOMENT);
        assert_eq!(samples(first, "a"), 5);
        user.store.put("train/added", "");
        assert_eq!((samples(peer, "b"), user.proxy.listings()), (5, 1), "{job}");
        assert_eq!(samples(stranger, "c"), 6, "{job}");
        user.store.put("train/added-too", "");
        sleep(A_MOMENT);
        assert_eq!(samples(start("d", 2, 0), "d"), 7, "a restart under {job}");
    }
}

#[test]
fn a_listing_that_was_under_way_does_not_serve_a_later_run() {
    use crate::support::proxy::{Action, Rule};
    let user = User::new();
    user.upload(5, 10);
    let held = user.proxy.add(Rule::new("GET", "list-type", Action::HoldAnswer).times(1));
    let first = user.start(&format!("ls {TRAIN} --json"));
    eventually("the store has answered", || user.store.requests() > 0);
    user.store.put("train/added", "");
    sleep(A_MOMENT);
    let second = user.start(&format!("ls {TRAIN} --json"));
    sleep(Duration::from_millis(500));
    user.proxy.lift(&held);
    let samples = [first, second].map(|it| number(&it.finish().succeeds().json()["samples"]));
    assert_eq!(samples, [5, 6]);
}

/// Writes a file as an archive would that gives all its files one time.
fn unpack(user: &User, name: &str, text: &str, in_place: bool) {
    sleep(A_MOMENT);
    let written = if in_place { name } else { "unpacked" };
    user.write(written, text);
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(315_532_800);
    File::open(user.path(written)).unwrap().set_modified(time).unwrap();
    if !in_place {
        fs::rename(user.path(written), user.path(name)).unwrap();
    }
}

/// As long as each other, with their lines cut differently.
const ROWS: [&str; 3] = [
    "{\"a\":\"one\"}\n{\"a\":\"1\"}\n",
    "{\"a\":\"2\"}\n{\"a\":\"two\"}\n",
    "{\"a\":\"33\"}\n{\"a\":\"33\"}\n",
];

#[test]
fn a_file_replaced_by_one_of_the_same_size_and_time_gives_the_new_bytes() {
    let user = User::new();
    ["rows", "files"].iter().for_each(|folder| fs::create_dir(user.path(folder)).unwrap());
    user.write("keys", "a.bin");
    for (nth, rows) in ROWS.into_iter().enumerate() {
        unpack(&user, "rows/a.jsonl", rows, nth == 1);
        unpack(&user, "files/a.bin", rows, nth == 1);
        for dataset in ["rows", "rows/a.jsonl", "rows/*.jsonl", "rows --mirror copy-of-rows"] {
            let line = format!("get {dataset} a.jsonl#0");
            assert_eq!(
                user.run(&line).succeeds().lines(),
                [rows.lines().next().unwrap()],
                "{line}"
            );
        }
        for dataset in ["files", "files --keys keys", "files --mirror copy-of-files"] {
            assert_eq!(
                user.run(&format!("get {dataset} a.bin")).succeeds().stdout,
                rows,
                "{dataset}"
            );
        }
        let copy = user.run("fetch files").succeeds().stdout;
        assert_eq!(fs::read_to_string(Path::new(copy.trim()).join("a.bin")).unwrap(), rows);
        assert_fields!(user.json("mirror rows copy-of-rows"), copied: 1);
        assert_fields!(user.json("mirror files copy-of-files"), copied: 1);
    }
}

#[test]
fn a_manifest_and_a_mirror_outlast_chmod_and_a_manifest_refuses_another_shard() {
    let user = User::new();
    fs::create_dir(user.path("rows")).unwrap();
    unpack(&user, "rows/a.jsonl", ROWS[0], false);
    user.run("index rows -o manifest --cache-size 0").succeeds();
    user.run("mirror manifest copy --cache-size 0").succeeds();
    sleep(A_MOMENT);
    for file in ["rows/a.jsonl", "copy/a.jsonl"] {
        fs::set_permissions(user.path(file), Permissions::from_mode(0o440)).unwrap();
    }
    let get = "get manifest a.jsonl#0 --cache-size 0";
    assert!(user.run(get).succeeds().stdout.contains("one"));
    assert_fields!(user.json("mirror manifest copy --cache-size 0"), copied: 0);

    unpack(&user, "rows/a.jsonl", ROWS[1], false);
    let refused = user.run(get);
    assert!(refused.status == Some(1) && refused.stderr.contains("a.jsonl changed"), "{refused:?}");
    assert!(user.run(&format!("{get} --mirror copy")).succeeds().stdout.contains("one"));
}

#[test]
fn an_epoch_outlasts_its_listing_or_manifest_being_cut_short() {
    let user = User::new();
    let keys: Vec<_> = (0..1200).map(|n| format!("{n:0900}")).collect();
    keys.iter().for_each(|key| user.store.put(format!("train/{key}"), bytes_of(key, 10)));
    user.run(&format!("index {TRAIN} -o train.manifest --cache-size 0")).succeeds();
    for (cache, dataset) in [("first", "train.manifest"), ("second", TRAIN)] {
        user.proxy.reset();
        user.hold(&keys);
        let line = format!("epoch {dataset} --cache-dir {cache} --on-late wait --samples served");
        let running = user.start(&line);
        eventually("the epoch has begun", || user.proxy.gets() > 1);
        let mut files = walk(&user.path(""));
        files.retain(|file| file.extension() == Some("manifest".as_ref()));
        assert!(files.iter().any(|file| file.metadata().unwrap().len() > 1 << 20));
        files.iter().for_each(|file| drop(File::create(file).unwrap()));
        user.hold(&[]);
        running.finish().succeeds();
        assert_eq!(sorted(user.served_keys("served")), keys);
    }
}
