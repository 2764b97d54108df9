//! Checkpoints from Rust: drafts, waiting, and the space that staging takes.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufWriter, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    path::PathBuf,
    time::Duration,
};

use tailcut::{
    CheckpointState, CheckpointsBuilder, ErrorKind, LoadOptions, SaveOptions, Saved,
    blocking::{Cache, Checkpoints},
};

use crate::stage::{eventually, scratch};

fn bytes_of(name: &str, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

struct Node {
    cache: Cache,
    scratch: tempfile::TempDir,
}

impl Node {
    fn new(capacity: u64) -> Self {
        let scratch = scratch();
        let cache = Cache::builder(scratch.path().join("cache")).capacity(capacity).open().unwrap();
        Self { cache, scratch }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn store(&self) -> CheckpointsBuilder<Checkpoints> {
        self.cache.checkpoints(self.path("store"))
    }

    /// `model` as another node finds it.
    fn load(&self, name: &str) -> Vec<u8> {
        let reader = Node::new(0);
        let checkpoints = reader.cache.checkpoints(self.path("store")).open().unwrap();
        checkpoints.copy_to(name, reader.path("loaded")).unwrap();
        fs::read(reader.path("loaded/model")).unwrap()
    }
}

/// In writes of many sizes.
fn save(checkpoints: &Checkpoints, name: &str, size: usize) -> tailcut::Result<Saved> {
    let draft = checkpoints.save(name)?;
    draft.write("step", name)?;
    let (mut file, bytes) = (draft.create("model")?, bytes_of(name, size));
    let mut rest = &bytes[..];
    for length in [1, 70_000, 300_000, 5, 5 << 20].into_iter().cycle() {
        if rest.is_empty() {
            break;
        }
        file.append(rest.split_off(..length.min(rest.len())).unwrap())?;
    }
    file.close()?;
    draft.stage()
}

#[test]
fn a_draft_that_is_dropped_or_has_an_open_file_stages_nothing() {
    for capacity in [64 << 20, 0] {
        let node = Node::new(capacity);
        let checkpoints = node.store().open().unwrap();
        save(&checkpoints, "last", 1000).unwrap();
        checkpoints.wait().unwrap();
        let again = || checkpoints.save(SaveOptions::new("last").overwrite(true)).unwrap();
        let draft = again();
        draft.write("first", "whole").unwrap();
        let mut file = draft.create("model").unwrap();
        file.write_all(&[1; 1 << 20]).unwrap();
        assert!(draft.stage().unwrap_err().to_string().contains("still open"));
        assert!(file.write_all(b"more").is_err());
        again().write("model", "dropped").unwrap();
        drop((file, checkpoints));
        assert_eq!(node.store().open().unwrap().list().unwrap().len(), 1);
        assert_eq!(node.load("last"), bytes_of("last", 1000));
        // The attempt that committed, and the records.
        assert_eq!(fs::read_dir(node.path("store/last")).unwrap().count(), 2);
    }
}

#[test]
fn a_save_waits_for_earlier_uploads_when_staging_space_runs_out() {
    let node = Node::new(8 << 20);
    let checkpoints = node.store().upload_rate(16 << 20).open().unwrap();
    for name in ["1", "2", "3"] {
        assert_eq!(save(&checkpoints, name, 5 << 20).unwrap(), Saved::Staged);
        assert!(node.cache.status().unwrap().bytes <= 8 << 20);
    }
    drop(checkpoints);
    assert!(["1", "2", "3"].iter().all(|name| node.load(name) == bytes_of(name, 5 << 20)));
}

#[test]
fn a_file_that_outgrows_the_cache_goes_on_to_the_store() {
    let node = Node::new(8 << 20);
    let checkpoints = node.store().uploads(false).open().unwrap();
    assert_eq!(save(&checkpoints, "large", 20 << 20).unwrap(), Saved::Uploaded);
    assert!(node.load("large") == bytes_of("large", 20 << 20));
}

#[test]
fn ranks_that_do_not_fit_together_do_not_wait_for_each_other() {
    let node = Node::new(8 << 20);
    let checkpoints = node.store().open().unwrap();
    let part =
        |rank| checkpoints.save(SaveOptions::new("step").rank(rank, 2).attempt("a")).unwrap();
    let (first, second) = (part(0), part(1));
    first.write("other", vec![1; 5 << 20]).unwrap();
    second.write("model", vec![2; 5 << 20]).unwrap();
    assert_eq!((first.stage().unwrap(), second.stage().unwrap()), (Saved::Staged, Saved::Uploaded));
    checkpoints.wait().unwrap();
    assert!(node.load("step") == vec![2; 5 << 20]);
}

#[test]
fn a_wait_that_times_out_leaves_the_checkpoint_to_the_next_process() {
    let node = Node::new(64 << 20);
    let slow = node.store().upload_rate(1000).open().unwrap();
    save(&slow, "step", 4 << 20).unwrap();
    assert_eq!(
        slow.wait_within(Duration::from_millis(20)).unwrap_err().kind(),
        ErrorKind::Deadline
    );
    assert_eq!((slow.pending(), slow.latest().unwrap()), (1, None));
    assert_eq!(slow.list().unwrap()[0].state, CheckpointState::Staged);
    assert_eq!(slow.save("step").unwrap_err().kind(), ErrorKind::AlreadyExists);
    slow.detach();
    drop(slow);
    node.store().open().unwrap().wait().unwrap();
    assert!(node.load("latest") == bytes_of("step", 4 << 20));
}

#[test]
fn an_upload_error_surfaces_once_at_the_next_save_and_at_every_wait() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().open().unwrap();
    fs::write(node.path("store"), "a file is in the way").unwrap();
    save(&checkpoints, "1", 1000).unwrap();
    let mut error = None;
    eventually("the upload has failed", || {
        error = checkpoints.save("2").err();
        error.is_some()
    });
    assert!(error.unwrap().to_string().contains("checkpoint 1 is not committed"));
    assert!(checkpoints.wait().is_err() && checkpoints.wait().is_err());
    fs::remove_file(node.path("store")).unwrap();
    save(&checkpoints, "2", 1000).unwrap();
    checkpoints.wait().unwrap();
    assert_eq!([node.load("1"), node.load("latest")], [bytes_of("1", 1000), bytes_of("2", 1000)]);
}

#[test]
fn a_staged_checkpoint_that_is_deleted_is_an_error() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().staging_dir(node.path("staging")).open().unwrap();
    fs::write(node.path("store"), "a file is in the way").unwrap();
    save(&checkpoints, "step", 1000).unwrap();
    checkpoints.wait().unwrap_err();
    fs::remove_dir_all(node.path("staging"))
        .and_then(|()| fs::remove_file(node.path("store")))
        .unwrap();
    assert!(checkpoints.wait().unwrap_err().to_string().contains("deleted from the local disk"));
}

