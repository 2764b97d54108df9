//! Bundles beside samples.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc, time::Duration};

use super::{Data, MIB, TestFolder};
use crate::disk::{Bundle, DiskTier, Engine, Options, Room};

fn place() -> TestFolder {
    TestFolder::new(Engine::Sled)
}

/// An id that spells `name`.
fn id(name: &str) -> String {
    let number = u128::from_be_bytes(format!("{name:16}").as_bytes().try_into().unwrap());
    format!("fetched-{:016x}-{number:032x}", 0)
}

/// A staged bundle with one file of this size.
fn staged(tier: &Arc<DiskTier>, name: &str, bytes: u64) -> Bundle {
    let bundle = tier.stage(&id(name)).unwrap();
    bundle.set_name(name).unwrap();
    assert_eq!(bundle.reserve(bytes).unwrap(), Room::Granted);
    let file = bundle.path().join("files/file");
    fs::create_dir(file.parent().unwrap()).unwrap();
    fs::write(&file, vec![7; bytes as usize]).unwrap();
    fs::set_permissions(file, fs::Permissions::from_mode(0o400)).unwrap();
    bundle
}

fn released(tier: &Arc<DiskTier>, id: &str, bytes: u64) -> Bundle {
    let bundle = staged(tier, id, bytes);
    bundle.release().unwrap();
    bundle
}

fn ids(tier: &DiskTier) -> Vec<String> {
    let name = |id: &str| {
        let number = u128::from_str_radix(&id[id.len() - 32..], 16).unwrap();
        String::from_utf8_lossy(&number.to_be_bytes()).trim().to_owned()
    };
    tier.bundles("").unwrap().iter().map(|id| name(id)).collect()
}

#[test]
fn a_bundle_evicts_samples_in_use_and_the_folder_stays_within_its_capacity() {
    let place = place();
    let tier = place.open(8 * MIB);
    let data = Data::open(&tier, "a", 2000, |_| 1);
    let before = data.fill().len();
    let _bundle = staged(&tier, "one", 5 * MIB);
    assert!(place.du() <= 8 * MIB);
    assert!((1..before / 2).contains(&data.hits().len()));
    data.fill();
    assert!(place.du() <= 8 * MIB);
    let status = tier.status().unwrap();
    assert!(status.bundles[0].staged && status.bundles[0].bytes >= 5 * MIB);
    assert!(status.bytes >= 5 * MIB && status.bytes <= 8 * MIB);
}

#[test]
fn a_refusal_says_whether_waiting_helps_and_evicts_nothing() {
    let place = place();
    let tier = place.open(8 * MIB);
    let first = staged(&tier, "first", 5 * MIB);
    let data = Data::open(&tier, "a", 100, |_| 1);
    data.fill();
    let second = tier.stage(&id("second")).unwrap();
    assert_eq!(second.reserve(5 * MIB).unwrap(), Room::Later);
    assert_eq!(second.reserve(9 * MIB).unwrap(), Room::Never);
    assert_eq!(second.reserve(u64::MAX).unwrap(), Room::Never);
    assert_eq!(data.hits().len(), 100);

    first.release().unwrap();
    assert_ne!(second.reserve(5 * MIB).unwrap(), Room::Granted, "it is still pinned");
    drop(first);
    assert_eq!(second.reserve(5 * MIB).unwrap(), Room::Granted);
    assert_eq!((ids(&tier), data.hits().len()), (vec!["second".to_owned()], 100));

    assert_eq!(second.reserve(MIB).unwrap(), Room::Granted);
    assert_eq!(tier.stage(&id("third")).unwrap().reserve(5 * MIB).unwrap(), Room::Granted);
}

#[test]
fn a_staged_bundle_survives_everything() {
    let place = place();
    let tier = place.open(8 * MIB);
    let file = staged(&tier, "only-copy", 3 * MIB).path().join("files/file");
    drop(released(&tier, "copy", MIB));
    assert!(tier.stage(&id("only-copy")).is_err());
    assert!(tier.evict_bundles(None).unwrap().is_some_and(|freed| freed >= MIB));
    assert_eq!(tier.evict_bundles(Some("only-copy")).unwrap(), Some(0));
    tier.evict(None).unwrap();
    tier.verify(None, &|_, _| {}).unwrap();
    Data::open(&tier, "a", 2000, |_| 1).fill();
    drop(tier);
    drop(place.open(MIB));
    let options = Options { path: place.folder.path().to_owned(), ..Options::default() };
    while !DiskTier::serve(&options, Duration::ZERO, true).unwrap() {}

    let tier = place.open(8 * MIB);
    assert_eq!(ids(&tier), ["only-copy"]);
    assert!(tier.bundle(&id("only-copy")).unwrap().unwrap().is_staged());
    assert_eq!(fs::read(file).unwrap(), vec![7; 3 * MIB as usize]);
}

