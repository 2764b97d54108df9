//! `tailcut checkpoint`, on a file system and on an object store.

use std::{collections::BTreeMap, fs, path::Path};

use crate::{
    support::bytes_of,
    user::{TRAIN, User, assert_fields, walk},
};

pub const RUN: &str = "s3://bucket/run";

/// A training state's files, by path.
pub type State = BTreeMap<String, Vec<u8>>;

/// Writes a state into a folder of this name, which its bytes depend on.
pub fn state(user: &User, name: &str, model_size: usize) -> State {
    user.write(&format!("{name}/model.pt"), bytes_of(name, model_size));
    user.write(&format!("{name}/optimiser/é #1?.bin"), name);
    user.write(&format!("{name}/.empty"), "");
    state_in(&user.path(name))
}

pub fn state_in(folder: &Path) -> State {
    let files = walk(folder).into_iter().filter(|path| path.is_file());
    let name = |path: &Path| path.strip_prefix(folder).unwrap().to_str().unwrap().to_owned();
    files.map(|path| (name(&path), fs::read(&path).unwrap())).collect()
}

/// What a node with an empty cache loads.
#[track_caller]
pub fn load(user: &User, store: &str, name: &str) -> State {
    ["loaded", "reader"].iter().for_each(|folder| drop(fs::remove_dir_all(user.path(folder))));
    user.run(&format!("checkpoint get {store} {name} loaded --cache-dir reader")).succeeds();
    state_in(&user.path("loaded"))
}