#[test]
fn what_is_written_to_a_drafts_folder_is_moved_in_and_links_are_copied() {
    let node = Node::new(64 << 20);
    let draft = node.store().uploads(false).open().unwrap().save("step").unwrap();
    let folder = draft.folder().unwrap();
    fs::write(node.path("outside"), "as saved").unwrap();
    fs::create_dir(folder.join("deep")).unwrap();
    fs::write(folder.join("deep/large"), bytes_of("large", 3 << 20)).unwrap();
    fs::hard_link(node.path("outside"), folder.join("model")).unwrap();
    std::os::unix::fs::symlink("deep/large", folder.join("link")).unwrap();
    std::os::unix::fs::symlink(folder.join("deep/large"), folder.join("last.ckpt")).unwrap();
    std::os::unix::fs::symlink("..", folder.join("deep/loop")).unwrap();
    draft.stage().unwrap();
    fs::write(node.path("outside"), "changed!").unwrap();
    let checkpoints = node.store().open().unwrap();
    checkpoints.wait().unwrap();
    assert_eq!((node.load("step"), folder.exists()), (b"as saved".to_vec(), false));
    let files = checkpoints.fetch(LoadOptions::new("step").paths(["link"])).unwrap();
    assert!(fs::read(files.path().join("link")).unwrap() == bytes_of("large", 3 << 20));
    assert_eq!(checkpoints.list().unwrap()[0].files, 4);
}

