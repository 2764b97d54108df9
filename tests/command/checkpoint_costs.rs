//! What checkpoints cost in requests, in time until they are safe, and on a disk that is full.

use std::io::Write;

use tailcut::blocking::Cache;

use crate::{
    checkpoints::{RUN, listed, load, state},
    support::proxy::{Action, Rule},
    user::{User, eventually, walk},
};

fn cache(user: &User, folder: &str) -> Cache {
    let builder = Cache::builder(user.path(folder)).capacity(256 << 20).hedge_budget(0.0);
    let options = user.proxy.variables().into_iter();
    options
        .fold(builder, |builder, (name, value)| builder.store_option(name, value))
        .open()
        .unwrap()
}

fn requests(user: &User, line: &str) -> u64 {
    let before = user.store.requests();
    user.run(&format!("checkpoint {line} --hedge-budget 0")).succeeds();
    user.store.requests() - before
}

#[test]
fn with_500_checkpoints_a_put_and_latest_take_ten_requests_at_most() {
    let user = User::new();
    let checkpoints = cache(&user, "writer").checkpoints(RUN).open().unwrap();
    for step in 0..500 {
        let draft = checkpoints.save(format!("step-{step}")).unwrap();
        draft.write("model.pt", step.to_string()).and_then(|()| draft.stage()).unwrap();
        checkpoints.wait().unwrap();
    }
    user.store.put("run/logs/events", "the user's own");
    user.write("model.pt", "new");
    let get = format!("get {RUN} latest out --cache-size 0");
    assert!(requests(&user, &get) <= 10);
    assert_eq!(user.read("out/model.pt"), "499");
    user.store.remove("run/logs/events");
    let put = requests(&user, &format!("put {RUN} step-500 model.pt"));
    assert!(put <= 10, "{put}");

    // As the first release leaves a store. Reading changes nothing, and the next commit enters them.
    let entries = || user.store.keys().into_iter().filter(|key| key.contains("/index-v1/"));
    entries().for_each(|key| user.store.remove(&key));
    assert!(requests(&user, &get) > 1000 && entries().count() == 0);
    assert_eq!(user.read("out/model.pt"), "new");
    requests(&user, &format!("put {RUN} step-501 model.pt"));
    assert!(requests(&user, &get) <= 10 && entries().count() == 502);
}

#[test]
fn latest_is_right_whatever_the_index_says() {
    let user = User::new();
    let (first, second) = (state(&user, "one", 100), state(&user, "two", 100));
    for line in ["1 one", "2 one", "3 two", "1 two --overwrite"] {
        requests(&user, &format!("put {RUN} {line}"));
    }
    let latest = || user.json(&format!("checkpoint get {RUN} latest out"))["name"].clone();
    assert_eq!(latest(), "1");
    // An entry whose commit never came, and a checkpoint that was deleted by hand.
    user.store.put("run/_tailcut/index-v1/99999999999999999-2", "");
    user.store.put("run/_tailcut/index-v1/nonsense", "");
    let keys = user.store.keys().into_iter();
    keys.filter(|key| key.starts_with("run/1/")).for_each(|key| user.store.remove(&key));
    assert_eq!((latest(), load(&user, RUN, "latest")), ("3".into(), second));
    user.store.remove("run/_tailcut/index-v1/99999999999999999-2");

    // A later one from another store, under a new name and over an old one.
    requests(&user, &format!("put {RUN} best two"));
    for name in ["step-9", "best"] {
        requests(&user, &format!("put s3://bucket/other {name} one"));
        for key in user.store.keys().iter().filter(|key| key.starts_with(&format!("other/{name}/")))
        {
            user.store.put(key.replacen("other", "run", 1), user.store.get(key).unwrap());
        }
        assert_eq!((latest(), load(&user, RUN, "latest")), (name.into(), first.clone()));
    }
}

#[test]
fn of_five_staged_checkpoints_the_newest_is_safe_first_and_only_those_that_are_kept_are_sent() {
    for (keep, left) in [
        ("--keep 2", "4:committed 5:committed".to_owned()),
        ("", (1..=5).map(|it| format!("{it}:committed")).collect::<Vec<_>>().join(" ")),
    ] {
        let user = User::new().with("TAILCUT_HEDGE_BUDGET", "0");
        user.write("model.pt", "weights");
        for name in 1..=5 {
            user.run(&format!("checkpoint put {RUN} {name} model.pt --no-wait")).succeeds();
        }
        user.run(&format!("checkpoint flush {keep}")).succeeds();
        let writes = user.proxy.counts().writes;
        let files = writes.iter().filter(|write| write.is("PUT", "model.pt"));
        let sent: String = files.map(|write| &write.path["run/".len()..][..1]).collect();
        assert_eq!(
            (sent.as_str(), listed(&user, RUN)),
            (if keep.is_empty() { "54321" } else { "54" }, left)
        );
    }
}

