//! What every store that takes writes must do.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures::future::{BoxFuture, try_join_all};
use tailcut::{
    Error, ErrorKind, Result,
    internal::{Children, Journal, Unfinished, Uploader},
};

use crate::{
    assert_fails,
    support::bytes_of,
    writing::{LARGE, Notes, PART, Setup, file_of, holds, interrupted, keys, resume, send},
};

struct Subject {
    uploader: Arc<Uploader>,
    /// Azure cannot be told to drop parts.
    aborts: bool,
}

impl Subject {
    fn new(url: &str, options: BTreeMap<String, String>) -> Self {
        let uploader = Setup::new(options).open(&format!("{url}/not yet/there+é"));
        Self { uploader, aborts: !url.starts_with("az:") }
    }

    async fn conforms(self) {
        self.what_is_absent_is_empty().await;
        self.what_is_put_comes_back_until_it_is_replaced_or_deleted().await;
        self.of_many_creators_one_wins().await;
        self.folders_are_listed_whole_or_by_level().await;
        self.odd_names_work_and_wrong_ones_are_refused().await;
        self.files_and_streams_of_any_size_arrive_whole().await;
        self.an_interrupted_upload_is_unseen_and_sends_only_the_rest().await;
        self.an_upload_that_the_store_has_lost_starts_over().await;
        self.a_failure_on_this_side_publishes_nothing().await;
    }

    async fn put(&self, key: &str) {
        self.uploader.put(key, key.to_owned().into()).await.unwrap();
    }

    async fn what_is_absent_is_empty(&self) {
        assert_eq!(self.uploader.get("a", None).await.unwrap(), None);
        for folder in ["", "a", "a/b/"] {
            assert_eq!(self.uploader.list(folder).await.unwrap(), []);
            assert_eq!(self.uploader.children(folder).await.unwrap(), Children::default());
        }
        self.uploader.delete(&["a".into(), "b/c".into()]).await.unwrap();
    }

    async fn what_is_put_comes_back_until_it_is_replaced_or_deleted(&self) {
        for size in [0, 1, 700_001] {
            let bytes = Bytes::from(bytes_of("put", size));
            self.uploader.put("put/a", bytes.clone()).await.unwrap();
            assert!(holds(&self.uploader, "put/a", &bytes).await, "{size}");
        }
        let range = self.uploader.get("put/a", Some(100..150)).await.unwrap().unwrap();
        assert_eq!(range, bytes_of("put", 150)[100..]);
        self.uploader.delete(&["put/a".into()]).await.unwrap();
        assert_eq!(self.uploader.get("put/a", None).await.unwrap(), None);
        assert_eq!(self.uploader.children("").await.unwrap(), Children::default());
    }

    async fn of_many_creators_one_wins(&self) {
        let create = |nth: u8| self.uploader.create("create/a", vec![nth; 100].into());
        let made = try_join_all((0..8).map(create)).await.unwrap();
        let winners: Vec<u8> = (0..8).filter(|&nth| made[usize::from(nth)]).collect();
        assert_eq!(winners.len(), 1, "{made:?}");
        assert!(!create(9).await.unwrap());
        assert!(holds(&self.uploader, "create/a", &[winners[0]; 100]).await);
        assert_eq!(keys(&self.uploader, "create").await, ["create/a"]);
    }

    async fn folders_are_listed_whole_or_by_level(&self) {
        let all = ["run/a", "run/b/1", "run/b/2", "run/b/deep/3", "run/c/1", "run/d", "run/e/1"];
        try_join_all(all.map(|key| self.uploader.put(key, key.into()))).await.unwrap();
        self.put("run2/a").await;
        assert_eq!(keys(&self.uploader, "run").await, all);
        assert_eq!(keys(&self.uploader, "run/b/").await, all[1..4]);
        assert_eq!(self.uploader.list("run/a").await.unwrap(), []);
        let Children { folders, objects } = self.uploader.children("run").await.unwrap();
        assert_eq!(folders, ["b", "c", "e"]);
        let objects: Vec<_> = objects.iter().map(|object| (&*object.key, object.size)).collect();
        assert_eq!(objects, [("a", 5), ("d", 5)]);

        self.uploader.delete(&keys(&self.uploader, "run/b").await).await.unwrap();
        assert_eq!(self.uploader.children("run").await.unwrap().folders, ["c", "e"]);
        assert_eq!(self.uploader.children("").await.unwrap().folders, ["create", "run", "run2"]);
    }