#[test]
fn fetched_files_stay_while_they_are_held() {
    for staging in [None, Some("staging")] {
        let node = Node::new(64 << 20);
        let builder =
            staging.into_iter().fold(node.store(), |it, name| it.staging_dir(node.path(name)));
        let checkpoints = builder.keep(1).open().unwrap();
        save(&checkpoints, "1", 1000).and_then(|_| checkpoints.wait()).unwrap();
        let held = checkpoints.fetch("latest").unwrap();
        save(&checkpoints, "2", 1000).and_then(|_| checkpoints.wait()).unwrap();
        node.cache.evict_all().unwrap();
        assert_eq!(fs::read(held.path().join("model")).unwrap(), bytes_of("1", 1000));
        assert_eq!(checkpoints.fetch("1").unwrap_err().kind(), ErrorKind::NotFound);
        let stale = checkpoints.fetch(LoadOptions::new("2").attempt("another"));
        assert_eq!(stale.unwrap_err().kind(), ErrorKind::Changed);
    }
}

#[test]
fn a_reader_always_loads_a_whole_checkpoint_while_writers_commit_and_prune() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().keep(2).open().unwrap();
    save(&checkpoints, "0", 1000).and_then(|_| checkpoints.wait()).unwrap();
    let reader = Node::new(64 << 20);
    let reading = reader.cache.checkpoints(node.path("store")).open().unwrap();
    std::thread::scope(|scope| {
        let loads = scope.spawn(|| {
            let mut newest = 0;
            while newest < 7 {
                let files = reading.fetch("latest").unwrap();
                let step = fs::read_to_string(files.path().join("step")).unwrap();
                assert_eq!(fs::read(files.path().join("model")).unwrap(), bytes_of(&step, 1000));
                assert!(step.parse::<u32>().unwrap() >= newest);
                newest = step.parse().unwrap();
            }
        });
        for step in 1..=7 {
            save(&checkpoints, &step.to_string(), 1000).unwrap();
        }
        checkpoints.wait().unwrap();
        loads.join().unwrap();
    });
}

#[test]
fn a_file_that_is_still_open_is_named_and_costs_no_good_checkpoint() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().keep(1).open().unwrap();
    save(&checkpoints, "1", 1000).unwrap();
    let draft = checkpoints.save("2").unwrap();
    let mut file = BufWriter::new(fs::File::create(draft.folder().unwrap().join("model")).unwrap());
    file.write_all(b"not yet written").unwrap();
    assert!(draft.stage().unwrap_err().to_string().contains("model is still open"));

    let (draft, _file) = (checkpoints.save("3").unwrap(), fs::File::create(node.path("weights")));
    assert!(
        draft
            .copy([node.path("weights")])
            .unwrap_err()
            .to_string()
            .contains("weights is still open")
    );
    let draft = checkpoints.save("3").unwrap();
    fs::hard_link(node.path("weights"), draft.folder().unwrap().join("linked")).unwrap();
    assert!(draft.stage().unwrap_err().to_string().contains("linked is still open"));
    let (draft, _log) = (
        checkpoints.save("4").unwrap(),
        fs::File::options().append(true).create(true).open(node.path("log")),
    );
    draft.copy([node.path("log")]).unwrap();
    checkpoints.wait().unwrap();
    assert_eq!(node.load("latest"), bytes_of("1", 1000));
}

