//! What people do around a store of checkpoints, none of which may lose one.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    time::Duration,
};

use crate::{
    checkpoints::{RUN, find, listed, load, state, state_in},
    support::{
        minio::Minio,
        proxy::{Action, Rule},
    },
    user::{Ran, User, copy, eventually, walk},
};

#[track_caller]
fn put(user: &User, arguments: &str) {
    user.run(&format!("checkpoint put {arguments}")).succeeds();
}

fn names(user: &User, store: &str) -> String {
    listed(user, store).replace(":committed", "")
}

#[test]
#[ignore = "needs MinIO and faketime; run scripts/test"]
fn order_goes_by_the_stores_clock_whichever_node_is_wrong() {
    let minio = Minio::start();
    for (store, ahead) in
        [("store", [600, 0]), ("store", [0, -600]), (RUN, [600, 0]), (RUN, [0, -600])]
    {
        let user = User::new().with("AWS_ENDPOINT_URL", &minio.endpoint());
        let (store, second) = (format!("{store}{}", ahead[0]), state(&user, "two", 100));
        state(&user, "one", 100);
        user.run_ahead(ahead[0], &format!("checkpoint put {store} step-1 one --cache-dir other"))
            .succeeds();
        std::thread::sleep(Duration::from_secs(1));
        user.run_ahead(ahead[1], &format!("checkpoint put {store} step-2 two --no-wait"))
            .succeeds();
        user.run_ahead(ahead[1], "checkpoint flush --keep 1").succeeds();
        assert_eq!(
            (names(&user, &store).as_str(), load(&user, &store, "latest")),
            ("step-2", second)
        );
    }
}

#[test]
#[ignore = "needs faketime; run scripts/test"]
fn a_clock_that_is_put_right_before_the_upload_does_not_move_the_save() {
    for ahead in [600, -600] {
        let user = User::new();
        state(&user, "one", 100);
        put(&user, "store 1 one --cache-dir other");
        user.run_ahead(ahead, "checkpoint put store 2 one --no-wait").succeeds();
        put(&user, "store 3 one --cache-dir other");
        user.run("checkpoint flush").succeeds();
        assert_eq!(names(&user, "store"), "1 2 3");
    }
}

#[test]
fn keep_counts_each_series_of_names_apart() {
    let user = User::new();
    state(&user, "one", 100);
    for name in ["epoch-1", "epoch-2", "epoch-3"] {
        put(&user, &format!("{RUN} {name} one"));
    }
    for name in ["step-9", "best", "step-10", "step-11"] {
        put(&user, &format!("{RUN} {name} one --keep 2"));
    }
    assert_eq!(names(&user, RUN), "epoch-1 epoch-2 epoch-3 best step-10 step-11");
}

#[test]
fn a_leftovers_upload_prunes_nothing_and_is_never_dropped() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    put(&user, "store 1 one --cache-dir other");
    put(&user, "store 2 one --keep 1 --no-wait");
    put(&user, "store 3 one --keep 1 --cache-dir other");
    put(&user, "store 4 one --cache-dir other");
    put(&user, "store best one --keep 1");
    assert_eq!((names(&user, "store").as_str(), load(&user, "store", "2")), ("2 3 4 best", saved));
}

#[test]
fn staged_overwrites_of_one_name_go_in_their_order() {
    let user = User::new();
    let (_, last) = (state(&user, "large", 20 << 20), state(&user, "small", 100));
    put(&user, "store last large --overwrite --no-wait");
    put(&user, "store last small --overwrite --no-wait");
    user.run("checkpoint flush").succeeds();
    assert_eq!(
        (listed(&user, "store").as_str(), load(&user, "store", "last")),
        ("last:committed", last)
    );
}

