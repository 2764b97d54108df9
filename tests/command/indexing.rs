//! Ranks index a dataset together, and a manifest is brought up to date by its new shards alone.

use std::fs;

use crate::{
    support::proxy::{Action, Rule},
    user::{Ran, Running, TRAIN, User, eventually},
};

const SHARDS: usize = 12;
const IN_THE_STORE: &str = "s3://bucket/train/all.manifest";

fn key(shard: usize) -> String {
    format!("train/{shard:02}.jsonl")
}

fn lines(shard: usize, count: usize) -> String {
    (0..count).map(|row| format!("{{\"shard\":{shard:3},\"row\":{row:4}}}\n")).collect()
}

fn with_shards() -> User {
    let user = User::new();
    (0..SHARDS).for_each(|shard| user.store.put(key(shard), lines(shard, 100)));
    user
}

/// The first shard is also read for the dataset's excerpt.
fn reads(user: &User) -> Vec<u64> {
    let reads = (1..SHARDS).map(|shard| user.proxy.gets_of(&key(shard))).collect();
    user.proxy.reset();
    reads
}

fn start(user: &User, rank: usize, ranks: usize, options: &str) -> Running {
    let mut command = user.command(&format!("index {TRAIN} --json {options}"));
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
    Running::of(command)
}

/// Two ranks share each cache folder.
fn job(user: &User, ranks: usize, options: &str) -> Vec<Ran> {
    let start =
        |rank| start(user, rank, ranks, &format!("{options} --cache-dir node-{}", rank / 2));
    (0..ranks).map(start).collect::<Vec<_>>().into_iter().map(Running::finish).collect()
}

/// All but the checksum, and the time that the listing took.
fn essence(manifest: &[u8]) -> (Vec<u8>, serde_json::Value, Vec<u8>) {
    let end = 64 + u64::from_le_bytes(manifest[56..64].try_into().unwrap()) as usize;
    let mut about: serde_json::Value = serde_json::from_slice(&manifest[64..end]).unwrap();
    about["listing_millis"].take();
    (manifest[16..56].to_vec(), about, manifest[end..].to_vec())
}

fn of_one_node(user: &User) -> (Vec<u8>, serde_json::Value, Vec<u8>) {
    user.run(&format!("index {TRAIN} -o alone.manifest --cache-size 0")).succeeds();
    essence(&fs::read(user.path("alone.manifest")).unwrap())
}

fn parts(user: &User) -> Vec<String> {
    let names = fs::read_dir(user.path("")).unwrap().map(|it| it.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap()).chain(user.store.keys());
    names.filter(|name| name.contains("._tailcut-")).collect()
}

#[test]
fn ranks_read_each_shard_once_and_make_the_manifest_that_one_node_would() {
    for (ranks, target) in [(5, "all.manifest"), (3, IN_THE_STORE), (SHARDS + 2, "all.manifest")] {
        let user = with_shards();
        let (expected, once) = (of_one_node(&user), reads(&user));
        for ran in job(&user, ranks, &format!("-o {target}")) {
            assert_eq!(ran.succeeds().json()["samples"], 100 * SHARDS);
        }
        assert_eq!(reads(&user), once);
        let written = match target {
            IN_THE_STORE => user.store.get("train/all.manifest").unwrap().to_vec(),
            path => fs::read(user.path(path)).unwrap(),
        };
        assert_eq!(essence(&written), expected);
        assert_eq!(parts(&user), [""; 0]);
    }
}

#[test]
fn only_new_and_changed_shards_are_read_again_also_with_no_cache() {
    for ranks in [1, 3] {
        let user = with_shards();
        user.store.remove(&key(7));
        user.run(&format!("index {TRAIN} -o all.manifest --cache-size 0")).succeeds();
        user.store.put(key(7), lines(7, 100));
        user.store.put(key(3), lines(3, 50));
        reads(&user);
        job(&user, ranks, "-o all.manifest").into_iter().for_each(|ran| drop(ran.succeeds()));
        let read: Vec<_> = (1..).zip(reads(&user)).filter(|it| it.1 > 0).map(|it| it.0).collect();
        assert_eq!(read, [3, 7]);
        assert_eq!(essence(&fs::read(user.path("all.manifest")).unwrap()), of_one_node(&user));
    }
}

#[test]
fn a_rank_that_is_run_alone_says_so_and_makes_the_whole_manifest() {
    for (rank, other) in [(0, "ranks 1"), (2, "rank 0")] {
        let user = with_shards();
        let ran = start(&user, rank, 3, "-o all.manifest --timeout 1s").finish().succeeds();
        assert!(ran.stderr.contains(&format!("have not come from {other}")), "{}", ran.stderr);
        assert_eq!(essence(&fs::read(user.path("all.manifest")).unwrap()), of_one_node(&user));
        assert_eq!(parts(&user), [""; 0]);
    }
}