#[test]
fn a_url_is_refused_where_a_path_type_has_folded_it_or_only_a_path_will_do() {
    let node = Node::new(64 << 20);
    let folded: PathBuf = PathBuf::from("s3://bucket/run").components().collect();
    let checkpoints = node.store().open().unwrap();
    let errors = [
        node.cache.checkpoints(&folded).open().err(),
        node.cache.checkpoints(node.path("s3://bucket/run")).open().err(),
        node.store().staging_dir("s3://bucket/staging").open().err(),
        Cache::builder(&folded).open().err(),
        checkpoints.copy_to("latest", "gs://bucket/out").err(),
        checkpoints.save("step").unwrap().copy(["s3://bucket/model"]).err(),
        tailcut::Report::read(["s3://bucket/ledger"]).err(),
    ];
    for error in errors.map(Option::unwrap) {
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("URL"),
            "{error}"
        );
    }
}

#[test]
fn a_wait_does_not_return_for_what_is_only_staged() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().uploads(false).open().unwrap();
    save(&checkpoints, "step", 1000).unwrap();
    assert!(checkpoints.wait().unwrap_err().to_string().contains("uploads are off"));
}

#[test]
fn a_program_that_saves_faster_than_it_uploads_is_left_with_just_what_it_keeps() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().keep(2).open().unwrap();
    for step in 1..=12 {
        save(&checkpoints, &format!("step-{step}"), if step % 3 == 1 { 2 << 20 } else { 10 })
            .unwrap();
        let last = checkpoints.save(SaveOptions::new("last").overwrite(true)).unwrap();
        last.write("model", step.to_string()).and_then(|()| last.stage()).unwrap();
    }
    checkpoints.wait().unwrap();
    let names = |folder: &str| {
        let entries = fs::read_dir(node.path(folder)).unwrap();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(Vec::from_iter(names("store")), ["_tailcut", "last", "step-11", "step-12"]);
    assert_eq!((names("store/last").len(), node.load("latest")), (2, b"12".to_vec()));
}

#[test]
fn a_flipped_bit_in_this_nodes_copy_is_never_loaded() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().open().unwrap();
    save(&checkpoints, "step", 9 << 20).and_then(|_| checkpoints.wait()).unwrap();
    // The copy that was staged, and then the one that is downloaded in its place.
    for _ in 0..3 {
        let path = checkpoints.fetch("latest").unwrap().path().join("model");
        assert!(fs::read(&path).unwrap() == bytes_of("step", 9 << 20));
        let time = path.metadata().unwrap().modified().unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        let file = fs::File::options().write(true).open(path).unwrap();
        file.write_all_at(b"flipped", 5 << 20).and_then(|()| file.set_modified(time)).unwrap();
    }
}

#[test]
fn a_save_that_its_own_overwrite_overtakes_is_no_error() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().open().unwrap();
    let first = checkpoints.save("last").unwrap();
    let second = checkpoints.save(SaveOptions::new("last").overwrite(true)).unwrap();
    for (draft, text) in [(second, "second"), (first, "first")] {
        draft.write("model", text).unwrap();
        draft.stage().and_then(|_| checkpoints.wait()).unwrap();
    }
    assert_eq!(node.load("last"), b"second");
}

#[test]
fn ranks_that_all_save_nothing_commit_and_prune_nothing() {
    let node = Node::new(64 << 20);
    let checkpoints = node.store().keep(1).open().unwrap();
    save(&checkpoints, "whole", 1000).and_then(|_| checkpoints.wait()).unwrap();
    let part = |rank| {
        checkpoints.save(SaveOptions::new("empty").rank(rank, 2).attempt("a"))?.stage()?;
        checkpoints.wait()
    };
    part(0).unwrap();
    assert!(part(1).unwrap_err().to_string().contains("no rank saved a file"));
    assert_eq!(node.load("latest"), bytes_of("whole", 1000));
}