#[test]
fn no_pruning_or_overwrite_follows_a_link() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    for name in ["final", "step-1", "step-2", "step-3"] {
        put(&user, &format!("run6 {name} one --attempt a"));
    }
    let before = state_in(&user.path("run6"));
    fs::create_dir(user.path("run7")).unwrap();
    symlink("../run6/final", user.path("run7/init")).unwrap();
    symlink("../run6/step-1", user.path("run7/step-1")).unwrap();
    for (name, linked) in [("step-2", "a"), ("step-3", "a/optimiser")] {
        copy(&user.path(&format!("run6/{name}")), &user.path(&format!("run7/{name}")));
        let link = user.path(&format!("run7/{name}/{linked}"));
        fs::remove_dir_all(&link).unwrap();
        symlink(user.path(&format!("run6/{name}/{linked}")), link).unwrap();
    }
    for name in ["step-4", "step-5", "step-6"] {
        put(&user, &format!("run7 {name} one --keep 2"));
    }
    user.run("checkpoint put run7 init one --overwrite").fails(1, &["run7/init", "link"]);
    assert_eq!(state_in(&user.path("run6")), before);
    assert_eq!(names(&user, "run7 --cache-dir other"), "init step-1 step-2 step-3 step-5 step-6");
    assert_eq!(load(&user, "run7", "init"), saved);

    // Its own checkpoints, of which the user has moved all or a part to another disk.
    for (name, moved) in [("1", "1"), ("2", "2/a"), ("3", "3/a/optimiser")] {
        put(&user, &format!("run8 {name} one --attempt a"));
        let (link, disk) =
            (user.path(&format!("run8/{moved}")), user.path(&format!("disk-{name}")));
        fs::rename(&link, &disk).and_then(|()| symlink(&disk, link)).unwrap();
    }
    let disks = || ["disk-1", "disk-2", "disk-3"].map(|disk| state_in(&user.path(disk)));
    let before = disks();
    put(&user, "run8 4 one --keep 1");
    assert_eq!((names(&user, "run8").as_str(), disks()), ("1 2 4", before));
}

#[test]
fn what_a_link_in_the_store_leads_to_stays_until_the_link_goes() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    put(&user, "run 1 one");
    put(&user, "run 2 one --attempt a");
    symlink("1", user.path("run/best")).unwrap();
    symlink("2/a/model.pt", user.path("run/best.pt")).unwrap();
    put(&user, "run 3 one --keep 1");
    assert_eq!((load(&user, "run", "best"), load(&user, "run", "2")), (saved.clone(), saved));
    ["run/best", "run/best.pt"].iter().for_each(|link| fs::remove_file(user.path(link)).unwrap());
    put(&user, "run 4 one --keep 1");
    assert_eq!(names(&user, "run"), "4");
}

#[test]
fn a_copy_and_a_checkpoint_that_is_put_back_stay_and_load() {
    let user = User::new();
    let (first, _) = (state(&user, "one", 100), state(&user, "two", 100));
    put(&user, "run step-1 one");
    for to in ["run/best", "run/step-100", "backup"] {
        copy(&user.path("run/step-1"), &user.path(to));
    }
    assert_eq!(user.json("checkpoint get run latest out")["name"], "step-1");
    put(&user, "run step-2 two --keep 1");
    assert!(!user.path("run/step-1").exists());
    copy(&user.path("backup"), &user.path("run/step-1"));
    for name in ["step-3", "step-4"] {
        put(&user, &format!("run {name} two --keep 1"));
    }
    assert_eq!(names(&user, "run"), "best step-100 step-1 step-4");
    assert!(["best", "step-100", "step-1"].iter().all(|name| load(&user, "run", name) == first));
    let records = state_in(&user.path("run/_tailcut")).into_keys();
    assert_eq!(records.filter(|key| key.starts_with("pruned-")).count(), 1);

    fs::create_dir(user.path("next")).unwrap();
    copy(&user.path("run/step-4"), &user.path("next"));
    put(&user, "next step-5 one --keep 1");
    assert_eq!(names(&user, "next"), "step-4 step-5");
}

#[test]
fn an_overwritten_checkpoint_that_is_put_back_stays_and_the_last_copy_onto_a_name_counts() {
    let user = User::new();
    let (first, _) = (state(&user, "one", 100), state(&user, "two", 100));
    put(&user, "run 1 one");
    copy(&user.path("run/1"), &user.path("backup"));
    put(&user, "run 1 two --overwrite");
    fs::rename(user.path("run/1"), user.path("run/best")).unwrap();
    copy(&user.path("backup"), &user.path("run/1"));
    put(&user, "run 2 two --keep 1");
    copy(&user.path("backup/."), &user.path("run/best"));
    assert!(load(&user, "run", "1") == first && load(&user, "run", "best") == first);
}

