//! `tailcut checkpoint get` into a folder that is not empty.

use std::{fs, os::unix::fs::symlink};

use crate::{
    checkpoints::{State, state_in},
    user::{User, copy},
};

/// With two checkpoints that have only an index in common.
fn with_two() -> (User, State, State) {
    let user = User::new();
    for path in
        ["1/index", "1/shard-1-of-2", "1/deep/shard-2-of-2", "2/index", "2/shard-1-of-1", "2/deep"]
    {
        user.write(path, path);
    }
    ["1", "2"]
        .iter()
        .for_each(|name| drop(user.run(&format!("checkpoint put run {name} {name}")).succeeds()));
    let states = (state_in(&user.path("1")), state_in(&user.path("2")));
    (user, states.0, states.1)
}

#[test]
fn an_earlier_checkpoints_files_go_and_the_users_stay() {
    let (user, first, mut second) = with_two();
    user.write("out/notes", "mine");
    user.run("checkpoint get run 1 out").succeeds();
    user.run("checkpoint get run 1 out/old").succeeds();
    fs::hard_link(user.path("out/shard-1-of-2"), user.path("out/kept")).unwrap();
    user.run("checkpoint put run 3 2 --keep 1").succeeds();
    user.run("checkpoint get run latest out --cache-dir other").succeeds();
    second
        .extend([("notes".into(), b"mine".into()), ("kept".into(), first["shard-1-of-2"].clone())]);
    second.extend(first.into_iter().map(|(path, bytes)| (format!("old/{path}"), bytes)));
    assert_eq!(state_in(&user.path("out")), second);
}

#[test]
fn a_file_that_may_be_the_users_is_given_up_only_on_request() {
    type Harm = fn(&User);
    let harms: [(&str, Harm); 5] = [
        ("weights", |user| {
            user.write("weights", "another run's");
            user.run("checkpoint put other 1 weights").succeeds();
            user.run("checkpoint get other 1 out").succeeds();
        }),
        ("index", |user| user.write("out/index", "mine")),
        ("shard-", |user| copy(&user.path("1"), &user.path("out"))),
        ("shard-1-of-2", |user| {
            user.run("checkpoint get run 1 out").succeeds();
            user.write("out/shard-1-of-2", "trained further");
        }),
        ("index", |user| {
            fs::create_dir(user.path("out"))
                .and_then(|()| symlink("../1/index", user.path("out/index")))
                .unwrap()
        }),
    ];
    for (named, harm) in harms {
        let (user, first, second) = with_two();
        harm(&user);
        let before = state_in(&user.path("out"));
        user.run("checkpoint get run 2 out").fails(1, &[named, "--overwrite"]);
        assert_eq!(state_in(&user.path("out")), before);
        user.run("checkpoint get run 2 out --overwrite").succeeds();
        assert_eq!((state_in(&user.path("out")), state_in(&user.path("1"))), (second, first));
    }
}

#[test]
fn the_folder_that_a_checkpoint_was_saved_from_takes_a_later_one() {
    let user = User::new();
    for (name, folder) in [("1", "out"), ("2", "other")] {
        user.write(&format!("{folder}/model"), name);
        user.run(&format!("checkpoint put run {name} {folder} --attempt a")).succeeds();
    }
    user.run("checkpoint get run latest out").succeeds();
    assert_eq!(user.read("out/model"), "2");
    user.write("out/model", "3");
    user.run("checkpoint put run 3 out").succeeds();
    user.run("checkpoint get run 1 out").succeeds();
    user.write("out/adapter", "4");
    user.run("checkpoint put run 4 out").succeeds();
    user.run("checkpoint get run 1 out").fails(1, &["adapter", "mix"]);
    user.run("checkpoint get run latest run/1/a").fails(2, &["lies in the checkpoint"]);
}

#[test]
fn nothing_is_written_through_a_link() {
    let (user, ..) = with_two();
    user.write("elsewhere/shard-2-of-2", "mine");
    fs::create_dir(user.path("out"))
        .and_then(|()| symlink("../elsewhere", user.path("out/deep")))
        .unwrap();
    user.run("checkpoint get run 1 out --overwrite").fails(1, &["deep is in the way"]);
    assert_eq!(user.read("elsewhere/shard-2-of-2"), "mine");
}

#[test]
fn ranks_fill_one_folder_side_by_side() {
    let user = User::new();
    for (name, ranks) in [("1", 4), ("2", 3)] {
        for rank in 0..ranks {
            user.write(&format!("{name}/rank-{rank}"), name);
            let part = format!("--rank {rank} --world-size {ranks} --attempt a");
            user.run(&format!("checkpoint put run {name} {name}/rank-{rank} {part}")).succeeds();
        }
        let get = |rank| user.start(&format!("checkpoint get run {name} out --rank {rank}"));
        (0..ranks)
            .map(get)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|get| drop(get.finish().succeeds()));
        assert_eq!(state_in(&user.path("out")), state_in(&user.path(name)));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_kill_at_any_step_leaves_no_mix_and_a_new_folder_whole_or_absent() {
    let (user, first, second) = with_two();
    let files = || {
        let mut found = state_in(&user.path("out"));
        found.retain(|path, _| !path.starts_with(".tailcut-"));
        found
    };
    let mut seen = std::collections::BTreeSet::new();
    for name in ["1", "2"] {
        let get = user.command(&format!("checkpoint get run {name} out --cache-size 0"));
        crate::crash_points::Disk::default().step_through(get, &user.path(""), |_| {
            let found = files();
            assert!(name == "2" || found == first || !user.path("out").exists());
            seen.insert(found);
        });
    }
    assert!(seen.len() > 5 && files() == second);
    for found in seen {
        let is_part_of =
            |whole: &State| found.iter().all(|(path, bytes)| whole.get(path) == Some(bytes));
        assert!(is_part_of(&first) || is_part_of(&second), "{found:?}");
    }
}
