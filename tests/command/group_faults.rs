//! A group that is damaged, full, silent or gone costs reads of the store, and never the run.

use tailcut::blocking::Dataset;

use crate::{
    group::{COUNT, epoch, group_hits, member, node},
    support::{bytes_of, valkey::Valkey},
    user::{TRAIN, User, eventually},
};

/// Makes the first value a sound record of wrong bytes, as if the store had once sent those.
fn spoil(valkey: &Valkey) {
    let key = &valkey.values()[0];
    let mut record: Vec<u8> = valkey.ask(&format!("GET {key}"));
    record[40..].fill(7);
    let checksum = crc_fast::crc32_iscsi(&record[4..]);
    record[..4].copy_from_slice(&checksum.to_le_bytes());
    valkey.set(key, &record);
}

/// Reads a sample, and says whether the store was spared.
fn is_group_hit(user: &User, data: &Dataset) -> bool {
    let before = user.proxy.gets();
    let sample = data.get_index(0).unwrap();
    assert!(*sample.data() == bytes_of(sample.key(), sample.data().len()));
    user.proxy.gets() == before
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_wrong_or_foreign_value_is_a_miss_and_is_replaced() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    epoch(&user, "");
    let keys = valkey.values();
    let value = |nth: usize| valkey.ask::<Vec<u8>>(&format!("GET {}", keys[nth]));
    let mut flipped = value(0);
    flipped[100] ^= 1;
    let wrong = [flipped, value(1)[..500].to_vec(), value(9), Vec::new(), b"someone's".to_vec()];
    wrong.iter().zip(&keys).for_each(|(value, key)| valkey.set(key, value));
    valkey.ask::<()>(&format!("DEL {}", keys[5]));
    valkey.ask::<()>(&format!("LPUSH {} item", keys[5]));
    user.proxy.reset();
    assert_eq!((group_hits(&epoch(&user, "")), user.proxy.gets()), (COUNT - 6, 6));
    assert_eq!(group_hits(&epoch(&user, "")), COUNT);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_shard_that_the_group_has_wrong_is_read_from_the_store_alone() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    std::io::Write::write_all(&mut encoder, b"1\n2\n3\n").unwrap();
    user.store.put("shards/a.jsonl.gz", encoder.finish().unwrap());
    user.run("index s3://bucket/shards -o manifest --cache-size 0").succeeds();
    let get = || {
        user.proxy.reset();
        assert_eq!(user.run("get manifest --index 2 --cache-size 0").succeeds().stdout, "3");
        user.proxy.gets()
    };
    assert_eq!((get(), get()), (1, 0));
    spoil(&valkey);
    assert_eq!((get(), get()), (1, 0));
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_full_group_serves_what_it_has_and_takes_more_once_it_has_room() {
    let valkey = Valkey::start("--maxmemory-policy noeviction");
    let user = member(&valkey.url());
    epoch(&user, "");
    valkey.ask::<()>("CONFIG SET maxmemory 1");
    valkey.ask::<()>(&format!("DEL {}", valkey.values()[..10].join(" ")));
    assert_eq!(group_hits(&epoch(&user, "").warns(&["is full", "allkeys-lru"])), COUNT - 10);

    valkey.ask::<()>("FLUSHALL");
    let data = node(&user, &valkey.url(), 0.0);
    assert!(!is_group_hit(&user, &data));
    valkey.ask::<()>("CONFIG SET maxmemory 0");
    eventually("it is written to again", || is_group_hit(&user, &data));
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_group_that_evicts_is_one_warning() {
    // The data is over twenty times what it holds, so no value outlasts the epoch.
    let valkey = Valkey::start("--maxmemory 2mb --maxmemory-policy allkeys-random");
    let user = member(&valkey.url());
    user.upload(700, 50_000);
    epoch(&user, "--concurrency 4").warns(&["is full"]);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_group_that_is_killed_mid_epoch_is_one_warning() {
    let mut valkey = Valkey::start("");
    let user = member(&valkey.url());
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    epoch(&user, "--include class[01]/* --epochs 2");
    // The epoch cannot end until the store is let go of, and has more to ask the group by then.
    user.proxy.change(|faults| faults.silent = true);
    let running = user.start(
        "epoch manifest --cache-size 0 --shuffle none --window 4 --batch-size 1 --samples served --json",
    );
    eventually("it has come to the first miss", || {
        valkey.ask::<String>("INFO commandstats").contains("cmdstat_pexpire")
            && valkey.ask::<Vec<String>>("KEYS *:lease").len() > 1
    });
    valkey.kill();
    user.proxy.change(|faults| faults.silent = false);
    let ran = running.finish().warns(&[&valkey.url(), "cannot be used"]);
    assert!(user.served("served").len() == COUNT && group_hits(&ran) <= COUNT / 2);
    assert_eq!(group_hits(&epoch(&user, "").warns(&["cannot be used"])), 0);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_group_that_comes_back_is_used_again() {
    let mut valkey = Valkey::start("");
    let user = member(&valkey.url());
    let data = node(&user, &valkey.url(), 0.05);
    eventually("the sample is shared", || is_group_hit(&user, &data));
    valkey.kill();
    assert!((0..3).all(|_| !is_group_hit(&user, &data)));
    valkey.restart();
    eventually("the sample is shared again", || is_group_hit(&user, &data));

    valkey.pause();
    eventually("the store answers instead", || !is_group_hit(&user, &data));
    valkey.resume();
    eventually("the group answers again", || is_group_hit(&user, &data));
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_silent_group_is_rested_with_hedges_or_without() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    valkey.pause();
    // One read at a time, so that the silence lasts.
    for options in ["--hedge-budget 5% --concurrency 1", ""] {
        assert_eq!(group_hits(&epoch(&user, options).warns(&["does not answer in time"])), 0);
    }
}