/// As `name:state`, oldest first.
#[track_caller]
pub fn listed(user: &User, store: &str) -> String {
    let list = user.json(&format!("checkpoint list {store}"));
    let word = |it: &serde_json::Value| format!("{}:{}", it["name"], it["state"]).replace('"', "");
    list["checkpoints"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
}

pub fn find(user: &User, folder: &str, ending: &str) -> std::path::PathBuf {
    walk(&user.path(folder)).into_iter().find(|path| path.ends_with(ending)).unwrap()
}

fn spoil(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    bytes[40] ^= 1;
    fs::remove_file(path).and_then(|()| fs::write(path, bytes)).unwrap();
}

#[test]
fn a_checkpoint_comes_back_exactly_from_every_kind_of_store() {
    let user = User::new();
    let mut saved = state(&user, "one", 20 << 20);
    user.write("elsewhere/step.json", "1");
    saved.insert("step.json".into(), b"1".into());
    for store in ["store", RUN, "gs://bucket/google"] {
        let put = user.json(&format!("checkpoint put {store} step-1 one elsewhere/step.json"));
        assert_fields!(put, name: "step-1", state: "committed");
        assert!(load(&user, store, "latest") == saved);
        if store == "store" {
            let attempt = put["attempt"].as_str().unwrap();
            assert!(state_in(&user.path(&format!("store/step-1/{attempt}"))) == saved);
        }
    }
}

#[test]
fn latest_goes_by_the_order_of_saving_and_not_by_name_or_upload() {
    let user = User::new();
    let (first, second) = (state(&user, "one", 100), state(&user, "two", 100));
    user.run("checkpoint put store z one --no-wait").succeeds();
    user.run("checkpoint get store latest loaded").fails(1, &["no committed checkpoint"]);
    user.run("checkpoint get store z loaded").fails(1, &["only staged"]);
    user.run("checkpoint put store a two --cache-dir other").succeeds();
    assert_eq!(listed(&user, "store"), "z:staged a:committed");
    user.run("checkpoint flush").succeeds();
    assert_eq!(listed(&user, "store"), "z:committed a:committed");
    assert_eq!((load(&user, "store", "z"), load(&user, "store", "latest")), (first, second));
}

#[test]
fn the_ranks_of_a_job_get_one_latest_although_another_commits_between_them() {
    let user = User::new();
    let (first, second) = (state(&user, "one", 100), state(&user, "two", 100));
    user.run(&format!("checkpoint put {RUN} 1 one")).succeeds();
    assert_eq!(load(&user, RUN, "latest --job 17"), first);
    user.run(&format!("checkpoint put {RUN} 2 two")).succeeds();
    assert_eq!(load(&user, RUN, "latest --job 17"), first);
    assert_eq!(load(&user, RUN, "latest --job 18"), second);
    user.run(&format!("checkpoint put {RUN} 3 two --keep 1")).succeeds();
    user.run(&format!("checkpoint get {RUN} latest loaded --job 17")).fails(1, &["new --job"]);
}

#[test]
fn parts_commit_only_with_all_the_others_of_their_own_attempt() {
    let user = User::new();
    let put = |rank: u32, attempt: &str| {
        user.write(&format!("rank-{rank}"), attempt);
        user.run(&format!(
            "checkpoint put {RUN} step rank-{rank} --rank {rank} --world-size 2 --attempt {attempt} --cache-dir node-{rank}"
        ))
    };
    put(0, "a").succeeds();
    put(1, "b").succeeds();
    assert_eq!(listed(&user, RUN), "");
    put(0, "a").fails(1, &["new attempt"]);
    put(0, "b").succeeds();
    let files = |names: &[&str]| names.iter().map(|&name| (name.into(), b"b".into())).collect();
    assert_eq!(load(&user, RUN, "step"), files(&["rank-0", "rank-1"]));
    assert_eq!(load(&user, RUN, "step --rank 1"), files(&["rank-1"]));
    user.run(&format!("checkpoint get {RUN} step loaded --rank 2")).fails(2, &["no rank 2"]);
    put(1, "a").fails(1, &["committed checkpoint named step"]);
    assert_eq!(load(&user, RUN, "latest"), files(&["rank-0", "rank-1"]));
}

#[test]
fn two_ranks_that_write_one_path_commit_nothing() {
    let user = User::new();
    user.write("model.pt", "weights");
    let put = "checkpoint put store step model.pt --world-size 2 --attempt a --rank";
    user.run(&format!("{put} 0 --cache-dir node-0")).succeeds();
    user.run(&format!("{put} 1 --cache-dir node-1")).fails(1, &["rank 1 wrote model.pt"]);
    assert_eq!(listed(&user, "store"), "");
}

#[test]
fn of_rivals_for_one_name_exactly_one_commits() {
    let user = User::new();
    let states: Vec<_> = (0..6).map(|n| state(&user, &format!("state-{n}"), 100)).collect();
    for store in ["store", RUN] {
        let put =
            |n| user.start(&format!("checkpoint put {store} step state-{n} --cache-dir node-{n}"));
        let rivals: Vec<_> = (0..6).map(put).collect();
        let ends: Vec<_> = rivals.into_iter().map(|rival| rival.finish()).collect();
        let winners: Vec<_> = (0..6).filter(|&n| ends[n].status == Some(0)).collect();
        assert_eq!(winners.len(), 1, "{ends:?}");
        assert_eq!(load(&user, store, "step"), states[winners[0]]);
    }
}

#[test]
fn a_name_is_overwritten_only_when_asked_and_never_by_an_older_save() {
    let user = User::new();
    let states = ["one", "two", "three"].map(|name| state(&user, name, 100));
    user.run("checkpoint put store last one").succeeds();
    user.run("checkpoint put store last two").fails(1, &["last", "overwrite"]);
    user.run("checkpoint put store last two --overwrite --no-wait --cache-dir slow").succeeds();
    assert_eq!(load(&user, "store", "last"), states[0]);
    user.run("checkpoint put store last three --overwrite").succeeds();
    user.run("checkpoint flush --cache-dir slow")
        .fails(1, &["last is not committed", "saved later"]);
    assert_eq!(listed(&user, "store --cache-dir slow"), "last:staged last:committed");
    assert_eq!(load(&user, "store", "last"), states[2]);
    let models = walk(&user.path("store")).into_iter().filter(|path| path.ends_with("model.pt"));
    assert_eq!(models.count(), 1);
}

#[test]
fn a_refused_checkpoint_stays_staged_until_the_user_decides() {
    let user = User::new();
    let states = ["one", "two"].map(|name| state(&user, name, 100));
    for name in ["a", "b"] {
        user.run(&format!("checkpoint put store {name} one --cache-dir other")).succeeds();
        user.run(&format!("checkpoint put store {name} two --no-wait")).succeeds();
    }
    user.run("checkpoint discard store b").succeeds();
    user.run("checkpoint flush").fails(1, &["checkpoint a is not committed", "overwrite"]);
    user.run("checkpoint put store c one").warns(&["checkpoint a is not committed"]);
    user.run("checkpoint flush --overwrite").succeeds();
    assert_eq!([load(&user, "store", "b"), load(&user, "store", "a")], states);
    assert_eq!(listed(&user, "store"), "a:committed b:committed c:committed");
}

#[test]
fn keep_prunes_old_checkpoints_and_abandoned_attempts_and_nothing_else() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    user.write("store/logs/events", "the user's");
    user.write("store/1/notes.txt", "the user's");
    let abandon = "one --rank 0 --world-size 2 --attempt x --cache-dir lost";
    user.run(&format!("checkpoint put store 0 {abandon}")).succeeds();
    for step in 1..=3 {
        user.run(&format!("checkpoint put store {step} one --keep 2")).succeeds();
    }
    user.run("checkpoint put store 4 one --no-wait").succeeds();
    user.run(&format!("checkpoint put store 5 {abandon} --keep 2")).succeeds();
    user.run("checkpoint flush --keep 2").succeeds();
    assert_eq!(listed(&user, "store"), "3:committed 4:committed");
    let left = state_in(&user.path("store"));
    let mut tops: Vec<_> = left.keys().map(|path| path.split('/').next().unwrap()).collect();
    tops.dedup();
    assert_eq!(tops, ["1", "3", "4", "5", "_tailcut", "logs"]);
    assert_eq!(state_in(&user.path("store/1")).len(), 1);
    // A name that was pruned is free again.
    user.run("checkpoint put store 2 one --keep 2").succeeds();
    assert_eq!(
        (listed(&user, "store").as_str(), load(&user, "store", "2")),
        ("4:committed 2:committed", saved)
    );
}

