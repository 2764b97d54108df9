//! What every source must do.

use std::{collections::BTreeMap, fs, sync::Arc};

use futures::future::try_join_all;
use tailcut::{Request, Source};

use crate::{assert_fails, in_version, list, open, part, samples, support::bytes_of};

/// Stores bytes under a key; a key that ends in `/` is a folder.
type Put = Box<dyn Fn(&str, Vec<u8>)>;

struct Subject {
    url: String,
    options: BTreeMap<String, String>,
    put: Put,
    lists: bool,
}

impl Subject {
    fn open(&self, folder: &str) -> Arc<dyn Source> {
        open(&format!("{}/{folder}", self.url), self.options.clone())
    }

    fn put(&self, key: &str, length: usize) -> Vec<u8> {
        (self.put)(key, bytes_of(key, length));
        bytes_of(key, length)
    }

    async fn conforms(self) {
        self.objects_of_any_size_come_back_whole().await;
        self.a_range_gives_exactly_its_bytes_or_an_error().await;
        self.an_overwritten_object_is_changed().await;
        self.odd_names_are_listed_and_read().await;
        self.a_missing_or_wrong_key_is_named().await;
        if self.lists {
            self.folders_and_neighbours_are_not_samples().await;
            self.a_long_listing_has_each_object_once_in_the_version_that_is_read().await;
        } else {
            assert_fails!(list(&*self.open("train")).await, InvalidInput, "key list", "manifest");
        }
    }

    async fn objects_of_any_size_come_back_whole(&self) {
        let source = self.open("sizes");
        for size in [0, 1, 4095, 4096, 4097, 300_000, (9 << 20) + 1] {
            let bytes = self.put(&format!("sizes/{size}"), size);
            let content = source.read(Request::new(size.to_string())).await.unwrap();
            assert!(content.bytes == bytes, "wrong bytes at size {size}");
        }
    }

    async fn a_range_gives_exactly_its_bytes_or_an_error(&self) {
        let (source, bytes) = (self.open("ranges"), self.put("ranges/a", 600_000));
        for range in [100..150, 0..1, 4095..8193, 7..7, 599_999..600_000, 0..600_000, 5..500_001] {
            let content = source.read(part("a", range.clone())).await.unwrap();
            assert!(content.bytes == bytes[range.start as usize..range.end as usize], "{range:?}");
        }
        for range in [599_990..600_001, 600_000..600_001, u64::MAX - 1..u64::MAX] {
            assert_fails!(source.read(part("a", range)).await, Changed, "ranges/a", "ends before");
        }
        let (start, end) = (9, 3);
        assert_fails!(source.read(part("a", start..end)).await, InvalidInput, "ranges/a");
        assert_fails!(source.read(part("a", 0..3 << 30)).await, InvalidInput, "too large");
    }

    async fn an_overwritten_object_is_changed(&self) {
        let (source, old) = (self.open("versions"), self.put("versions/a", 10));
        let version = source.read(Request::new("a")).await.unwrap().version;
        assert_eq!(source.read(in_version("a", &version)).await.unwrap().bytes, old);
        let new = self.put("versions/a", 11);
        assert_fails!(source.read(in_version("a", &version)).await, Changed, "versions/a", "index");
        assert_fails!(source.read(in_version("a", "damaged\n\u{e9}")).await, Changed);
        assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, new);
    }

    async fn odd_names_are_listed_and_read(&self) {
        let mut keys = [
            "a b",
            " edge ",
            "clip#12",
            "100%",
            "%41",
            "a+b",
            "why?",
            "猫/é.jpg",
            "<&>\"'",
            "k=v;*",
        ];
        keys.sort();
        let all = keys.map(|key| self.put(&format!("odd one+é/{key}"), 20));
        let source = self.open("odd one+é");
        for (key, bytes) in keys.into_iter().zip(all) {
            assert_eq!(source.read(Request::new(key)).await.unwrap().bytes, bytes, "{key}");
        }
        if self.lists {
            assert_eq!(samples(&*source).await, keys);
        }
    }

    async fn a_missing_or_wrong_key_is_named(&self) {
        self.put("keys/a/b", 1);
        self.put("outside", 1);
        let source = self.open("keys");
        assert_fails!(source.read(Request::new("gone")).await, NotFound, "keys/gone");
        assert_fails!(source.read(Request::new("a")).await, NotFound, "keys/a");
        assert_fails!(source.read(Request::new("a//b")).await, InvalidInput, "\"//\"");
        for key in ["", "../outside", "/a/b", "a/b/", "a/./b", "a\0", &"a".repeat(70_000)] {
            assert_fails!(source.read(Request::new(key)).await, InvalidInput);
        }
    }

    async fn folders_and_neighbours_are_not_samples(&self) {
        for key in ["train/", "train/sub/", "train/empty/", "train/b"] {
            self.put(key, 0);
        }
        self.put("train/sub/a", 3);
        self.put("train2/c", 3);
        assert_eq!(samples(&*self.open("train")).await, ["b", "sub/a"]);
    }

    async fn a_long_listing_has_each_object_once_in_the_version_that_is_read(&self) {
        let mut keys: Vec<_> = (0..1100).map(|n| format!("{}/{n}", n % 3)).collect();
        keys.sort();
        for key in &keys {
            self.put(&format!("many/{key}"), key.len());
        }
        let source = self.open("many/");
        let objects = list(&*source).await.unwrap();
        assert!(objects.iter().map(|object| &object.key).eq(&keys));
        let some = || objects.iter().step_by(20);
        let contents = try_join_all(some().map(|object| source.read(Request::new(&object.key))));
        for (object, content) in some().zip(contents.await.unwrap()) {
            assert_eq!(content.bytes, bytes_of(&format!("many/{}", object.key), object.key.len()));
            assert_eq!(object.size, content.bytes.len() as u64);
            assert!(!object.version.is_empty() && object.version == content.version);
        }
    }
}