#[test]
fn a_damaged_shard_fails_every_rank_and_the_next_job_goes_on_from_the_parts() {
    // Of rank 0's share, and of rank 1's.
    for damaged in [SHARDS - 2, SHARDS - 1] {
        let user = with_shards();
        user.store.put(key(damaged), lines(damaged, 100).replace('}', "\0"));
        let ran = job(&user, 2, "-o all.manifest --timeout 5s --cache-size 0");
        assert!(ran.iter().all(|it| it.status != Some(0)));
        assert!(ran[0].stderr.contains(&key(damaged)["train/".len()..]), "{}", ran[0].stderr);
        assert!(!user.path("all.manifest").exists());

        // A try that fails before it has listed must not cost the parts.
        let ran = job(&user, 2, "-o all.manifest --include nothing --cache-size 0");
        assert!(ran.iter().all(|it| it.status != Some(0)));

        user.store.put(key(damaged), lines(damaged, 100));
        reads(&user);
        job(&user, 2, "-o all.manifest --cache-size 0")
            .into_iter()
            .for_each(|it| drop(it.succeeds()));
        let mut others = (1..).zip(reads(&user)).filter(|(shard, _)| shard % 2 != damaged % 2);
        assert!(others.all(|(_, reads)| reads == 0));
        assert_eq!(essence(&fs::read(user.path("all.manifest")).unwrap()), of_one_node(&user));
        assert_eq!(parts(&user), [""; 0]);
    }
}

#[test]
fn rank_0_takes_over_the_share_of_a_rank_that_was_killed() {
    let user = with_shards();
    user.hold(&["01.jsonl".into()]);
    let doomed = start(&user, 1, 2, "-o all.manifest --cache-dir other");
    eventually("it has begun", || user.proxy.gets_of(&key(3)) > 0);
    doomed.kill();
    user.hold(&[]);
    start(&user, 0, 2, "-o all.manifest --timeout 1s").finish().succeeds();
    assert_eq!(essence(&fs::read(user.path("all.manifest")).unwrap()), of_one_node(&user));
    assert_eq!(parts(&user), [""; 0]);
}

#[test]
fn a_rank_that_found_other_shards_fails_and_leaves_rank_0s_manifest() {
    for options in ["--include 0*", "--format text"] {
        let user = with_shards();
        let other = start(&user, 1, 2, &format!("-o all.manifest --cache-dir other {options}"));
        eventually("it has begun", || user.proxy.gets_of(&key(3)) > 0);
        start(&user, 0, 2, "-o all.manifest --timeout 1s").finish().succeeds();
        let ran = other.finish();
        assert!(ran.status != Some(0) && ran.stderr.contains("other samples"), "{}", ran.stderr);
        assert_eq!(essence(&fs::read(user.path("all.manifest")).unwrap()), of_one_node(&user));
    }
}

#[test]
fn a_world_size_of_1_overrides_the_launcher_and_a_rank_beyond_it_is_refused() {
    let user = with_shards().with("RANK", "3").with("WORLD_SIZE", "8");
    let ran = user.run(&format!("index {TRAIN} -o all.manifest --world-size 1")).succeeds();
    assert!(!ran.stderr.contains("have not come"), "{}", ran.stderr);
    user.run(&format!("index {TRAIN} -o all.manifest --world-size 2"))
        .fails(2, &["rank 3", "2 ranks"]);
}

#[test]
fn a_file_that_comes_to_the_manifests_place_during_indexing_is_left_alone() {
    for (target, is_remote) in [("all.manifest", false), ("s3://bucket/all.manifest", true)] {
        let user = with_shards();
        let held = user.proxy.add(Rule::new("GET", key(1), Action::Hold));
        let running = start(&user, 0, 1, &format!("-o {target}"));
        eventually("it has begun", || held.caught() > 0);
        user.store.put("all.manifest", "notes");
        fs::write(user.path("all.manifest"), if is_remote { "" } else { "notes" }).unwrap();
        user.proxy.lift(&held);
        let ran = running.finish();
        assert!(ran.status != Some(0) && ran.stderr.contains("not a manifest"), "{}", ran.stderr);
        let left = match is_remote {
            true => user.store.get("all.manifest").unwrap().to_vec(),
            false => fs::read(user.path("all.manifest")).unwrap(),
        };
        assert_eq!(left, b"notes");
    }
}

#[test]
fn with_nothing_to_divide_a_rank_still_leaves_the_manifest_to_rank_0() {
    let user = with_shards();
    let same = "-o all.manifest --format files --timeout 1s";
    let (other, written) = (format!("{same} --include 0*"), || fs::read(user.path("all.manifest")));
    let fails = |ran: Ran| {
        assert!(ran.status != Some(0) && ran.stderr.contains("other samples"), "{}", ran.stderr);
    };
    let early = start(&user, 1, 2, &other.replace("1s", "60s"));
    eventually("it has begun", || !parts(&user).is_empty());
    start(&user, 0, 2, same).finish().succeeds();
    let rank_0s = written().unwrap();
    fails(early.finish());
    fails(start(&user, 1, 2, &other).finish());
    start(&user, 1, 2, same).finish().succeeds();
    assert_eq!(written().unwrap(), rank_0s);
    user.run(&format!("index {TRAIN} -o alone.manifest --format files")).succeeds();
    assert_eq!(essence(&rank_0s), essence(&fs::read(user.path("alone.manifest")).unwrap()));
}

#[test]
fn a_link_to_nothing_is_not_replaced() {
    let user = with_shards();
    std::os::unix::fs::symlink("absent", user.path("all.manifest")).unwrap();
    assert_ne!(start(&user, 0, 1, "-o all.manifest").finish().status, Some(0));
    assert!(user.path("all.manifest").is_symlink());
}