#[test]
fn staging_needs_no_store_keeps_no_credentials_and_ignores_later_changes() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    user.run(&format!("checkpoint put {RUN} step one --no-wait")).succeeds();
    user.run("checkpoint put az://bucket/other?sig=a-secret step one --no-wait").succeeds();
    assert_eq!(user.store.requests(), 0);
    user.write("one/model.pt", "changed");
    for bytes in state_in(&user.cache()).values() {
        let text = String::from_utf8_lossy(bytes);
        assert!(!text.contains("a-secret") && !text.contains(crate::support::SECRET_KEY));
    }
    user.run("evict --all").succeeds();
    user.run("checkpoint flush").succeeds();
    assert_eq!(load(&user, RUN, "step"), saved);
}

#[test]
fn a_checkpoint_staged_for_one_endpoint_goes_to_another_only_when_asked() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    user.run(&format!("checkpoint put {RUN} step one --no-wait")).succeeds();
    let endpoint = user.store.endpoint();
    let user = user.with("AWS_ENDPOINT_URL", &endpoint);
    user.run("checkpoint flush").fails(1, &["is staged for", &format!("flush {RUN}")]);
    user.run(&format!("checkpoint flush {RUN}")).succeeds();
    assert_eq!(load(&user, RUN, "step"), saved);
}

#[test]
fn a_staging_folder_outlives_the_cache_and_keeps_one_copy() {
    let user = User::new().with("TAILCUT_STAGING_DIR", "lasting");
    let states = ["one", "two"].map(|name| state(&user, name, 100));
    user.write("lasting/checkpoint-500/model.pt", "the user's");
    user.run("checkpoint put store 1 one --no-wait").succeeds();
    user.run("checkpoint put store 2 two --no-wait").succeeds();
    fs::remove_dir_all(user.cache()).unwrap();
    user.run("checkpoint flush").succeeds();
    assert_eq!([load(&user, "store", "1"), load(&user, "store", "2")], states);
    assert_eq!(fs::read_dir(user.path("lasting")).unwrap().count(), 2);
    assert_eq!(user.read("lasting/checkpoint-500/model.pt"), "the user's");
}

#[test]
fn a_checkpoint_on_the_local_disk_is_not_downloaded_unless_it_was_changed() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    user.run(&format!("checkpoint put {RUN} step one --attempt a")).succeeds();
    let get = |folder: &str| {
        user.run(&format!("checkpoint get {RUN} step {folder} --hedge-budget 0")).succeeds();
        assert_eq!(state_in(&user.path(folder)), saved);
        user.proxy.gets_of("run/step/a/model.pt")
    };
    assert_eq!(get("first"), 0);
    for copy in walk(&user.cache()).iter().filter(|path| path.ends_with("model.pt")) {
        spoil(copy);
    }
    assert_eq!(get("second"), 1);
}