    async fn odd_names_work_and_wrong_ones_are_refused(&self) {
        let long = "n".repeat(255);
        let names =
            [" edge ", "clip#12", "100%", "%41", "a+b", "why?", "猫", "<&>\"'", "k=v;*", &long];
        for name in names {
            let key = format!("odd/{name}/{name}");
            self.put(&key).await;
            assert!(holds(&self.uploader, &key, key.as_bytes()).await, "{key}");
            assert_eq!(keys(&self.uploader, &format!("odd/{name}")).await, [key]);
        }
        let mut names = names.to_vec();
        names.sort_unstable();
        assert_eq!(self.uploader.children("odd").await.unwrap().folders, names);
        self.uploader.delete(&keys(&self.uploader, "odd").await).await.unwrap();
        assert_eq!(self.uploader.list("odd").await.unwrap(), []);

        for key in ["", "../outside", "/a", "a/", "a//b", "a/./b", "a\0", &"a".repeat(70_000)] {
            assert_fails!(self.uploader.put(key, Bytes::new()).await, InvalidInput, "plain path");
            assert_fails!(self.uploader.delete(&[key.into()]).await, InvalidInput, "plain path");
        }
        assert_fails!(self.uploader.list("..").await, InvalidInput, "plain path");
    }

    async fn files_and_streams_of_any_size_arrive_whole(&self) {
        for (size, parts) in [(0, 0), (600_000, 0), (PART, 0), (LARGE.len(), 3)] {
            let (bytes, notes) = (LARGE.slice(..size), Notes::default());
            send(&self.uploader, "sizes/a file&", &bytes, &notes).await.unwrap();
            assert!(holds(&self.uploader, "sizes/a file&", &bytes).await, "{size}");
            assert_eq!(notes.parts().len(), parts);

            let mut stream = self.uploader.stream("sizes/stream", Arc::new(Notes::default()));
            for piece in bytes.chunks(333_333) {
                stream.write(bytes.slice_ref(piece)).await.unwrap();
            }
            stream.finish().await.unwrap();
            assert!(holds(&self.uploader, "sizes/stream", &bytes).await, "{size}");
        }
        assert_eq!(keys(&self.uploader, "sizes").await, ["sizes/a file&", "sizes/stream"]);
    }

    async fn an_interrupted_upload_is_unseen_and_sends_only_the_rest(&self) {
        self.put("resumed").await;
        let mut unfinished = interrupted(&self.uploader, "resumed").await;
        assert!(holds(&self.uploader, "resumed", b"resumed").await);
        let notes = resume(&self.uploader, "resumed", unfinished.clone()).await;
        assert_eq!((notes.uploads(), notes.parts()), (1, vec![1, 2]));
        assert!(holds(&self.uploader, "resumed", &LARGE).await);

        // As after a kill between the store's last answer and the journal's note of it.
        unfinished.parts.extend(notes.last().unwrap().parts);
        let notes = resume(&self.uploader, "resumed", unfinished.clone()).await;
        assert_eq!((notes.uploads(), notes.parts()), (1, vec![]));
        self.uploader.abort("resumed", &unfinished.upload).await.unwrap();
        assert!(holds(&self.uploader, "resumed", &LARGE).await);
    }

