//! A broken cache costs speed, never the run.

use std::os::unix::fs::FileExt;
use std::{fs, path::PathBuf};

use tailcut::ErrorKind;

use crate::stage::{Stage, eventually};

fn files(stage: &Stage) -> Vec<PathBuf> {
    fs::read_dir(stage.folder.path().join("cache/data"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn survives(damage: impl Fn(&Stage)) {
    let stage = Stage::new(600, 3000);
    let data = stage.open_in(stage.cache().capacity(8 << 20));
    data.get_many(&(0..300).collect::<Vec<_>>()).unwrap();
    let mut loader = data.loader().batch_size(10).window(20).build().unwrap();
    let mut batches = loader.epoch(0);
    stage.serve(batches.by_ref().take(10));
    damage(&stage);
    assert_eq!(stage.serve(batches).len(), 500);
    assert_eq!(stage.serve(loader.epoch(1)).len(), 600);
    futures::executor::block_on(data.cache().close());
    let data = stage.open();
    assert_eq!(stage.serve(data.loader().build().unwrap().epoch(0)).len(), 600);
    assert!(data.warm().unwrap().is_complete(), "the folder works again");
}

#[test]
fn the_folder_is_deleted_mid_epoch() {
    survives(|stage| {
        // A writer may add a file while the folder is being emptied.
        while fs::remove_dir_all(stage.folder.path().join("cache")).is_err() {}
    });
}

#[test]
fn a_folder_whose_deletion_got_only_as_far_as_its_marker_is_taken_again() {
    survives(|stage| fs::remove_file(stage.folder.path().join("cache/tailcut-cache.v1")).unwrap());
}

#[test]
fn a_folder_whose_data_is_someone_elses_is_refused() {
    let stage = Stage::new(1, 1);
    fs::create_dir_all(stage.folder.path().join("cache/data/images")).unwrap();
    assert_eq!(stage.cache().open().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn every_file_is_cut_short_mid_epoch() {
    survives(|stage| {
        files(stage)
            .iter()
            .flat_map(|path| fs::File::options().write(true).open(path))
            .for_each(|file| file.set_len(10).unwrap())
    });
}

#[test]
fn every_file_is_filled_with_noise_mid_epoch() {
    survives(|stage| {
        for (path, mut bytes) in
            files(stage).into_iter().flat_map(|path| fs::read(&path).map(|bytes| (path, bytes)))
        {
            blake3::Hasher::new().finalize_xof().fill(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
    });
}

#[test]
fn a_folder_that_cannot_be_made_leaves_the_window_in_memory() {
    let stage = Stage::new(50, 100);
    fs::write(stage.folder.path().join("file"), "").unwrap();
    let cache =
        tailcut::blocking::Cache::builder(stage.folder.path().join("file/cache")).open().unwrap();
    let data = cache.dataset_from(stage.clone()).open().unwrap();
    assert_eq!(
        (cache.path(), stage.serve(data.loader().build().unwrap().epoch(0)).len()),
        (None, 50)
    );
    assert_eq!(
        (cache.get("k").unwrap(), cache.put("k", "v").unwrap_err().kind()),
        (None, ErrorKind::Io)
    );
    assert!(data.warm().unwrap_err().to_string().contains("file/cache"));
}

#[test]
fn files_that_others_put_in_the_folder_are_never_deleted() {
    let stage = Stage::new(50, 100);
    let cache = stage.cache().open().unwrap();
    cache.dataset_from(stage.clone()).open().unwrap().warm().unwrap();
    let theirs = ["notes.txt", "data/notes.segment"].map(|name| cache.path().unwrap().join(name));
    theirs.iter().for_each(|path| fs::write(path, "mine").unwrap());
    assert!(cache.evict_all().unwrap() > 0);
    // The last write may hold the dataset open for a moment.
    eventually("all is gone", || {
        cache.evict_all().is_ok() && cache.status().unwrap().datasets.is_empty()
    });
    assert!(theirs.iter().all(|path| path.exists()));
}

#[test]
fn samples_that_were_read_often_enough_to_be_mapped_outlive_damage_to_their_files() {
    let damages: [fn(&fs::File); 2] = [
        |file| file.set_len(10).unwrap(),
        |file| (1..40).for_each(|nth| file.write_all_at(&[7], nth * 20_011).unwrap()),
    ];
    for (size, damage) in [300, 40_000].into_iter().flat_map(|size| damages.map(|it| (size, it))) {
        let stage = Stage::new(40, size);
        let (data, all) = (stage.open(), Vec::from_iter(0..40));
        assert!(data.warm().unwrap().is_complete());
        let read =
            || stage.serve([data.get_many(&all), data.get_index(7).map(|it| vec![it])].into_iter());
        (0..4).for_each(|_| assert_eq!(read().len(), 41));
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let folder = stage.folder.path().to_str().unwrap();
        assert!(
            maps.lines().any(|line| line.contains(folder) && line.ends_with(".segment")),
            "{maps}"
        );
        let is_data = |path: &std::path::PathBuf| path.parent().unwrap().ends_with("data");
        for path in files(&stage).into_iter().filter(is_data) {
            damage(&fs::File::options().write(true).open(path).unwrap());
        }
        (0..2).for_each(|_| assert_eq!(read().len(), 41));
    }
}