#[test]
fn damage_in_the_store_is_named_with_the_checkpoint_before() {
    for damage in ["flipped", "deleted", "record"] {
        let user = User::new();
        state(&user, "one", 100);
        user.run("checkpoint put store older one").succeeds();
        user.run("checkpoint put store newer one").succeeds();
        match damage {
            "flipped" => spoil(&find(&user, "store/newer", "model.pt")),
            "deleted" => fs::remove_file(find(&user, "store/newer", "model.pt")).unwrap(),
            _ => spoil(&find(&user, "store/newer", "commit-1.jsonl")),
        }
        let ran = user.run("checkpoint get store latest loaded --cache-dir other");
        ran.fails(1, &["newer", "damaged", "the one before it is older"]);
        assert!(state_in(&user.path("loaded")).is_empty());
    }
}

#[test]
fn a_name_whose_record_is_damaged_can_be_overwritten() {
    let user = User::new();
    let (_, second) = (state(&user, "one", 100), state(&user, "two", 100));
    user.run("checkpoint put store last one").succeeds();
    let is_commit = |path: &_| Path::to_string_lossy(path).contains("/commit-");
    spoil(&walk(&user.path("store")).into_iter().find(|path| is_commit(path)).unwrap());
    user.run("checkpoint put store last two").fails(1, &["overwrite"]);
    user.run("checkpoint put store last two --overwrite").succeeds();
    assert_eq!(load(&user, "store", "latest"), second);
}

#[test]
fn flush_says_where_it_looked_and_how_long_it_waited() {
    let user = User::new();
    state(&user, "one", 4 << 20);
    let put = user.run("checkpoint put store step one --no-wait --staging-dir kept").succeeds();
    assert!(put.lines()[0].contains("flush --staging-dir kept"));
    let flushed = user.run("checkpoint flush --cache-dir other").succeeds();
    assert!(flushed.lines()[0].ends_with("other"));
    user.run("checkpoint flush --staging-dir typo").warns(&["typo does not exist"]);
    user.run("checkpoint flush --cache-size 0").fails(2, &["no folder to flush"]);
    user.run("checkpoint flush --staging-dir kept --upload-rate 1kB --within 50ms")
        .fails(1, &["after 50ms, 1 staged checkpoint"]);
}

#[test]
fn a_damaged_staged_file_is_never_committed() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    user.run("checkpoint put store 1 one --cache-dir other").succeeds();
    user.run("checkpoint put store 2 one --no-wait --keep 1").succeeds();
    spoil(&find(&user, ".cache", "model.pt"));
    user.run("checkpoint flush").fails(1, &["model.pt is damaged"]);
    assert_eq!(
        (listed(&user, "store").as_str(), load(&user, "store", "latest")),
        ("1:committed 2:staged", saved)
    );
}

#[test]
fn samples_make_room_for_a_checkpoint_and_a_larger_one_goes_straight_to_the_store() {
    let user = User::new().with("TAILCUT_CACHE_SIZE", "8MiB");
    user.upload(100, 64 << 10);
    user.run(&format!("warm {TRAIN}")).succeeds();
    let (fits, large) = (state(&user, "fits", 5 << 20), state(&user, "large", 18 << 20));
    let put = |name| format!("checkpoint put {RUN} {name} {name} --no-wait");
    assert_fields!(user.json(&put("large")), state: "committed");
    user.run(&format!("warm {TRAIN} --check")).succeeds();
    assert_fields!(user.json(&put("fits")), state: "staged");
    assert!(user.disk_use() <= 8 << 20);
    user.run(&format!("warm {TRAIN}")).succeeds();
    user.run("checkpoint flush").succeeds();
    assert!(load(&user, RUN, "fits") == fits && load(&user, RUN, "large") == large);
}

#[test]
fn a_checkpoint_that_fits_neither_the_disk_nor_the_store_is_an_error_and_leaves_nothing() {
    let user = User::new();
    state(&user, "one", 4 << 20);
    let ran = user.run_with_file_limit("checkpoint put store step one", 2 << 20);
    assert!(ran.status == Some(1) && ran.stderr.contains("step is not saved"), "{ran:?}");
    assert!(!walk(&user.path("")).iter().any(|path| path.ends_with("files/model.pt")));
    assert_eq!(listed(&user, "store"), "");
}