    async fn an_upload_that_the_store_has_lost_starts_over(&self) {
        let mut unfinished = interrupted(&self.uploader, "lost").await;
        // An older object of the same size must not pass for this upload's.
        self.uploader.put("lost", vec![0; LARGE.len()].into()).await.unwrap();
        for upload in [&unfinished.upload, &unfinished.upload, "", "../../lost", &"0".repeat(32)] {
            self.uploader.abort("lost", upload).await.unwrap();
        }
        assert!(self.uploader.get("lost", Some(0..1)).await.unwrap().is_some());
        let tag = unfinished.parts[0].1.clone();
        unfinished.parts.extend([1, 2, 7].map(|number| (number, tag.clone())));
        let notes = resume(&self.uploader, "lost", unfinished).await;
        assert_eq!((notes.uploads(), notes.parts()), (2, vec![0, 1, 2]));
        assert!(holds(&self.uploader, "lost", &LARGE).await);

        let damaged = Unfinished { upload: "../damaged".into(), parts: Vec::new() };
        assert_eq!(resume(&self.uploader, "lost", damaged).await.uploads(), 2);
    }

    async fn a_failure_on_this_side_publishes_nothing(&self) {
        struct Full;
        impl Journal for Full {
            fn begun<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<()>> {
                Box::pin(async { Err(Error::new(ErrorKind::Io, "the journal is full")) })
            }
            fn sent(&self, _: u32, _: &str) {
                panic!("a part was sent that no journal knows of");
            }
        }
        let (uploader, size) = (&self.uploader, LARGE.len() as u64);
        assert_fails!(
            uploader.send("no/a", file_of(&[]), size, None, Arc::new(Full)).await,
            Io,
            "journal"
        );
        let sent = uploader.send("no/b", file_of(&[]), u64::MAX, None, Arc::new(Full)).await;
        assert_fails!(sent, InvalidInput, "no/b", "at most");
        assert_eq!(uploader.list("no").await.unwrap(), []);
        let sent =
            uploader.send("no/c", file_of(&LARGE[..700_000]), 700_001, None, Arc::new(Full)).await;
        assert_fails!(sent, Io, "no/c", "shorter");
        assert_eq!(uploader.get("no/c", None).await.unwrap(), None);

        let notes = Arc::new(Notes::default());
        let mut stream = uploader.stream("no/d", notes.clone());
        stream.write(LARGE.slice(..PART + 1)).await.unwrap();
        crate::writing::until(|| notes.parts() == [0]).await;
        stream.abort().await;
        assert_eq!(uploader.get("no/d", None).await.unwrap(), None);
        let uploads = resume(uploader, "no/d", notes.last().unwrap()).await.uploads();
        assert_eq!(uploads, if self.aborts { 2 } else { 1 });
    }
}

#[tokio::test]
async fn a_folder_conforms() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    Subject::new(folder.path().to_str().unwrap(), BTreeMap::new()).conforms().await;
}

#[cfg(feature = "cloud")]
mod cloud {
    use super::Subject;
    use crate::{
        assert_fails,
        support::{minio::Minio, programs::Azurite, store::Store},
        writing::Setup,
    };

    async fn mock(scheme: &str) {
        let store = Store::start();
        store.change(|switches| switches.page_size = Some(2));
        Subject::new(&format!("{scheme}://bucket"), store.variables()).conforms().await;
        assert_eq!(store.uploads(), [""; 0]);
    }

    #[tokio::test]
    async fn s3_conforms() {
        mock("s3").await;
    }

    #[tokio::test]
    async fn gcs_conforms() {
        mock("gs").await;
    }

    #[tokio::test]
    #[ignore = "needs Azurite; run scripts/test"]
    async fn azurite_conforms() {
        let azurite = Azurite::start();
        Subject::new("az://bucket", azurite.variables()).conforms().await;
    }

    #[tokio::test]
    #[ignore = "needs MinIO; run scripts/test"]
    async fn minio_conforms() {
        let minio = Minio::start();
        Subject::new("s3://bucket", minio.variables()).conforms().await;
        let absent = Setup::new(minio.variables()).open("s3://absent/run");
        assert_fails!(absent.children("").await, NotFound, "s3://absent/run", "bucket");
        assert_fails!(absent.put("a", "a".into()).await, NotFound, "s3://absent/run/a", "bucket");
    }
}
