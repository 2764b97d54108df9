//! Mirrors of a store of one's own.

use std::{fs, path::PathBuf};

use tailcut::{ErrorKind, Mirror, OnLate, blocking::Dataset};

use crate::stage::{NEVER, Stage, eventually, sorted};

const LEN: u64 = 40;

fn mirrored() -> (Stage, PathBuf) {
    let stage = Stage::new(LEN, 500);
    let folder = stage.folder.path().join("mirror");
    let report = open(&stage, []).mirror_to(folder.as_path()).run().unwrap();
    assert_eq!((report.copied, report.bytes, report.failed), (LEN, LEN * 500, 0));
    (stage, folder)
}

fn open(stage: &Stage, mirrors: impl IntoIterator<Item = Mirror>) -> Dataset {
    let builder =
        stage.cache().capacity(0).timeout(NEVER).open().unwrap().dataset_from(stage.clone());
    mirrors.into_iter().fold(builder, |builder, mirror| builder.mirror(mirror)).open().unwrap()
}

fn read_all(stage: &Stage, data: &Dataset) {
    let served = stage.serve(data.loader().on_late(OnLate::Wait).build().unwrap().epoch(0));
    assert_eq!(sorted(served), Vec::from_iter(0..LEN));
}

#[test]
fn a_stalled_primary_is_rested_and_tried_again() {
    let (stage, folder) = mirrored();
    stage.hold(&Vec::from_iter(0..LEN));
    let data = open(&stage, [folder.into()]);
    eventually("the primary rests", || {
        read_all(&stage, &data);
        data.copies()[0].resting
    });
    assert_eq!(data.copies()[0].reads, 0);
    stage.hold(&[]);
    eventually("the primary answers again", || {
        read_all(&stage, &data);
        data.copies()[0].reads > 0
    });
}

#[test]
fn a_job_keeps_its_version_whatever_the_mirror_is_refreshed_to() {
    let (stage, folder) = mirrored();
    let (key, before) = (stage.key(0), open(&stage, [folder.clone().into()]));
    // This has it read the record.
    stage.hold(&[1]);
    before.get_index(1).unwrap();
    stage.hold(&[]);
    stage.script().objects.insert(key.clone(), 1);
    let report = open(&stage, []).mirror_to(folder.clone()).run().unwrap();
    assert_eq!((report.copied, report.unchanged), (1, LEN - 1));

    assert_eq!(before.get(&key).unwrap_err().kind(), ErrorKind::Changed);
    stage.hold(&[0]);
    stage.check(&open(&stage, [folder.into()]).get(&key).unwrap());
}

#[test]
fn bytes_that_rotted_in_a_mirror_come_from_the_primary() {
    let (stage, folder) = mirrored();
    for path in (0..LEN).map(|index| folder.join(stage.key(index))) {
        let modified = path.metadata().unwrap().modified().unwrap();
        fs::write(&path, [7; 500]).unwrap();
        fs::File::open(&path).unwrap().set_modified(modified).unwrap();
    }
    for trusted in [false, true] {
        let data = open(&stage, [Mirror::from(folder.clone()).trusted(trusted)]);
        read_all(&stage, &data);
        assert_eq!(data.copies()[1].reads, 0);
    }
}

#[test]
fn an_error_is_the_primarys_and_comes_only_if_no_copy_has_the_sample() {
    let (stage, folder) = mirrored();
    let data = open(&stage, [stage.folder.path().join("none").into(), folder.clone().into()]);
    fs::remove_file(folder.join(stage.key(1))).unwrap();
    let denied = |index| (stage.key(index), (ErrorKind::PermissionDenied, u32::MAX));
    let failures = [0, 1].map(denied).into();
    stage.script().failures = failures;
    stage.check(&data.get_index(0).unwrap());
    assert_eq!(data.get_index(1).unwrap_err().to_string(), format!("{} failed", stage.key(1)));
}

#[test]
fn a_refresh_counts_what_fails_and_the_next_copies_only_that() {
    let stage = Stage::new(LEN, 500);
    let (key, folder) = (stage.key(3), stage.folder.path().join("mirror"));
    stage.script().failures.insert(key.clone(), (ErrorKind::PermissionDenied, 1));
    let data = open(&stage, []);
    let first = data.mirror_to(folder.clone()).run().unwrap();
    assert_eq!((first.copied, first.failed), (LEN - 1, 1));
    assert!(first.errors[0].to_string().contains(&key));
    let second = futures::executor::block_on((*data).mirror_to(folder).run()).unwrap();
    assert_eq!((second.copied, second.unchanged, second.failed), (1, LEN - 1, 0));
}