#[test]
fn wrong_calls_are_refused_before_anything_is_saved() {
    let user = User::new();
    state(&user, "one", 100);
    fs::create_dir(user.path("empty")).unwrap();
    for (line, status, word) in [
        ("store latest one", 2, "newest"),
        ("store a/b one", 2, "holds \"/\""),
        ("store .. one", 2, "\"..\""),
        ("store _tailcut one", 2, "records"),
        ("store step one --keep 0", 2, "keep 1"),
        ("store step one --rank 0 --world-size 2", 2, "attempt"),
        ("store step one --rank 2 --world-size 2 --attempt a", 2, "rank 2 of 2"),
        ("store step one one/model.pt", 2, "has model.pt already"),
        ("store step empty", 2, "no files"),
        ("store step /dev/zero", 2, "neither a file nor a folder"),
        ("store step missing", 1, "missing"),
        ("http://127.0.0.1/run step one", 2, "http"),
    ] {
        user.run(&format!("checkpoint put {line}")).fails(status, &[word]);
    }
    assert_eq!(listed(&user, "store"), "");
}

#[test]
fn delete_removes_one_checkpoint_and_nothing_of_the_users() {
    for store in ["run", RUN] {
        let user = User::new();
        let (first, _) = (state(&user, "one", 100), state(&user, "two", 100));
        user.run(&format!("checkpoint put {store} step-1 one")).succeeds();
        user.run(&format!("checkpoint put {store} step-2 two --attempt a")).succeeds();
        user.write("run/step-2/a/eval.json", "mine");
        user.store.put("run/step-2/a/eval.json", "mine");
        assert_fields!(user.json(&format!("checkpoint delete {store} step-2")), name: "step-2");
        assert_eq!(
            (listed(&user, store).as_str(), load(&user, store, "latest")),
            ("step-1:committed", first)
        );
        let mut left = user.store.keys();
        left.extend(state_in(&user.path("run")).into_keys().map(|key| format!("run/{key}")));
        left.retain(|key| key.starts_with("run/step-2/"));
        assert_eq!(left, ["run/step-2/a/eval.json"; 2]);

        user.run(&format!("checkpoint delete {store} step-2"))
            .fails(1, &["no committed checkpoint step-2"]);
        user.run(&format!("checkpoint delete {store} latest")).fails(2, &["newest"]);
        user.run(&format!("checkpoint put {store} step-2 two --no-wait")).succeeds();
        user.run(&format!("checkpoint delete {store} step-2"))
            .fails(1, &["only staged", "discard"]);
        user.run("checkpoint flush").succeeds();
        assert_eq!(listed(&user, store), "step-1:committed step-2:committed");
    }
}

#[test]
fn delete_takes_a_copy_or_a_damaged_checkpoint_but_no_link() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    for name in ["1", "2"] {
        user.run(&format!("checkpoint put run {name} one")).succeeds();
    }
    crate::user::copy(&user.path("run/1"), &user.path("run/copy"));
    std::os::unix::fs::symlink("1", user.path("run/best")).unwrap();
    spoil(&user.path("run/2/_tailcut/commit-1.jsonl"));
    for name in ["1", "best"] {
        user.run(&format!("checkpoint delete run {name}")).fails(2, &["remove the link"]);
    }
    for name in ["copy", "2"] {
        user.run(&format!("checkpoint delete run {name}")).succeeds();
        assert!(!user.path("run").join(name).exists(), "{name}");
    }
    assert_eq!(load(&user, "run", "best"), saved);
    fs::remove_file(user.path("run/best")).unwrap();
    user.run("checkpoint put run 3 one --keep 1").succeeds();
    assert_eq!(listed(&user, "run"), "3:committed");
}

#[test]
fn fetch_of_a_committed_checkpoint_gives_just_its_files() {
    let user = User::new();
    for (folder, size) in [("old", 10), ("new", 5000)] {
        let saved = state(&user, folder, size);
        user.run(&format!("checkpoint put {RUN} step-1 {folder} --overwrite")).succeeds();
        let fetched = user.json(&format!("fetch {RUN}/step-1 --cache-dir reader"));
        assert_eq!(state_in(fetched["path"].as_str().unwrap().as_ref()), saved);
    }
    let part = user.json(&format!("fetch {RUN}/step-1 --include *.pt --cache-dir reader"));
    assert_eq!(part["files"], 1);
}
