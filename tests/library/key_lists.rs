//! Key lists: their order, their checks, and the states that are made of them.

use std::time::Duration;

use tailcut::{ErrorKind, OnLate, blocking::Dataset};

use crate::stage::{Stage, cache_only, eventually, scratch};

fn open(stage: &Stage, indices: &[u64]) -> Dataset {
    let keys = indices.iter().map(|&index| stage.key(index));
    stage.cache().open().unwrap().dataset_from(stage.clone()).keys(keys).open().unwrap()
}

#[test]
fn a_sorted_list_has_the_fingerprint_of_the_listing_and_no_other_list_has() {
    let stage = Stage::new(4, 10);
    let listed = stage.open();
    let state = listed.loader().build().unwrap().state();
    for (indices, same) in
        [(&[0, 1, 2, 3][..], true), (&[1, 0, 2, 3], false), (&[0, 1, 2, 3, 3], false)]
    {
        let data = open(&stage, indices);
        assert_eq!(data.fingerprint() == listed.fingerprint(), same);
        assert_eq!(data.loader().resume(state.clone()).build().is_ok(), same);
        let mut loader = data.loader().on_late(OnLate::Wait).build().unwrap();
        let samples: Vec<_> = loader.epoch(0).flat_map(Result::unwrap).collect();
        assert_eq!(samples.len(), indices.len());
        for sample in samples {
            assert_eq!(sample.key(), stage.key(indices[sample.index() as usize]));
        }
    }
}

#[test]
fn a_stand_in_is_of_the_late_samples_folder_in_an_unsorted_list() {
    let stage = Stage::new(16, 10);
    let keys = (0..16).map(|nth| stage.key(nth * 5 % 16));
    let builder = stage.cache().open().unwrap().dataset_from(stage.clone()).keys(keys);
    let data = builder.max_replace(1.0).replace_within_class(true).open().unwrap();
    stage.hold(&[5]);
    cache_only(&data, (0..16).filter(|&index| index != 1));
    for _ in 0..6 {
        let sample = data.get_or_substitute(&stage.key(5), Duration::from_secs(1)).unwrap();
        assert!(sample.instead_of().is_some() && sample.key().starts_with("class1/"), "{sample:?}");
    }
}

#[test]
fn a_copy_is_checked_as_soon_as_the_store_is_back() {
    let stage = Stage::new(2, 10);
    let old = {
        let data = open(&stage, &[0, 1]);
        cache_only(&data, [0, 1]);
        data.get_index(0).unwrap()
    };
    let key = stage.key(0);
    stage.script().objects.insert(key.clone(), 1);
    let failures = [key, stage.key(1)].map(|key| (key, (ErrorKind::Unavailable, u32::MAX)));
    stage.script().failures = failures.into();
    let data = open(&stage, &[0, 1]);
    assert_eq!(data.get_index(0).unwrap().data(), old.data());
    stage.script().failures.clear();
    stage.check(&data.get_index(0).unwrap());
}

#[test]
fn a_store_that_is_only_slow_is_waited_for() {
    let stage = Stage::new(1, 10);
    cache_only(&open(&stage, &[0]), [0]);
    let key = stage.key(0);
    stage.script().objects.insert(key.clone(), 1);
    stage.hold(&[0]);
    let data = open(&stage, &[0]);
    let late = data.get_within(&key, Duration::from_secs(3)).unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Deadline);
    stage.hold(&[]);
    stage.check(&data.get(&key).unwrap());
    eventually("it is cached", || data.residency().unwrap().resident == 1);
}

#[test]
fn a_state_resumes_over_the_same_data_elsewhere_and_over_no_other() {
    let home = scratch();
    let cache = tailcut::blocking::Cache::builder(home.path().join("cache")).open().unwrap();
    let open = |name: &str, files: &[(&str, &str)]| {
        let folder = home.path().join(name);
        std::fs::create_dir(&folder).unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(folder.join(name), text).unwrap());
        cache.dataset(folder).open().unwrap()
    };
    let resumes = |saved: &Dataset, other: &Dataset| {
        assert_eq!(saved.fingerprint(), other.fingerprint());
        other.loader().resume(saved.loader().build().unwrap().state()).build().is_ok()
    };
    let shard = |name, text| open(name, &[("rows.jsonl", text)]);
    let rows = shard("rows", "1\n2\n");
    assert!(resumes(&rows, &shard("copy", "1\n2\n")));
    assert!(!resumes(&rows, &shard("longer", "10\n20\n")));
    assert!(!resumes(&rows, &shard("as-long", "3\n4\n")));

    let files =
        |name, [a, b, c]: [&str; 3]| open(name, &[("a.jpg", a), ("b.jpg", b), ("c.jpg", c)]);
    let images = files("images", ["a", "b", "c"]);
    assert!(resumes(&images, &files("mended", ["a", "mended", "c"])));
    assert!(!resumes(&images, &files("larger", ["aa", "bb", "cc"])));
    let keys = ["a.jpg", "b.jpg", "c.jpg"];
    assert!(resumes(
        &images,
        &cache.dataset(home.path().join("images")).keys(keys).open().unwrap()
    ));
}

#[test]
fn large_files_that_are_read_for_the_next_epoch_do_not_hold_up_other_reads() {
    let (files, folder) = (scratch(), scratch());
    let keys: Vec<String> = (0..512).map(|nth| format!("{nth}.jpg")).collect();
    for key in &keys {
        std::fs::File::create(files.path().join(key)).unwrap().set_len(8 << 20).unwrap();
    }
    let cache = tailcut::blocking::Cache::builder(folder.path()).capacity(0).concurrency(2);
    let cache = cache.open().unwrap();
    let open = || cache.dataset(files.path()).keys(&keys).open().unwrap();
    let mut loader = open().loader().shard(0, 16).on_late(OnLate::Wait).build().unwrap();
    assert_eq!(loader.epoch(0).map(Result::unwrap).count(), 32);
    let validation = open();
    for key in &keys[..32] {
        validation.get_within(key, Duration::from_secs(30)).unwrap();
    }
}