#[test]
fn a_charge_outlasts_the_owner_the_catalogue_and_its_own_record() {
    let place = place();
    let tier = place.open(8 * MIB);
    let promised = tier.stage(&id("promised")).unwrap();
    assert_eq!(promised.reserve(3 * MIB).unwrap(), Room::Granted);
    let record = staged(&tier, "written", 2 * MIB).path().join("bundle.charge");
    drop((promised, tier));
    fs::remove_dir_all(place.folder.path().join("catalogue-sled")).unwrap();
    fs::write(record, [0; 24]).unwrap();

    let tier = place.open(8 * MIB);
    Data::open(&tier, "a", 2000, |_| 1).fill();
    assert!(place.du() <= 5 * MIB);
}

#[test]
fn unpinned_bundles_go_whole_and_the_least_recently_used_first() {
    let place = place();
    let tier = place.open(8 * MIB);
    for (id, age) in [("new", 10), ("old", 20), ("pinned", 30), ("kept", 40)] {
        let bundle = released(&tier, id, 3 * MIB / 2);
        if id == "kept" {
            bundle.keep_for(Duration::from_secs(3600)).unwrap();
        }
        let folder = fs::File::open(bundle.path()).unwrap();
        drop(bundle);
        folder.set_modified(std::time::SystemTime::now() - Duration::from_secs(age)).unwrap();
    }
    let pinned = tier.peek_at_bundle(&id("pinned")).unwrap().unwrap();
    staged(&tier, "next", 2 * MIB).remove().unwrap();
    assert_eq!(ids(&tier), ["kept", "new", "pinned"]);
    Data::open(&tier, "a", 2000, |_| 1).fill();
    assert_eq!(ids(&tier), ["kept", "pinned"]);
    assert!(place.du() <= 8 * MIB);
    drop(place.open(MIB));
    assert_eq!(ids(&tier), ["pinned"]);
    assert!(pinned.path().join("files/file").exists());
}

#[test]
fn a_removed_bundle_goes_with_its_last_handle() {
    let place = place();
    let tier = place.open(8 * MIB);
    let first = staged(&tier, "one", MIB);
    let second = tier.bundle(&id("one")).unwrap().unwrap();
    let file = second.path().join("files/file");
    first.remove().unwrap();
    assert!(file.exists() && !second.is_staged());
    assert!(ids(&tier).is_empty() && tier.bundle(&id("one")).unwrap().is_none());
    drop(second);
    assert!(!file.exists());
    assert!(tier.status().unwrap().bundles.is_empty());
}

#[test]
fn without_an_owner_staging_goes_by_the_disk() {
    let place = place();
    let tier = place.open(MIB);
    tier.close();
    let bundle = staged(&tier, "one", 2 * MIB);
    assert_eq!(bundle.reserve(1 << 49).unwrap(), Room::Never);
    assert!(tier.bundle_to_fill(&id("copy"), "a copy").unwrap().reserve(1).is_err());
    let bundles = place.open(8 * MIB).status().unwrap().bundles;
    assert!(bundles.len() == 1 && bundles[0].bytes >= 2 * MIB);
}

#[test]
fn an_id_cannot_lead_out_of_the_folder() {
    let place = place();
    let tier = place.open(MIB);
    for id in ["", "..", "a/b", "A", "a.new", &"a".repeat(101)] {
        assert!(tier.stage(id).is_err() && tier.bundle(id).is_err(), "{id}");
    }
}

#[test]
fn one_process_hears_of_anothers_reads_until_they_end() {
    let place = place();
    let (reader, uploader) = (place.open(MIB), place.open(MIB));
    let data = Data::open(&reader, "a", 1, |_| 1);
    let until = |holds: &dyn Fn() -> bool| {
        let wait = || std::thread::sleep(Duration::from_millis(10));
        assert!((0..6000).any(|_| holds() || {
            wait();
            false
        }));
    };
    until(&|| {
        data.view.tell_of_reads();
        data.view.claim(0..1).is_some() && uploader.others_are_reading()
    });
    assert!(!reader.others_are_reading());
    until(&|| !uploader.others_are_reading());
}
