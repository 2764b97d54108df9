//! One suite for both engines.

mod bundles;

use std::{collections::HashMap, fs, os::unix::fs::FileExt, process::Command};

use tempfile::TempDir;

use crate::{
    format::stored::{
        codec,
        manifest::{About, Entry, Manifest},
        manifest_builder::ManifestBuilder,
        segment::Identity,
    },
    policy::eviction::{Disk, Purpose},
    sys::page_cache::Reach,
};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

use super::*;

macro_rules! on_each_engine {
    ($($test:ident),* $(,)?) => {
        mod sled { $(#[test] fn $test() { super::$test(super::Engine::Sled) })* }
        #[cfg(feature = "rocksdb")]
        mod rocksdb { $(#[test] fn $test() { super::$test(super::Engine::RocksDb) })* }
    };
}

on_each_engine!(
    samples_and_values_outlast_their_process,
    a_new_listing_keeps_unchanged_samples_and_drops_overwritten_ones,
    a_lost_or_damaged_catalogue_is_rebuilt_from_the_segments,
    the_first_releases_notes_are_dropped_and_all_else_is_kept,
    a_dataset_in_use_keeps_what_came_first,
    the_least_recently_used_dataset_goes_first,
    old_versions_go_before_anything_else,
    late_samples_displace_ordinary_ones,
    the_window_is_recycled_but_not_before_it_is_read,
    a_pin_that_nobody_reads_does_not_keep_those_behind_it,
    a_sample_that_is_put_marked_is_pinned_until_it_is_known_to_be_read,
    pins_are_needed_from_the_first_refusal_on,
    a_batch_finds_what_single_reads_do_even_in_a_table_cut_short,
    a_lower_capacity_takes_effect_at_once,
    what_a_killed_writer_left_is_kept_and_its_space_given_back,
    a_torn_last_record_is_no_damage_but_a_flipped_bit_in_it_is,
    a_full_window_is_sealed_uncut_and_without_its_torn_record,
    rows_of_a_shard_are_found_only_once_they_are_committed,
    a_cache_with_no_size_shrinks_when_others_fill_the_disk,
    a_flipped_bit_is_a_miss_and_verify_finds_it,
    a_disk_that_others_have_filled_is_a_warning_and_a_full_cache_is_none,
    a_second_handle_joins_and_takes_over,
    what_is_in_use_keeps_its_standing_under_a_new_owner,
    a_read_that_lands_after_a_close_is_no_warning,
    values_that_churn_stay_within_the_capacity,
    recent_values_outlast_a_rewrite_that_came_out_large,
    what_the_catalogue_keeps_of_evicted_values_never_crowds_out_new_ones,
    the_tier_agrees_with_a_plain_map,
);

const MIB: u64 = 1 << 20;
const SIZE: usize = 8000;

struct TestFolder {
    folder: TempDir,
    engine: Engine,
}

impl TestFolder {
    fn new(engine: Engine) -> Self {
        Self { folder: TempDir::new().unwrap(), engine }
    }

    fn open(&self, capacity: u64) -> Arc<DiskTier> {
        let (path, engine) = (self.folder.path().to_owned(), Some(self.engine));
        DiskTier::open(&Options { path, capacity: Some(capacity), engine, ..Options::default() })
            .unwrap()
    }

    /// A copy of a folder in use is what a kill would leave: open segments, and no locks.
    fn as_if_killed(&self) -> Self {
        let after = Self::new(self.engine);
        let _ = fs::remove_file(self.folder.path().join("owner.socket"));
        let mut copy = Command::new("cp");
        copy.arg("-a").arg(self.folder.path().join(".")).arg(after.folder.path());
        assert!(copy.status().unwrap().success());
        after
    }

    /// The larger of what `du` and `du --apparent-size` say.
    fn du(&self) -> u64 {
        files::measure(self.folder.path()).footprint
    }

    fn segments(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.folder.path().join("data"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut segments: Vec<_> =
            files.filter(|path| path.extension().unwrap() == "segment").collect();
        segments.sort();
        segments
    }
}

/// A dataset whose sample `i` has the version that `versions` gives.
struct Data {
    view: View,
    store: &'static str,
    manifest: Manifest,
}

impl Data {
    fn open(
        tier: &Arc<DiskTier>,
        store: &'static str,
        len: u64,
        versions: impl Fn(u64) -> u64,
    ) -> Self {
        let mut builder = ManifestBuilder::default();
        for i in 0..len {
            builder
                .push(Entry {
                    key: &format!("{i:06}"),
                    size: None,
                    version: &versions(i).to_string(),
                })
                .unwrap();
        }
        let manifest = builder.finish(About { complete: true, ..About::default() }).unwrap();
        Self { view: View::open(tier, store, &manifest).unwrap(), store, manifest }
    }

    fn identity(&self, index: u64) -> Identity {
        let entry = self.manifest.entry(index).unwrap();
        Identity::new(&blake3::hash(self.store.as_bytes()), entry.key.as_bytes(), entry.version)
    }

    fn content(&self, index: u64) -> Vec<u8> {
        let identity = self.identity(index);
        [&identity.object[..], &identity.version.to_le_bytes()].concat().repeat(SIZE / 24)
    }

    fn put(&self, index: u64, purpose: Purpose) -> bool {
        match self.view.put((index, false), &self.identity(index), &self.content(index), &[purpose])
        {
            Stored::Failed(error) => panic!("{error}"),
            stored => matches!(stored, Stored::Kept),
        }
    }

    fn fill(&self) -> Vec<u64> {
        (0..self.manifest.len()).filter(|&index| self.put(index, Purpose::Sample)).collect()
    }

    fn has(&self, index: u64) -> bool {
        (self.view.find(index, Reach::Disk))
            .and_then(|listed| self.view.read(&listed, &self.identity(index)))
            .inspect(|bytes| assert_eq!(*bytes, self.content(index)))
            .is_some()
    }

    fn hits(&self) -> Vec<u64> {
        (0..self.manifest.len()).filter(|&index| self.has(index)).collect()
    }
}

fn samples_and_values_outlast_their_process(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(8 * MIB);
    Data::open(&tier, "a", 100, |_| 1).fill();
    for (key, value) in
        [("kept", "1"), ("replaced", "2"), ("replaced", "3"), ("removed", "4"), ("empty", "")]
    {
        tier.put_value(key.as_bytes(), value.as_bytes()).unwrap();
    }
    tier.remove_value(b"removed").unwrap();
    drop(tier);

    let tier = place.open(8 * MIB);
    assert_eq!(Data::open(&tier, "a", 100, |_| 1).hits().len(), 100);
    assert!(Data::open(&tier, "b", 100, |_| 1).hits().is_empty());
    let values = ["kept", "replaced", "removed", "empty"].map(|key| tier.get_value(key.as_bytes()));
    assert_eq!(values, [Some("1".into()), Some("3".into()), None, Some("".into())]);
    assert_eq!(tier.status().unwrap().engine, engine);
}

fn a_new_listing_keeps_unchanged_samples_and_drops_overwritten_ones(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(8 * MIB);
    Data::open(&tier, "a", 100, |_| 1).fill();
    let hits = Data::open(&tier, "a", 150, |i| 1 + i % 2).hits();
    assert_eq!(hits, (0..100).step_by(2).collect::<Vec<_>>());
}

fn a_lost_or_damaged_catalogue_is_rebuilt_from_the_segments(engine: Engine) {
    let place = TestFolder::new(engine);
    let catalogue = place.folder.path().join(format!("catalogue-{engine}"));
    Data::open(&place.open(8 * MIB), "a", 100, |_| 1).fill();
    fs::remove_dir_all(&catalogue).unwrap();
    assert_eq!(Data::open(&place.open(8 * MIB), "a", 101, |_| 1).hits().len(), 100);

    for file in fs::read_dir(&catalogue)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
    {
        fs::write(&file, vec![0xa5; fs::metadata(&file).unwrap().len() as usize]).unwrap();
    }
    let tier = place.open(8 * MIB);
    assert_eq!(Data::open(&tier, "a", 102, |_| 1).hits().len(), 100);
    let segment = tier
        .files_of(Some("a"))
        .unwrap()
        .into_iter()
        .find(|name| name.kind == Kind::Segment)
        .unwrap();
    // What a process of the first release asks as it reindexes.
    assert!(matches!(tier.owner.call(Request::Notes(segment)), Ok(Reply::Notes(None))));
    assert!(matches!(tier.owner.call(Request::Describe(segment, Vec::new())), Ok(Reply::Done)));
}

fn the_first_releases_notes_are_dropped_and_all_else_is_kept(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(64 * MIB);
    Data::open(&tier, "a", 100, |_| 1).fill();
    tier.put_value(b"key", b"value").unwrap();
    drop(tier);
    let catalogue = engine.open(&place.folder.path().join(format!("catalogue-{engine}"))).unwrap();
    for part in 0..1000u32 {
        let key = [&[3][..], &7u64.to_be_bytes(), &part.to_be_bytes()].concat();
        catalogue.put(&key, &[1; 3000]).unwrap();
    }
    catalogue.flush().unwrap();
    drop(catalogue);
    assert!(place.du() > 3 * MIB);

    let tier = DiskTier::open(&Options { path: place.folder.path().into(), ..Options::default() });
    let tier = tier.unwrap();
    assert!(place.du() < 2 * MIB);
    assert_eq!(tier.status().unwrap().capacity, 64 * MIB);
    assert_eq!(tier.get_value(b"key").unwrap(), "value");
    assert_eq!(Data::open(&tier, "a", 101, |_| 1).hits().len(), 100);
}

fn a_dataset_in_use_keeps_what_came_first(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(16 * MIB);
    let data = Data::open(&tier, "a", 4000, |_| 1);
    let kept = data.fill();
    assert!(kept.len() * SIZE > 16 * MIB as usize * 95 / 100, "{}", kept.len());
    assert!(Data::open(&tier, "b", 100, |_| 1).fill().len() < 66);
    assert!(data.hits().len() + 66 >= kept.len(), "only a new table may cost a segment");
    assert!(place.du() <= 16 * MIB);
}

fn the_least_recently_used_dataset_goes_first(engine: Engine) {
    let place = TestFolder::new(engine);
    for store in ["old", "new", "old", "third"] {
        let tier = place.open(4 * MIB);
        let data = Data::open(&tier, store, 200, |_| 1);
        if data.hits().is_empty() {
            assert_eq!(data.fill().len(), 200);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let tier = place.open(4 * MIB);
    assert_eq!(Data::open(&tier, "old", 200, |_| 1).hits().len(), 200);
    assert!(Data::open(&tier, "new", 200, |_| 1).hits().len() < 130);
}

fn old_versions_go_before_anything_else(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(4 * MIB);
    Data::open(&tier, "idle", 100, |_| 1).fill();
    Data::open(&tier, "a", 300, |_| 1).fill();
    assert_eq!(Data::open(&tier, "a", 300, |_| 2).fill().len(), 300);
    assert_eq!(Data::open(&tier, "idle", 100, |_| 1).hits().len(), 100);
}

fn late_samples_displace_ordinary_ones(engine: Engine) {
    let place = TestFolder::new(engine);
    let data = Data::open(&place.open(4 * MIB), "a", 2000, |_| 1);
    let kept = data.fill().len();
    assert!((1900..1920).all(|index| data.put(index, Purpose::Late)));
    assert!((1000..1500).all(|index| data.put(index, Purpose::Window)));
    assert!((1900..1920).all(|index| data.has(index)));
    assert!((0..1000).filter(|&index| data.has(index)).count() > kept * 8 / 10);
    assert!(place.du() <= 4 * MIB);
}

fn the_window_is_recycled_but_not_before_it_is_read(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(4 * MIB);
    let data = Data::open(&tier, "a", 3000, |_| 1);
    data.fill();
    for index in 1000..3000 {
        assert!(data.put(index, Purpose::Window));
        data.view.pin(index);
        assert!(index < 1100 || data.has(index - 100), "{index}");
    }
    assert!((0..1000).filter(|&index| data.has(index)).count() > 300);
    assert!(place.du() <= 4 * MIB);
}

fn a_sample_that_is_put_marked_is_pinned_until_it_is_known_to_be_read(engine: Engine) {
    let place = TestFolder::new(engine);
    let data = Data::open(&place.open(4 * MIB), "a", 3000, |_| 1);
    data.fill();
    let put_marked = |index| {
        let (identity, content) = (data.identity(index), data.content(index));
        matches!(
            data.view.put((index, true), &identity, &content, &[Purpose::Window]),
            Stored::Kept
        )
    };
    for index in 1000..3000 {
        data.view.unpin(Unpin::Read);
        assert!(put_marked(index), "{index}");
        if index >= 1100 {
            assert!(data.view.resident(index - 100).is_some(), "{index}");
            data.view.mark_read(index - 100);
        }
    }
    assert!((0..1000).filter(|&index| data.has(index)).count() > 300);
}

fn a_pin_that_nobody_reads_does_not_keep_those_behind_it(engine: Engine) {
    let place = TestFolder::new(engine);
    let data = Data::open(&place.open(4 * MIB), "a", 3000, |_| 1);
    data.fill();
    for index in 1000..3000 {
        assert!(data.put(index, Purpose::Window), "{index}");
        data.view.pin(index);
        assert!(index <= 1020 || data.has(index - 20), "{index}");
    }
    assert!(data.has(1000) && (0..1000).filter(|&index| data.has(index)).count() > 300);
}

fn pins_are_needed_from_the_first_refusal_on(engine: Engine) {
    let place = TestFolder::new(engine);
    let data = Data::open(&place.open(4 * MIB), "a", 1000, |_| 1);
    let kept = (0..1000).take_while(|&index| {
        assert!(data.view.has_had_room());
        data.put(index, Purpose::Sample)
    });
    assert!((100..1000).contains(&kept.count()) && !data.view.has_had_room());
}

fn a_batch_finds_what_single_reads_do_even_in_a_table_cut_short(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(4 * MIB);
    let data = Data::open(&tier, "a", 40_000, |_| 1);
    let all: Vec<u64> = (0..40_000).rev().step_by(13).collect();
    assert!(all.iter().step_by(10).all(|&index| data.put(index, Purpose::Sample)));
    let hits = || {
        let read = |(&index, listed): (&u64, Option<TableEntry>)| {
            let bytes = listed.and_then(|listed| data.view.read(&listed, &data.identity(index)));
            assert_eq!(bytes, data.has(index).then(|| data.content(index).into()), "{index}");
            bytes
        };
        all.iter().zip(data.view.find_all(&all, Reach::Disk)).filter_map(read).count()
    };
    assert_eq!(hits(), 308);
    let files = fs::read_dir(place.folder.path().join("data")).unwrap().map(|f| f.unwrap().path());
    for table in files.filter(|path| path.extension().unwrap() == "table") {
        fs::OpenOptions::new().write(true).open(table).unwrap().set_len(64 << 10).unwrap();
    }
    assert!((1..100).contains(&hits()));
}

fn a_lower_capacity_takes_effect_at_once(engine: Engine) {
    let place = TestFolder::new(engine);
    let data = Data::open(&place.open(8 * MIB), "a", 800, |_| 1);
    data.fill();
    let _other = place.open(2 * MIB);
    assert!(place.du() <= 2 * MIB);
    assert!((100..262).contains(&data.hits().len()));
}

fn what_a_killed_writer_left_is_kept_and_its_space_given_back(engine: Engine) {
    let place = TestFolder::new(engine);
    let data = Data::open(&place.open(1024 * MIB), "a", 10, |_| 1);
    data.fill();
    let after = place.as_if_killed();
    assert!(after.du() > MIB);
    let tier = after.open(1024 * MIB);
    assert!(after.du() < MIB / 2);
    assert_eq!(Data::open(&tier, "a", 11, |_| 1).hits().len(), 10);
}

fn a_torn_last_record_is_no_damage_but_a_flipped_bit_in_it_is(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(1024 * MIB);
    let data = Data::open(&tier, "a", 3, |_| 1);
    data.fill();
    let end = 32 + 3 * (40 + data.content(0).len() as u64);
    let harm = |place: &TestFolder, from: u64, bytes: &[u8]| {
        let file = fs::File::options().write(true).open(&place.segments()[0]).unwrap();
        file.write_all_at(bytes, from).unwrap();
    };
    let tear = |place: &TestFolder| harm(place, end / 4096 * 4096, &vec![0; end as usize % 4096]);
    let verify = |tier: &DiskTier| tier.verify(None, &|_, _| {}).map(|it| (it.checked, it.damaged));

    let [torn, flipped, sealed] = [(); 3].map(|()| place.as_if_killed());
    tear(&torn);
    assert_eq!(verify(&torn.open(1024 * MIB)).unwrap(), (2, 0));
    assert_eq!(Data::open(&torn.open(1024 * MIB), "a", 3, |_| 1).hits(), [0, 1]);
    harm(&flipped, end - 100, b"?!");
    assert_eq!(verify(&flipped.open(1024 * MIB)).unwrap(), (3, 1));
    // Once a segment is sealed, all its records were whole.
    let owner = sealed.open(1024 * MIB);
    tear(&sealed);
    assert_eq!(verify(&owner).unwrap(), (3, 1));
    // A live writer may be in the middle of its last.
    tear(&place);
    assert_eq!(verify(&tier).unwrap(), (2, 0));
}

fn a_full_window_is_sealed_uncut_and_without_its_torn_record(engine: Engine) {
    for (records, is_cut) in [(125, false), (100, true)] {
        let place = TestFolder::new(engine);
        let data = Data::open(&place.open(1024 * MIB), "a", records, |_| 1);
        assert!((0..records).all(|index| data.put(index, Purpose::Window)));
        let (after, end) =
            (place.as_if_killed(), 32 + records * (40 + data.content(0).len() as u64));
        let file = fs::File::options().write(true).open(&after.segments()[0]).unwrap();
        file.write_all_at(&[0; 4096], end / 4096 * 4096).unwrap();

        let verified = after.open(1024 * MIB).verify(None, &|_, _| {}).unwrap();
        assert_eq!((verified.checked, verified.damaged), (records - 1, 0));
        assert_eq!(file.metadata().unwrap().len() < end, is_cut);
    }
}

fn rows_of_a_shard_are_found_only_once_they_are_committed(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(16 * MIB);
    let data = Data::open(&tier, "a", 500, |_| 1);
    let intake = tier.intake("a");
    let read = |shard: std::ops::Range<u64>| {
        let mut rows = intake.begin();
        shard.for_each(|index| rows.put(&data.identity(index), &data.content(index)));
        rows
    };
    read(0..5).commit();
    drop(read(5..200));
    read(200..400).commit();
    let unfinished = read(400..500);
    let committed: Vec<_> = (0..5).chain(200..400).collect();
    let killed = place.as_if_killed();
    for tier in [killed.open(16 * MIB), tier.clone()] {
        assert_eq!(Data::open(&tier, "a", 501, |_| 1).hits(), committed);
        assert_eq!(tier.verify(None, &|_, _| {}).unwrap().damaged, 0);
    }
    unfinished.commit();
    assert_eq!(Data::open(&tier, "a", 502, |_| 1).hits().len(), 305);
}

fn a_cache_with_no_size_shrinks_when_others_fill_the_disk(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = DiskTier::open(&Options {
        path: place.folder.path().into(),
        engine: Some(engine),
        ..Options::default()
    });
    let data = Data::open(&tier.unwrap(), "a", 1000, |_| 1);
    assert_eq!(data.fill().len(), 1000);
    drop(data);
    let folder = Arc::new(Folder::open(place.folder.path(), None).unwrap());
    // A child that another test has forked holds the lock until it starts its program.
    let pause = || {
        std::thread::sleep(Duration::from_millis(10));
        None
    };
    let open = || owner::Owner::open(folder.clone()).unwrap();
    let mut owner = (0..1000).find_map(|_| open().or_else(pause)).unwrap();
    let full = owner.on_disk();
    let disk = |percent| Disk { available: percent * MIB, total: 100 * MIB };
    owner.yield_to_others(disk(18));
    assert_eq!(owner.on_disk(), full);
    owner.yield_to_others(disk(16));
    assert!((1..full).contains(&owner.on_disk()), "{} of {full}", owner.on_disk());

    owner.set_capacity(100 * MIB);
    let kept = owner.on_disk();
    owner.yield_to_others(disk(1));
    assert_eq!(owner.on_disk(), kept);
}

fn a_flipped_bit_is_a_miss_and_verify_finds_it(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(8 * MIB);
    let data = Data::open(&tier, "a", 100, |_| 1);
    data.fill();
    data.view.seal();
    assert_eq!(
        tier.verify(None, &|_, _| {}).unwrap(),
        Verified { checked: 100, damaged: 0, evicted: 0 }
    );
    let segments = place.segments();
    fs::File::options().write(true).open(&segments[0]).unwrap().write_all_at(b"?!", 100).unwrap();
    fs::File::options()
        .write(true)
        .open(&segments[1])
        .unwrap()
        .set_len(40 + SIZE as u64 * 63 / 2)
        .unwrap();
    assert_eq!(data.hits().len(), 98);
    let found = tier.verify(Some("a"), &|_, _| {}).unwrap();
    assert_eq!((found.checked, found.damaged), (100, 2));
    assert_eq!(data.hits().len() as u64, 100 - found.evicted);
}

fn a_read_that_lands_after_a_close_is_no_warning(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(8 * MIB);
    let data = Data::open(&tier, "a", 1, |_| 1);
    tier.close();
    let stored = data.view.put((0, false), &data.identity(0), &data.content(0), &[Purpose::Sample]);
    assert!(matches!(stored, Stored::Failed(_)));
    assert!(!tier.warned_of_writes.load(Ordering::Relaxed));
}

fn a_disk_that_others_have_filled_is_a_warning_and_a_full_cache_is_none(engine: Engine) {
    let warns = |place: &TestFolder, capacity| {
        let (path, engine) = (place.folder.path().to_owned(), Some(engine));
        let tier = DiskTier::open(&Options { path, capacity, engine, ..Options::default() });
        let mut tier = Arc::into_inner(tier.unwrap()).unwrap();
        tier.disk_before.available += tier.disk_before.total;
        tier.warn_if_filled();
        (tier.warned_of_writes.load(Ordering::Relaxed), tier.status().unwrap().capacity)
    };
    let place = TestFolder::new(engine);
    let (is_warned, default) = warns(&place, None);
    assert!(is_warned);
    assert_eq!(warns(&place, Some(default)), (false, default));
    for size in [MIB, u64::MAX >> 8] {
        assert_eq!([Some(size), None].map(|given| warns(&place, given)), [(false, size); 2]);
    }
}

fn what_is_in_use_keeps_its_standing_under_a_new_owner(engine: Engine) {
    let place = TestFolder::new(engine);
    let [owner, reader, writer] = [(); 3].map(|()| place.open(4 * MIB));
    let read = Data::open(&reader, "read", 300, |_| 1);
    assert_eq!(read.fill().len(), 300);
    drop(owner);
    assert!(Data::open(&writer, "written", 1000, |_| 1).fill().len() < 300);
    assert_eq!(read.hits().len(), 300);
}

fn a_second_handle_joins_and_takes_over(engine: Engine) {
    let place = TestFolder::new(engine);
    let (owner, joiner) = (place.open(8 * MIB), place.open(8 * MIB));
    let (theirs, ours) =
        (Data::open(&owner, "a", 200, |_| 1), Data::open(&joiner, "a", 200, |_| 1));
    assert!(
        (0..50).all(
            |index| theirs.put(index, Purpose::Sample) && ours.put(50 + index, Purpose::Sample)
        )
    );
    assert_eq!((theirs.hits().len(), ours.hits().len()), (100, 100));
    drop((theirs, owner));
    assert!((100..200).all(|index| ours.put(index, Purpose::Sample)));
    assert_eq!((ours.hits().len(), joiner.status().unwrap().datasets[0].samples), (200, 200));
}

fn values_that_churn_stay_within_the_capacity(engine: Engine) {
    let place = TestFolder::new(engine);
    let tier = place.open(2 * MIB);
    for n in 0..30_000u32 {
        tier.put_value(&n.to_le_bytes(), &[n as u8; 200]).unwrap();
        assert!(n % 100 != 0 || place.du() <= 2 * MIB, "{} bytes after {n} values", place.du());
    }
    assert_eq!(tier.get_value(&0u32.to_le_bytes()), None);
    assert!(
        (29_500..30_000u32)
            .all(|n| tier.get_value(&n.to_le_bytes()).unwrap() == [n as u8; 200][..])
    );
    let refused = tier
        .put_value(&29_999u32.to_le_bytes(), &vec![0; 3 * MIB as usize])
        .unwrap_err()
        .to_string();
    assert!(refused.contains("3.0 MiB") && refused.contains("2.0 MiB"), "{refused}");
    assert_eq!(tier.get_value(&29_999u32.to_le_bytes()), None);
}

/// A cache of 2 MiB whose catalogue came out of its last rewrite at this size.
fn rewritten_to(engine: Engine, bytes: u64) -> TestFolder {
    let place = TestFolder::new(engine);
    drop(place.open(2 * MIB));
    let kept = engine.open(&place.folder.path().join(format!("catalogue-{engine}"))).unwrap();
    kept.put(&codec::encode(&catalogue::Key::Rewritten), &codec::encode(&bytes)).unwrap();
    kept.flush().unwrap();
    place
}

fn recent_values_outlast_a_rewrite_that_came_out_large(engine: Engine) {
    let place = rewritten_to(engine, 700 << 10);
    // No owner sees many values go.
    for first in (0..15_000u32).step_by(1000) {
        let tier = place.open(2 * MIB);
        for n in first..first + 1000 {
            tier.put_value(&n.to_le_bytes(), &[n as u8; 200]).unwrap();
            let recent = n.saturating_sub(500);
            assert!(tier.get_value(&recent.to_le_bytes()).is_some(), "{recent} went for {n}");
        }
    }
}

fn what_the_catalogue_keeps_of_evicted_values_never_crowds_out_new_ones(engine: Engine) {
    // This puts the next rewrite off until there is no room.
    let place = rewritten_to(engine, 1024 * MIB);
    let tier = place.open(2 * MIB);
    for n in 0..30_000u32 {
        tier.put_value(&n.to_le_bytes(), &[n as u8; 200]).unwrap();
    }
    assert_eq!(tier.get_value(&29_999u32.to_le_bytes()).unwrap(), [29_999u32 as u8; 200][..]);
    assert!(place.du() <= 2 * MIB);
}

fn the_tier_agrees_with_a_plain_map(engine: Engine) {
    let config = Config {
        cases: 12,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    };
    let steps = prop::collection::vec((0..40u8, 0..12u64, 0..3u64), 1..120);
    let run = |steps: Vec<(u8, u64, u64)>| {
        let place = TestFolder::new(engine);
        let (mut versions, mut samples, mut values) = ([0; 12], HashMap::new(), HashMap::new());
        let mut tier = place.open(64 * MIB);
        let mut data = Data::open(&tier, "a", 12, |_| 0);
        for (step, key, choice) in steps {
            match step {
                0..15 => {
                    let purpose =
                        [Purpose::Sample, Purpose::Late, Purpose::Window][choice as usize];
                    samples.insert(key, data.put(key, purpose));
                }
                15..25 => {
                    tier.put_value(&[key as u8], &[step]).unwrap();
                    values.insert(key, step);
                }
                25..30 => {
                    tier.remove_value(&[key as u8]).unwrap();
                    values.remove(&key);
                }
                30..32 => {
                    tier.evict(Some("a")).unwrap();
                    samples.clear();
                }
                _ => {
                    drop(data);
                    if step < 35 {
                        drop(tier);
                        tier = place.open(64 * MIB);
                    }
                    versions[key as usize] += 1;
                    samples.remove(&key);
                    data = Data::open(&tier, "a", 12, |index| versions[index as usize]);
                }
            }
            for key in 0..12 {
                prop_assert_eq!(data.has(key), samples.contains_key(&key));
                prop_assert_eq!(
                    tier.get_value(&[key as u8]).map(|value| value[0]),
                    values.get(&key).copied()
                );
            }
        }
        Ok(())
    };
    TestRunner::new(config).run(&steps, run).unwrap();
}

#[test]
fn a_table_with_fewer_slots_than_samples_never_mixes_them_up() {
    let place = TestFolder::new(Engine::Sled);
    let data = Data::open(&place.open(MIB), "a", 20_000, |_| 1);
    assert!(data.put(5, Purpose::Sample) && !data.put(5 + 8192, Purpose::Sample));
    assert_eq!(data.hits(), [5]);
    assert!(data.put(5 + 8192, Purpose::Late));
    assert_eq!((data.view.resident(5), data.has(5 + 8192)), (None, true));
}

#[test]
fn an_owner_of_another_protocol_version_is_named_and_bypassed() {
    use std::io::{Read, Write};
    let place = TestFolder::new(Engine::Sled);
    Data::open(&place.open(8 * MIB), "a", 10, |_| 1).fill();
    let listener =
        std::os::unix::net::UnixListener::bind(place.folder.path().join("owner.socket")).unwrap();
    let owner = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream
            .read_exact(&mut [0; 12])
            .and_then(|()| stream.write_all(b"TAILCUTP\x63\0\0\0"))
            .unwrap();
        listener
    });
    let tier = place.open(8 * MIB);
    let _still_listening = owner.join().unwrap();
    assert!(tier.status().unwrap_err().to_string().contains("speaks protocol version 99"));
    assert_eq!(Data::open(&tier, "a", 10, |_| 1).hits().len(), 10);
}

#[test]
fn a_path_too_long_for_a_socket_is_shared_all_the_same() {
    let folder = TempDir::new().unwrap();
    let options = Options {
        path: folder.path().join("x".repeat(200)).join("y".repeat(200)),
        ..Options::default()
    };
    let (owner, joiner) = (DiskTier::open(&options).unwrap(), DiskTier::open(&options).unwrap());
    joiner.put_value(b"k", b"v").unwrap();
    assert_eq!(owner.get_value(b"k").unwrap(), "v");
}