#[test]
fn a_wait_sends_the_newest_although_two_older_ones_are_stuck() {
    let user = User::new();
    let checkpoints = cache(&user, "cache").checkpoints(RUN).keep(1).open().unwrap();
    let rule = user.proxy.add(Rule::new("PUT", "stuck", Action::Hold));
    for (nth, (name, file)) in
        [("1", "stuck"), ("2", "stuck"), ("3", "free"), ("4", "free")].into_iter().enumerate()
    {
        let draft = checkpoints.save(name).unwrap();
        draft.write(file, name).and_then(|()| draft.stage()).unwrap();
        eventually("it is on its way", || rule.caught() > nth.min(1) as u64);
    }
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| checkpoints.wait());
        eventually("the newest is committed", || checkpoints.latest().unwrap().is_some());
        assert_eq!(checkpoints.latest().unwrap().unwrap(), "4");
        user.proxy.lift(&rule);
        waiting.join().unwrap().unwrap();
    });
    assert_eq!(
        (listed(&user, RUN).as_str(), user.proxy.writes("PUT", "run/3/")),
        ("4:committed", 0)
    );
}

#[test]
fn a_large_file_is_uploaded_while_it_is_written_and_each_part_once() {
    let user = User::new();
    let checkpoints = cache(&user, "cache").checkpoints(RUN).open().unwrap();
    let bytes = crate::support::bytes_of("model", 30 << 20);
    for is_staged in [false, true] {
        user.proxy.reset();
        let draft = checkpoints.save("1").unwrap();
        draft.write("finished", &bytes[..9 << 20]).unwrap();
        let mut file = draft.create("model").unwrap();
        file.write_all(&bytes[..20 << 20]).unwrap();
        eventually("parts have left", || user.proxy.writes("PUT", "model?partNumber") == 2);
        assert_eq!(checkpoints.latest().unwrap(), None);
        if is_staged {
            file.write_all(&bytes[20 << 20..]).unwrap();
            file.close().and_then(|()| draft.stage()).and_then(|_| checkpoints.wait()).unwrap();
        } else {
            drop(draft);
            assert_eq!((user.store.keys(), user.store.uploads()), (vec![], vec![]));
        }
    }
    assert_eq!(user.proxy.writes("PUT", "?partNumber"), 6);
    assert!(load(&user, RUN, "1")["model"] == bytes);
}

#[test]
fn a_checkpoint_goes_straight_to_the_store_when_the_staging_disk_fills_up() {
    // In mid-file, and when only its record is left to write.
    for (size, limit, staging) in [
        (20 << 20, 12 << 20, ""),
        (20 << 20, 12 << 20, "--staging-dir staging"),
        (100, 200, "--staging-dir staging"),
    ] {
        let user = User::new();
        let saved = state(&user, "one", size);
        let ran = user
            .run_with_file_limit(&format!("checkpoint put {RUN} 1 one {staging}"), limit)
            .succeeds();
        assert!(ran.stdout.contains("committed 1"), "{ran:?}");
        assert!(load(&user, RUN, "1") == saved && user.store.uploads().is_empty());
        assert!(!walk(&user.path("")).iter().any(|path| path.ends_with("staged.jsonl")));
    }
}

#[test]
fn the_answers_of_a_job_that_restarts_again_and_again_are_pruned() {
    let user = User::new();
    user.write("model.pt", "weights");
    user.run("checkpoint put run 1 model.pt").succeeds();
    user.write("run/_tailcut/latest/notes.json", "mine");
    let checkpoints = cache(&user, "cache").checkpoints(user.path("run")).open().unwrap();
    for start in 0..1000 {
        assert_eq!(checkpoints.latest_for(&format!("start-{start}")).unwrap().unwrap(), "1");
    }
    assert!(walk(&user.path("run/_tailcut/latest")).len() <= 130);
    user.run("checkpoint put run 2 model.pt").succeeds();
    assert_eq!(checkpoints.latest_for("start-990").unwrap().unwrap(), "1");
    assert_eq!(user.read("run/_tailcut/latest/notes.json"), "mine");
}

#[test]
fn a_writer_who_may_not_add_to_the_index_commits_unless_its_entry_would_be_stale() {
    let user = User::new();
    state(&user, "one", 10);
    user.run(&format!("checkpoint put {RUN} step-1 one")).succeeds();
    user.proxy.add(Rule::new("PUT", "index-v1", Action::Refuse(403, "AccessDenied")));
    let saved = state(&user, "two", 20);
    user.run(&format!("checkpoint put {RUN} step-2 two")).succeeds();
    user.run(&format!("checkpoint put {RUN} step-1 one --overwrite")).fails(1, &["denied"]);
    assert!(load(&user, RUN, "latest") == saved);
}

#[test]
fn a_draft_that_was_committed_from_a_full_disk_is_not_cleared_after_a_kill() {
    let user = User::new();
    let checkpoints = cache(&user, "cache").checkpoints(RUN).staging_dir(user.path("staging"));
    let (checkpoints, bytes) = (checkpoints.open().unwrap(), vec![7; 9 << 20]);
    let draft = checkpoints.save("1").unwrap();
    draft.write("model", &bytes).unwrap();
    eventually("parts have left", || user.proxy.writes("PUT", "model?partNumber") > 0);
    draft.stage().and_then(|_| checkpoints.wait()).unwrap();
    drop(checkpoints);
    // Such a slot never had a record.
    let record = walk(&user.path("staging")).into_iter().find(|it| it.ends_with("sent.jsonl"));
    std::fs::remove_file(record.unwrap()).unwrap();
    user.run("checkpoint flush --staging-dir staging").succeeds();
    assert!(!walk(&user.path("staging")).iter().any(|it| it.ends_with("uploads.jsonl")));
    assert!(load(&user, RUN, "1")["model"] == bytes);
}