#[test]
fn a_leftover_that_was_committed_and_pruned_does_not_come_back() {
    let user = User::new();
    state(&user, "one", 100);
    put(&user, "run 1 one --no-wait --staging-dir staging");
    copy(&user.path("staging"), &user.path("killed"));
    user.run("checkpoint flush --staging-dir staging").succeeds();
    put(&user, "run 2 one --keep 1");
    user.run("checkpoint flush --staging-dir killed").succeeds();
    assert_eq!(listed(&user, "run --staging-dir killed"), "2:committed");
}

#[test]
fn a_damaged_history_stops_pruning_and_no_save() {
    let user = User::new();
    state(&user, "one", 100);
    put(&user, "run step-0 one");
    user.write("run/_tailcut/pruned-2-a.json", "{");
    part(&user, 0, "", &[]).succeeds();
    part(&user, 1, "--keep 1", &[]).warns(&["pruned-2-a.json", "delete it"]);
    assert_eq!(names(&user, "run"), "step-0 step-1");
}

#[test]
fn of_rivals_one_commits_although_a_pruner_comes_between_them() {
    let user = User::new().with("TAILCUT_HEDGE_BUDGET", "0");
    let (_, second) = (state(&user, "one", 100), state(&user, "two", 100));
    let rule = user.proxy.add(Rule::new("PUT", "best/_tailcut/commit-1.", Action::Hold));
    let slow = user.start(&format!("checkpoint put {RUN} best one --cache-dir slow"));
    eventually("its commit is on its way", || rule.caught() > 0);
    for arguments in ["1 one", "2 one --keep 1", "best two"] {
        put(&user, &format!("{RUN} {arguments}"));
    }
    user.proxy.lift(&rule);
    slow.finish().fails(1, &["best is not committed"]);
    assert!(user.store.get("run/best/_tailcut/commit-1.jsonl").is_none());
    assert_eq!(load(&user, RUN, "best"), second);
}

#[test]
fn the_users_files_in_a_checkpoints_folder_stay() {
    for size in ["64MiB", "0"] {
        let user = User::new().with("TAILCUT_CACHE_SIZE", size);
        state(&user, "one", 100);
        put(&user, "run 1 one --attempt a");
        put(&user, "run last one --attempt a");
        let mut own =
            vec!["1/a/eval.json", "1/a/optimiser/notes", "1/_tailcut/a/notes", "last/a/notes"];
        own.extend(["1/a/model.pt", "3/a/model.pt"]);
        own.iter().for_each(|path| user.write(&format!("run/{path}"), "mine"));
        put(&user, "run 2 one --keep 1");
        put(&user, "run last one --overwrite");
        user.run("checkpoint put run 3 one --attempt a").fails(1, &["model.pt", "has already"]);
        assert!(own.iter().all(|path| user.read(&format!("run/{path}")) == "mine"));
        assert_eq!(
            (names(&user, "run --cache-dir other").as_str(), state_in(&user.path("run/1")).len()),
            ("2 last", 4)
        );
    }
}

fn part(user: &User, rank: u32, more: &str, variables: &[(&str, &str)]) -> Ran {
    user.write(&format!("rank-{rank}"), format!("{more} {variables:?}"));
    let line =
        format!("checkpoint put run step-1 rank-{rank} --rank {rank} --world-size 2 --attempt 1");
    let mut command = user.command(&format!("{line} --cache-dir node-{rank} {more}"));
    command.envs(variables.iter().copied());
    Ran::of(command, b"")
}

