//! What is particular to writing to a file system.

use std::{
    collections::BTreeMap,
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, future::try_join_all};
use tailcut::internal::Uploader;
use tempfile::TempDir;

use crate::{
    assert_fails, open, samples,
    writing::{LARGE, Notes, Setup, holds, interrupted, keys, send, until},
};

fn folder(change: impl FnOnce(&mut Setup)) -> (TempDir, Arc<Uploader>) {
    let (folder, mut setup) = (tempfile::tempdir().unwrap(), Setup::new(BTreeMap::new()));
    change(&mut setup);
    let uploader = setup.open(folder.path().to_str().unwrap());
    (folder, uploader)
}

fn is_empty(folder: &TempDir) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}

#[tokio::test]
async fn a_leftover_is_no_sample_and_can_be_pruned_down_to_the_root() {
    let (folder, uploader) = folder(|_| {});
    uploader.put("a/b/.tailcut-mine.part", Bytes::new()).await.unwrap();
    interrupted(&uploader, "a/b/large").await;
    assert_eq!(samples(&*open(uploader.name(), BTreeMap::new())).await, ["a/b/.tailcut-mine.part"]);
    let all = keys(&uploader, "a").await;
    assert_eq!(all.len(), 2, "{all:?}");
    uploader.delete(&all).await.unwrap();
    assert!(is_empty(&folder));
}

#[tokio::test]
async fn writers_and_listers_cope_with_folders_that_others_remove() {
    let (_folder, uploader) = folder(|_| {});
    let churn = async |name: u8| {
        let key = format!("a/b/c/{name}");
        for round in 0..15 {
            uploader.put(&key, vec![round].into()).await?;
            assert!(holds(&uploader, &key, &[round]).await);
            assert!(keys(&uploader, "").await.contains(&key));
            uploader.delete(std::slice::from_ref(&key)).await?;
            uploader.list("a").await?;
            uploader.children("a/b").await?;
        }
        Ok::<_, tailcut::Error>(())
    };
    try_join_all((0..3).map(churn)).await.unwrap();
}

#[tokio::test]
async fn a_dropped_write_leaves_nothing() {
    let (folder, uploader) = folder(|setup| setup.rate = Some(1));
    tokio::select! {
        _ = uploader.put("a/b", LARGE.clone()) => panic!("the rate was not kept"),
        () = until(|| fs::read_dir(folder.path().join("a")).is_ok_and(|all| all.count() == 1)) => {}
    }
    until(|| is_empty(&folder)).await;
}

#[tokio::test]
async fn an_abandoned_write_never_undoes_a_later_one() {
    let (_folder, uploader) = folder(|_| {});
    for polls in 0..40 {
        let mut loser = Box::pin(uploader.put("a", "old".into()));
        for _ in 0..polls {
            if (&mut loser).now_or_never().is_some() {
                break;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        drop(loser);
        uploader.put("a", "new".into()).await.unwrap();
        assert!(holds(&uploader, "a", b"new").await);
    }
}

#[tokio::test]
async fn the_rate_limit_covers_every_body_together() {
    let (_folder, uploader) = folder(|setup| setup.rate = Some(1_000_000));
    let (began, bytes, notes) =
        (Instant::now(), LARGE.slice(..150_000), Arc::new(Notes::default()));
    let mut stream = uploader.stream("c", notes.clone());
    stream.write(bytes.clone()).await.unwrap();
    tokio::try_join!(
        uploader.put("a", bytes.clone()),
        send(&uploader, "b", &bytes, &notes),
        stream.finish()
    )
    .unwrap();
    // A slow machine can only make this more true.
    assert!(began.elapsed() >= Duration::from_millis(390));
}

#[tokio::test]
async fn one_writer_may_have_more_streams_open_than_there_is_room_for() {
    let (_folder, uploader) = folder(|_| {});
    let mut streams = Vec::new();
    for nth in 0..11 {
        let mut stream = uploader.stream(&nth.to_string(), Arc::new(Notes::default()));
        stream.write("a".into()).await.unwrap();
        streams.push(stream);
    }
    try_join_all(streams.into_iter().map(|stream| stream.finish())).await.unwrap();
    assert_eq!(keys(&uploader, "").await.len(), 11);
}

#[tokio::test]
async fn a_file_and_a_folder_cannot_share_a_name() {
    let (_folder, uploader) = folder(|_| {});
    uploader.put("a/b", "b".into()).await.unwrap();
    assert_fails!(uploader.put("a", Bytes::new()).await, InvalidInput, "/a:", "same name");
    assert_fails!(uploader.put("a/b/c", Bytes::new()).await, InvalidInput, "/a/b/c", "same name");
    uploader.delete(&["a".into(), "a/b/c".into()]).await.unwrap();
    assert!(holds(&uploader, "a/b", b"b").await);
    let stopped = Setup { rate: Some(0), ..Setup::new(BTreeMap::new()) };
    assert_fails!(stopped.try_open(uploader.name()), InvalidInput, "raise .upload_rate()");
}