fn folder(root: tempfile::TempDir) -> Subject {
    let url = root.path().to_str().unwrap().to_owned();
    let put = move |key: &str, bytes| {
        let path = root.path().join(key);
        if key.ends_with('/') {
            return fs::create_dir_all(path).unwrap();
        }
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    };
    Subject { url, options: BTreeMap::new(), put: Box::new(put), lists: true }
}

#[tokio::test]
async fn a_folder_on_disk_conforms() {
    folder(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()).conforms().await;
}

/// Before Linux 6.6, tmpfs refuses `O_DIRECT`.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_folder_in_memory_conforms() {
    folder(tempfile::tempdir_in("/dev/shm").unwrap()).conforms().await;
}

#[cfg(feature = "cloud")]
mod cloud {
    use super::Subject;
    use crate::support::{
        hub::Hub,
        minio::Minio,
        programs::{Azurite, google_emulator},
        proxy::{Faults, Proxy},
        store::{Store, Switches},
    };

    fn mock(scheme: &str, switches: Switches) -> Subject {
        let store = Store::start();
        store.change(|old| *old = switches);
        let lists = scheme != "http";
        Subject {
            url: format!(
                "{}bucket",
                if lists { format!("{scheme}://") } else { store.endpoint() + "/" }
            ),
            options: store.variables(),
            put: Box::new(move |key, bytes| store.put(key, bytes)),
            lists,
        }
    }

    #[tokio::test]
    async fn s3_conforms() {
        mock("s3", Switches::default()).conforms().await;
    }

    #[tokio::test]
    async fn gcs_conforms() {
        mock("gs", Switches::default()).conforms().await;
    }

    #[tokio::test]
    #[ignore = "needs Azurite; run scripts/test"]
    async fn azurite_conforms() {
        let azurite = Azurite::start();
        let options = azurite.variables();
        let put = Box::new(move |key: &str, bytes: Vec<u8>| match key.strip_suffix('/') {
            Some(folder) => azurite.put(folder, "x-ms-meta-hdi_isfolder: true\r\n", b""),
            None => azurite.put(key, "", &bytes),
        });
        Subject { url: "az://bucket".into(), options, put, lists: true }.conforms().await;
    }

    /// It has no listing of the XML API, gives no versions and takes no empty object.
    #[tokio::test]
    #[ignore = "needs gcp-storage-emulator; run scripts/test"]
    async fn the_google_emulator_conforms_as_far_as_it_goes() {
        let emulator = google_emulator();
        let mut options = crate::support::variables("");
        options.insert("STORAGE_EMULATOR_HOST".into(), emulator.address.to_string());
        let mut setup = crate::writing::Setup::new(options.clone());
        setup.timeout = std::time::Duration::from_secs(60);
        let uploader = setup.open("gs://bucket");
        let put = Box::new(move |key: &str, bytes: Vec<u8>| {
            tailcut::internal::wait_for(uploader.put(key, bytes.into())).unwrap()
        });
        let subject = Subject { url: "gs://bucket".into(), options, put, lists: false };
        subject.odd_names_are_listed_and_read().await;
        subject.a_missing_or_wrong_key_is_named().await;
        let bytes = subject.put("ranges/a", 600_000);
        let range = subject.open("ranges").read(crate::part("a", 4095..8193)).await.unwrap();
        assert!(range.bytes == bytes[4095..8193] && range.object_size == Some(600_000));
    }

    /// A source there stays at one commit, so it sees no later change.
    #[tokio::test]
    async fn the_hub_conforms() {
        let hub = Hub::start("datasets/");
        hub.repository().page_size = 100;
        let options = hub.variables();
        let put =
            Box::new(move |key: &str, bytes| drop(hub.push("main", [(key.to_owned(), bytes)])));
        let subject = Subject { url: "hf://datasets/owner/name".into(), options, put, lists: true };
        subject.a_range_gives_exactly_its_bytes_or_an_error().await;
        subject.a_missing_or_wrong_key_is_named().await;
        subject.a_long_listing_has_each_object_once_in_the_version_that_is_read().await;
        subject.odd_names_are_listed_and_read().await;
    }

    #[tokio::test]
    async fn a_web_server_conforms() {
        mock("http", Switches::default()).conforms().await;
    }

    #[tokio::test]
    async fn a_store_that_ignores_ranges_and_conditions_conforms() {
        for scheme in ["s3", "http"] {
            let lax = Switches { ignore_range: true, ignore_if_match: true, ..Switches::default() };
            mock(scheme, lax).conforms().await;
        }
    }

    #[tokio::test]
    async fn a_store_with_weak_etags_conforms() {
        for scheme in ["s3", "http"] {
            mock(scheme, Switches { weak_etags: true, ..Switches::default() }).conforms().await;
        }
    }

    #[tokio::test]
    #[ignore = "needs MinIO; run scripts/test"]
    async fn minio_conforms_through_the_proxy() {
        let minio = Minio::start();
        let proxy = Proxy::start(minio.address(), 0, Faults::default());
        let put = Box::new(move |key: &str, bytes| minio.put(key, bytes));
        let subject =
            Subject { url: "s3://bucket".into(), options: proxy.variables(), put, lists: true };
        subject.conforms().await;
    }
}
