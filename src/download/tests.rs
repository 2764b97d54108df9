//! Downloading files whose sums are known, from a folder.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use tempfile::TempDir;

use crate::{
    Cache, ErrorKind, FetchOptions, Fetched, Result,
    download::{BLOCK, Download, Scratch, WantedFile},
    source::Location,
    sys::{block_on, spawn},
};

const MIB: u64 = 1 << 20;

struct Node {
    cache: Cache,
    store: Location,
    home: TempDir,
}

fn content(key: &str, size: u64) -> Vec<u8> {
    let mut bytes = vec![0; size as usize];
    blake3::Hasher::new().update(key.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

impl Node {
    fn new(capacity: u64) -> Self {
        let home = TempDir::new().unwrap();
        fs::create_dir(home.path().join("store")).unwrap();
        let store = Location::parse(home.path().join("store").to_str().unwrap()).unwrap();
        let cache = Cache::builder(home.path().join("cache")).capacity(capacity).open();
        Self { cache: block_on(cache).unwrap(), store, home }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn upload(&self, key: &str, path: &str, size: u64) -> WantedFile {
        let bytes = content(key, size);
        fs::write(self.path("store").join(key), &bytes).unwrap();
        let blake3 = Some(blake3::hash(&bytes).into());
        WantedFile { key: key.into(), path: path.into(), size, blake3, ..WantedFile::default() }
    }

    fn three(&self) -> Vec<WantedFile> {
        vec![
            self.upload("a", "deep/er/weights", 2 * BLOCK + 5),
            self.upload("b", "config", 100),
            self.upload("c", "empty", 0),
        ]
    }

    fn download(&self, files: &[WantedFile]) -> Result<Fetched> {
        self.fetch(&self.cache, files, FetchOptions::default().preload(true))
    }

    fn fetch(&self, cache: &Cache, files: &[WantedFile], how: FetchOptions) -> Result<Fetched> {
        block_on(spawn(self.prepare(cache, files, how)?.fetch()))
    }

    fn download_into(&self, files: &[WantedFile]) -> Result<Arc<Scratch>> {
        let scratch = block_on(Scratch::within(&self.path("out")))?;
        let download = self.prepare(&self.cache, files, FetchOptions::default())?;
        block_on(spawn(async move { download.copy_to(&scratch).await.map(|()| scratch) }))
    }

    fn prepare(
        &self,
        cache: &Cache,
        files: &[WantedFile],
        how: FetchOptions,
    ) -> Result<Arc<Download>> {
        let (cache, store, files) = (cache.clone(), self.store.clone(), files.to_vec());
        block_on(spawn(
            async move { Download::new(&cache, &store, "model", files, None, how).await },
        ))
    }
}

#[track_caller]
fn assert_holds(folder: impl AsRef<Path>, files: &[WantedFile]) {
    for file in files {
        let bytes = fs::read(folder.as_ref().join(&file.path)).unwrap();
        assert!(bytes == content(&file.key, file.size), "{}", file.path);
    }
}

/// Overwrites the start of a file that is read-only.
fn scribble(path: &Path) -> fs::File {
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    let mut file = fs::File::options().write(true).open(path).unwrap();
    std::io::Write::write_all(&mut file, &[0; 64]).unwrap();
    file
}

#[test]
fn files_come_once_however_many_threads_ask() {
    let node = Node::new(32 * MIB);
    let files = node.three();
    let copies: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..8).map(|_| scope.spawn(|| node.download(&files).unwrap())).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(copies.iter().map(Fetched::downloaded).sum::<u64>(), 2 * BLOCK + 105);
    assert!(copies.iter().all(|copy| copy.path() == copies[0].path()));
    assert_eq!((copies[0].files(), copies[0].bytes()), (3, 2 * BLOCK + 105));
    assert_holds(&copies[0], &files);
    assert!(copies[0].path().join("config").metadata().unwrap().permissions().readonly());

    assert_eq!(block_on(node.cache.evict_all()).unwrap(), 0);
    assert_holds(&copies[0], &files);
    drop(copies);
    fs::remove_dir_all(node.path("store")).unwrap();
    assert_eq!(node.download(&files[1..]).unwrap().downloaded(), 0, "a part of what is there");
    assert!(block_on(node.cache.evict("model")).unwrap() > 2 * BLOCK);
}

#[test]
fn progress_rises_to_the_whole() {
    let node = Node::new(32 * MIB);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noting = seen.clone();
    let options =
        FetchOptions::default().on_progress(move |a, b| noting.lock().unwrap().push((a, b)));
    node.fetch(&node.cache, &node.three(), options).unwrap();
    let seen = seen.lock().unwrap();
    assert!(seen.len() > 3 && seen.is_sorted());
    assert_eq!(seen.last(), Some(&(2 * BLOCK + 105, 2 * BLOCK + 105)));
}

#[test]
fn a_damaged_or_missing_object_is_named_and_nothing_is_kept() {
    let node = Node::new(32 * MIB);
    let long = |size| Some(content("a", size));
    let cases = [
        ("a", Some(vec![0; 2 * BLOCK as usize + 5]), ErrorKind::Corrupt),
        ("a", long(2 * BLOCK), ErrorKind::Corrupt),
        ("a", long(2 * BLOCK + 6), ErrorKind::Corrupt),
        ("c", long(1), ErrorKind::Corrupt),
        ("b", None, ErrorKind::NotFound),
        ("c", None, ErrorKind::NotFound),
    ];
    for (key, bytes, kind) in cases {
        let (files, object) = (node.three(), node.path("store").join(key));
        bytes.map_or_else(|| fs::remove_file(&object), |bytes| fs::write(&object, bytes)).unwrap();
        let error = node.download(&files).unwrap_err();
        assert!(error.kind() == kind && error.to_string().starts_with(key), "{error}");
        assert_eq!(node.download_into(&files).err().unwrap().kind(), kind);
    }
    let files = node.three();
    assert_holds(node.download(&files).unwrap(), &files);
}

#[test]
fn a_copy_that_was_changed_cut_or_deleted_is_fetched_again() {
    let node = Node::new(32 * MIB);
    let mut files = node.three();
    files[1].blake3 = None;
    let in_use = node.download(&files).unwrap();
    let config = in_use.path().join("config");
    let harms: [&dyn Fn(); 3] =
        [&|| drop(scribble(&config)), &|| scribble(&config).set_len(99).unwrap(), &|| {
            fs::remove_file(&config).unwrap()
        }];
    for harm in harms {
        harm();
        assert_eq!(node.download(&files).unwrap().downloaded(), 100);
        assert_holds(&in_use, &files);
    }
    fs::write(in_use.path().with_file_name("contents.json"), "{").unwrap();
    assert_holds(node.download(&files).unwrap(), &files);
}

#[test]
fn a_file_that_changes_and_keeps_its_size_and_time_is_fetched_again() {
    let node = Node::new(32 * MIB);
    let mut files = node.three();
    files[1].blake3 = None;
    for lost in &files[..2] {
        let folder = node.download(&files).unwrap().path().to_owned();
        let path = folder.join(&lost.path);
        let time = path.metadata().unwrap().modified().unwrap();
        scribble(&path).set_modified(time).unwrap();
        assert_eq!(node.download(&files).unwrap().downloaded(), lost.size);
        assert_holds(folder, &files);
    }
}

#[test]
fn a_sound_local_copy_spares_the_store() {
    let node = Node::new(32 * MIB);
    let mut files = node.three();
    let staged = node
        .cache
        .tier()
        .unwrap()
        .stage(&format!("checkpoint-{0}-{0}-{0}", "0".repeat(16)))
        .unwrap();
    let places = [staged.path().join("a"), node.path("mine"), node.path("absent")];
    fs::write(&places[0], content("a", files[0].size)).unwrap();
    fs::write(&places[1], content("b", 100)).unwrap();
    files.push(node.upload("d", "other", 100));
    for (file, place) in files.iter_mut().zip(places.iter().chain([&places[1]])) {
        file.local = Some(place.clone());
    }
    let copy = node.download(&files).unwrap();
    assert_eq!(copy.downloaded(), 100);
    assert_holds(&copy, &files);
    assert_eq!(places[1].metadata().unwrap().nlink(), 1);
}

#[test]
fn a_users_folder_gets_exactly_the_files_whether_or_not_they_fit() {
    for capacity in [32 * MIB, MIB, 0] {
        let node = Node::new(capacity);
        let files = node.three();
        let scratch = node.download_into(&files).and_then(|_| node.download_into(&files)).unwrap();
        let out = scratch.files();
        assert_holds(&out, &files);
        assert_eq!(fs::read_dir(&out).unwrap().count(), 3);
        let found = out.join("config").metadata().unwrap();
        assert!(found.nlink() == 1 && !found.permissions().readonly());
        let kept = block_on(node.cache.status()).map_or(0, |status| status.bundles.len());
        assert_eq!(kept, usize::from(capacity > MIB));
    }
}

#[test]
fn what_the_cache_cannot_hold_goes_to_a_folder_that_ends_with_its_handle() {
    for capacity in [MIB, 0] {
        let node = Node::new(capacity);
        let files = node.three();
        let copy = node.download(&files).unwrap();
        assert_holds(&copy, &files);
        let path = copy.path().to_owned();
        drop(copy);
        assert!(!path.exists());
    }
}

#[test]
fn paths_that_lead_out_or_clash_are_refused() {
    let node = Node::new(32 * MIB);
    let long = "x".repeat(256);
    for path in ["../up", "/root", "a/../../up", "", "a//b", "./a", "one", "one/two", "a\0", &long]
    {
        let files = [node.upload("a", "one", 1), node.upload("b", path, 1)];
        assert_eq!(node.download(&files).unwrap_err().kind(), ErrorKind::Corrupt, "{path}");
        assert!(node.download_into(&files).is_err());
    }
}

#[test]
#[cfg(feature = "group")]
#[ignore = "needs Valkey; run scripts/test"]
fn a_file_that_the_group_has_wrong_comes_again_from_the_store_alone() {
    let (node, valkey) = (Node::new(32 * MIB), crate::valkey::Valkey::start(""));
    let files = [node.upload("a", "weights", BLOCK + 5)];
    let download = |folder: &str| {
        let cache = Cache::builder(node.path(folder)).group(valkey.url()).hedge_budget(0.0);
        let cache = block_on(cache.capacity(32 * MIB).open()).unwrap();
        let fetched = node.fetch(&cache, &files, FetchOptions::default());
        fetched.iter().for_each(|copy| assert_holds(copy, &files));
        block_on(cache.close());
        fetched.map(|copy| (copy.group_bytes(), copy.downloaded())).map_err(|error| error.kind())
    };
    scribble(&node.path("store/a"));
    assert_eq!(download("first"), Err(ErrorKind::Corrupt));
    node.upload("a", "weights", BLOCK + 5);
    assert_eq!(download("second"), Ok((BLOCK + 5, BLOCK + 5)));
    assert_eq!(download("third"), Ok((BLOCK + 5, 0)));
}

#[test]
fn copies_in_a_mirror_need_no_record_and_those_that_fail_their_sum_come_from_the_primary() {
    let node = Node::new(32 * MIB);
    let (files, mirror) = (node.three(), node.path("mirror"));
    fs::create_dir(&mirror).unwrap();
    fs::write(mirror.join("a"), vec![1; files[0].size as usize]).unwrap();
    fs::rename(node.path("store/b"), mirror.join("b")).unwrap();
    let options = FetchOptions::default().mirror(mirror);
    let fetched = node.fetch(&node.cache, &files, options);
    assert_holds(fetched.unwrap(), &files);
}
