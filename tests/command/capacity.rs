//! The cache folder stays within its size, and a full or broken one costs only speed.

use std::time::Duration;

use crate::{
    support::{bytes_of, proxy::millis},
    user::{
        TRAIN, User, assert_fields, check_samples, eventually, keys, number, on_each_engine, sorted,
    },
};

const MIB: u64 = 1 << 20;

#[test]
fn eight_processes_that_read_ten_times_the_limit_stay_within_it() {
    on_each_engine(|user| {
        let keys = keys(800);
        for (key, kib) in keys.iter().zip([1, 9, 50, 350].into_iter().cycle()) {
            user.store.put(format!("train/{key}"), bytes_of(key, kib << 10));
        }
        user.proxy.change(|faults| (faults.stall_share, faults.stall) = (0.03, millis(300..600)));
        let start = |rank| {
            user.start(&format!(
                "epoch {TRAIN} --cache-size 8MiB --rank {rank} --world-size 8 --window 32 --samples served{{rank}}"
            ))
        };
        let (mut ranks, mut most): (Vec<_>, _) = ((0..8).map(start).collect(), 0);
        eventually("every rank ends", || {
            most = user.disk_use().max(most);
            ranks.iter_mut().all(|rank| rank.has_ended())
        });
        ranks.into_iter().for_each(|rank| drop(rank.finish().succeeds()));
        assert!((2 * MIB..=8 * MIB).contains(&most), "{most}");
        let served = (0..8).flat_map(|rank| user.served_keys(&format!("served{rank}")));
        assert_eq!(sorted(served.collect()), keys);
    });
}

#[test]
fn an_object_larger_than_the_cache_is_served_and_evicts_nothing() {
    on_each_engine(|user| {
        user.upload(20, 4000);
        let large = bytes_of("large", 10 << 20);
        user.store.put("video/large", large.clone());
        assert_fields!(user.json(&format!("warm {TRAIN} --cache-size 1MiB")), resident: 20);

        assert!(user.run("get s3://bucket/video large").succeeds().bytes == large);
        user.run("warm s3://bucket/video").warns(&["10.0 MiB", "1.0 MiB"]);
        assert_fields!(user.json(&format!("warm {TRAIN} --check")), resident: 20);
        assert!(user.disk_use() <= MIB);
    });
}

#[test]
fn files_that_were_put_in_a_cache_folder_survive_eviction_and_a_clear() {
    on_each_engine(|user| {
        user.folder("first", 40, 40_000);
        user.folder("second", 40, 40_000);
        user.run("warm first --cache-size 2MiB").succeeds();
        let strangers = ["notes", "data/notes", "data/1.segment"];
        strangers.iter().for_each(|name| user.write(&format!(".cache/tailcut/{name}"), "mine"));
        assert!(number(&user.json("warm second")["resident"]) > 20);
        assert!(number(&user.json("evict --all")["freed"]) > 0);
        for name in strangers {
            assert_eq!(user.read(&format!(".cache/tailcut/{name}")), "mine");
        }
    });
}

#[test]
fn an_epoch_goes_on_with_one_warning_when_cache_writes_fail() {
    on_each_engine(|user| {
        user.upload(100, 64 << 10);
        let line = format!("epoch {TRAIN} --cache-size 1GiB --epochs 2 --window 16 --samples -");
        let ran = user.run_with_file_limit(&line, 3 * MIB / 2).succeeds();
        assert_eq!(check_samples(&ran.stdout).len(), 200);
        let warnings: Vec<_> = ran.stderr.lines().filter(|l| l.starts_with("warning: ")).collect();
        assert!(warnings.len() == 1 && warnings[0].contains(".cache/tailcut"), "{}", ran.stderr);
    });
}

#[test]
fn an_epoch_goes_on_when_the_cache_folder_is_deleted_under_it() {
    on_each_engine(|user| {
        let keys = user.upload(200, 4000);
        user.proxy.change(|faults| faults.latency = millis(20..30));
        let epoch = user.start(&format!("epoch {TRAIN} --epochs 2 --window 8 --samples served"));
        eventually("samples are cached", || user.proxy.gets() >= 40);
        eventually("the folder is gone", || std::fs::remove_dir_all(user.cache()).is_ok());
        epoch.finish().succeeds();
        assert_eq!(sorted(user.served_keys("served")), sorted([&keys[..], &keys].concat()));
    });
}

#[test]
fn with_room_for_half_the_data_later_epochs_keep_hitting() {
    on_each_engine(|user| {
        user.upload(400, 20 << 10);
        let report = user
            .json(&format!("epoch {TRAIN} --cache-size 4MiB --epochs 3 --window 16 --deadline 1h"));
        // Evicting the least recently used would hit 60 times.
        assert!((120..=205).contains(&number(&report["epochs"][2]["hits"])), "{report}");
        assert!(user.disk_use() <= 4 * MIB);
    });
}

#[test]
fn a_lower_limit_shrinks_the_folder_and_is_remembered() {
    on_each_engine(|user| {
        user.upload(100, 40_000);
        user.run(&format!("warm {TRAIN} --cache-size 16MiB")).succeeds();
        assert_fields!(user.json("status"), capacity: 16 * MIB);
        user.run("evict --cache-size 2MiB").succeeds();
        assert_fields!(user.json("status"), capacity: 2 * MIB);
        assert!(user.disk_use() <= 2 * MIB);
    });
}

#[test]
fn a_cache_size_of_zero_serves_epochs_and_touches_no_disk() {
    let user = User::new().with("TAILCUT_CACHE_SIZE", "0");
    let keys = user.upload(100, 1000);
    user.proxy.change(|faults| faults.latency = Duration::ZERO..Duration::from_millis(5));
    assert_eq!(user.run(&format!("epoch {TRAIN} --samples served")).succeeds().stderr, "");
    assert_eq!(sorted(user.served_keys("served")), keys);
    user.run(&format!("warm {TRAIN}")).fails(1, &["keeps nothing"]);
    assert!(!user.cache().exists());
}

#[test]
fn a_cache_folder_that_cannot_be_made_is_a_warning_for_an_epoch_and_an_error_for_warm() {
    let user = User::new().with("TAILCUT_CACHE_DIR", "file/cache");
    user.write("file", "");
    user.folder("data", 10, 100);
    let ran = user.run("epoch data --json").warns(&["file/cache", "without a disk cache"]);
    assert_fields!(ran.json()["epochs"][0], samples: 10);
    user.run("warm data").fails(1, &["file/cache"]);
}

#[test]
fn with_no_size_a_fifth_of_the_disk_is_left_free() {
    let user = User::new();
    user.run("serve --idle 0s").succeeds();
    let capacity = number(&user.json("status")["capacity"]);
    let disk = rustix::fs::statvfs(user.cache()).unwrap();
    let [available, total] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks * disk.f_frsize);
    // The margin is for the sliver that a crowded disk allows, and for what other tests write.
    let most = available.saturating_sub(total / 5) + total / 50;
    assert!((1..most).contains(&capacity), "{capacity}, with {available} of {total} free");
}