#[test]
fn parts_of_two_starts_of_a_job_never_combine() {
    let user = User::new();
    part(&user, 0, "--job first", &[]).succeeds();
    part(&user, 1, "--job second", &[]).succeeds();
    assert_eq!(names(&user, "run"), "");
    part(&user, 0, "--job second", &[]).succeeds();
    assert!(load(&user, "run", "latest").values().all(|bytes| bytes.starts_with(b"--job second")));

    let user = User::new().with("WORLD_SIZE", "2");
    part(&user, 0, "--job 7", &[("RANK", "0"), ("TORCHELASTIC_RESTART_COUNT", "0")]).succeeds();
    part(&user, 1, "--job 7", &[("RANK", "1"), ("TORCHELASTIC_RESTART_COUNT", "1")]).succeeds();
    part(&user, 1, "--job=", &[]).fails(2, &["job", "empty"]);
    assert_eq!(names(&user, "run"), "");

    for variable in ["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"] {
        let user = User::new();
        part(&user, 0, "", &[(variable, "1")]).succeeds();
        part(&user, 1, "", &[(variable, "2")]).fails(1, &["different starts", "new attempt"]);
        assert_eq!(names(&user, "run"), "");
    }
    // Here only a rank that comes twice shows the restart.
    for (first, array) in [("", ""), ("--no-wait", ""), ("", "5")] {
        let user = User::new().with("SLURM_ARRAY_JOB_ID", array);
        part(&user, 0, first, &[]).succeeds();
        part(&user, 0, first, &[]).fails(1, &["new attempt"]);
        user.run("checkpoint flush --cache-dir node-0");
        part(&user, 1, "", &[]).fails(1, &["can no longer commit"]);
        assert_eq!(names(&user, "run"), "");
    }
}

#[test]
fn a_rank_is_told_that_another_job_has_pruned_the_other_parts() {
    let user = User::new();
    state(&user, "one", 100);
    part(&user, 0, "", &[]).succeeds();
    put(&user, "run step-2 one --keep 1");
    part(&user, 1, "", &[]).fails(1, &["can no longer commit"]);
    assert!(listed(&user, "run --cache-dir node-1").contains("step-1:staged"));
}

#[test]
fn ranks_that_each_save_alone_neither_overwrite_nor_prune_each_other() {
    let user = User::new().with("WORLD_SIZE", "2");
    let put = |rank: u32, more: &str| {
        user.write(&format!("shard-{rank}"), "");
        let mut command = user
            .command(&format!("checkpoint put run {more} shard-{rank} --cache-dir node-{rank}"));
        command.env("RANK", rank.to_string());
        Ran::of(command, b"")
    };
    put(0, "last --overwrite").succeeds();
    put(0, "last --overwrite").succeeds();
    put(1, "last --overwrite").fails(1, &["ranks 0 and 1", "distributed", "--rank"]);
    user.run("checkpoint discard run last --cache-dir node-1").succeeds();
    put(1, "last --overwrite --rank 0 --world-size 1").succeeds();
    for (step, rank) in [(1, 0), (1, 1), (2, 0), (2, 1)] {
        put(rank, &format!("step-{step}-rank-{rank} --keep 1")).succeeds();
    }
    assert_eq!(names(&user, "run"), "last step-2-rank-0 step-2-rank-1");
}

#[test]
fn a_folder_that_holds_the_store_or_the_staging_folder_is_refused() {
    let user = User::new();
    state(&user, "out", 100);
    user.run("checkpoint put out/run 1 out").fails(2, &["the store", "out/run", "inside"]);
    user.run("checkpoint put out 1 out").fails(2, &["the store"]);
    user.run("checkpoint put run 1 out --staging-dir out/staging").fails(2, &["staged in"]);
    put(&user, "run 1 out/model.pt");
    symlink("../run", user.path("out/checkpoints")).unwrap();
    user.run("checkpoint put run 2 out").fails(2, &["the store"]);
    user.run("checkpoint put run 1 run/1 --overwrite").fails(2, &["the checkpoint itself"]);
}

#[test]
fn permissions_get_no_wider() {
    let mode = |path: std::path::PathBuf| path.metadata().unwrap().permissions().mode() & 0o777;
    for (store, size) in [("run", "64MiB"), ("run", "0"), (RUN, "64MiB")] {
        let user = User::new().with("TAILCUT_CACHE_SIZE", size);
        let files = [
            ("large", 9 << 20, 0o400),
            ("secret", 1, 0o600),
            ("private/file", 1, 0o644),
            ("open", 1, 0o644),
        ];
        files.iter().for_each(|(name, size, _)| user.write(&format!("out/{name}"), vec![1; *size]));
        for (name, _, mode) in files.into_iter().chain([("private", 0, 0o700), ("", 0, 0o755)]) {
            fs::set_permissions(user.path("out").join(name), fs::Permissions::from_mode(mode))
                .unwrap();
        }
        user.write("usual", "");
        let expected = [0o400, 0o600, 0o600, 0o644 & mode(user.path("usual"))];
        put(&user, &format!("{store} 1 out --attempt a"));
        user.run(&format!("checkpoint get {store} 1 back")).succeeds();
        user.run("mirror out copy").succeeds();
        for folder in ["back", "copy", "run/1/a"].into_iter().take(2 + usize::from(store == "run"))
        {
            assert_eq!(
                files.map(|(name, ..)| mode(user.path(folder).join(name))),
                expected,
                "{folder}"
            );
        }
    }
}

#[test]
fn later_jobs_clear_the_copies_that_other_runs_left_in_a_staging_folder() {
    let user = User::new().with("TAILCUT_STAGING_DIR", "staging");
    state(&user, "one", 100);
    put(&user, "waiting 1 one --no-wait");
    put(&user, "run-0 1 one");
    let notes = find(&user, "staging", "sent.jsonl").with_file_name("files/notes");
    fs::write(&notes, "mine").unwrap();
    (1..4).for_each(|run| put(&user, &format!("run-{run} 1 one")));
    let models = walk(&user.path("staging")).into_iter().filter(|path| path.ends_with("model.pt"));
    assert_eq!((models.count(), listed(&user, "waiting").as_str()), (2, "1:staged"));
    assert!(notes.exists());
}

/// Another node's locks are not seen, so its slots differ from a dead process's only in their
/// names and claims.
#[test]
fn a_staging_folder_that_two_nodes_share_keeps_them_apart() {
    let user = User::new().with("TAILCUT_STAGING_DIR", "staging");
    let saved = state(&user, "one", 100);
    let rule = user.proxy.add(Rule::new("PUT", "model.pt", Action::Hold));
    let upload = user.start(&format!("checkpoint put {RUN} 1 one"));
    let claim = || find(&user, "staging", "claim");
    eventually("its claim names its node", || {
        rule.caught() > 0 && fs::read(claim()).unwrap().len() == 8
    });
    upload.kill();
    user.proxy.lift(&rule);
    let slot = claim().parent().unwrap().to_str().unwrap().to_owned();
    let [theirs, draft] =
        ["00000000", "11111111"].map(|node| format!("{}{node}", &slot[..slot.len() - 8]));
    copy(slot.as_ref(), draft.as_ref());
    fs::remove_file(format!("{draft}/staged.jsonl"))
        .and_then(|()| fs::rename(&slot, &theirs))
        .unwrap();
    let beat = |slot: &str, age: i64| {
        fs::write(format!("{slot}/claim"), "00000000").unwrap();
        let time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().saturating_add_signed(-age);
        let claim = fs::File::open(format!("{slot}/claim")).unwrap();
        claim.set_modified(std::time::UNIX_EPOCH + Duration::from_secs(time)).unwrap();
    };
    beat(&theirs, -600);
    beat(&draft, 60);
    user.run(&format!("checkpoint discard {RUN} 1")).fails(1, &["being uploaded"]);
    user.run("checkpoint flush --within 300ms").fails(1, &["had yet to reach"]);
    beat(&theirs, 60);
    put(&user, &format!("{RUN} 2 one"));
    assert_eq!(load(&user, RUN, "1"), saved);
    assert!(
        [&theirs, &draft].iter().all(|slot| fs::exists(format!("{slot}/files/model.pt")).unwrap())
    );
    beat(&draft, 3600);
    user.run("checkpoint flush").succeeds();
    assert!(!fs::exists(draft).unwrap());
}
