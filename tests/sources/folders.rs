//! What only a file system can hold.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{fs::symlink, net::UnixListener},
    path::Path,
    process::Command,
    sync::Arc,
    time::Duration,
};

use tailcut::{Request, Source};

use crate::{assert_fails, in_version, list, open, samples};

fn folder(path: &Path) -> Arc<dyn Source> {
    open(path.to_str().unwrap(), BTreeMap::new())
}

#[tokio::test]
async fn links_are_followed_and_loops_end() {
    let (root, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let at = |key| root.path().join(key);
    fs::create_dir(at("cats")).unwrap();
    fs::write(at("cats/1"), "cat").unwrap();
    fs::write(other.path().join("1"), "dog").unwrap();
    symlink(other.path(), at("dogs")).unwrap();
    symlink("cats", at("felines")).unwrap();
    symlink("cats/1", at("one")).unwrap();
    symlink("..", at("cats/up")).unwrap();
    symlink(root.path(), other.path().join("back")).unwrap();
    symlink("itself", at("itself")).unwrap();
    let source = folder(root.path());
    assert_eq!(samples(&*source).await, ["cats/1", "dogs/1", "felines/1", "one"]);
    assert_eq!(source.read(Request::new("dogs/1")).await.unwrap().bytes, "dog");
}

#[tokio::test]
async fn what_is_not_a_file_is_reported_as_left_out_and_never_waited_for() {
    let root = tempfile::tempdir().unwrap();
    let at = |key| root.path().join(key);
    assert!(Command::new("mkfifo").arg(at("fifo")).status().unwrap().success());
    let _socket = UnixListener::bind(at("socket")).unwrap();
    symlink("nothing", at("dangling")).unwrap();
    fs::create_dir(at("empty")).unwrap();
    let source = folder(root.path());
    let keys: Vec<_> = list(&*source).await.unwrap().into_iter().map(|object| object.key).collect();
    assert_eq!(keys, ["dangling/", "empty/", "fifo/", "socket/"]);
    assert_fails!(source.read(Request::new("fifo")).await, NotFound, "not a regular file");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_name_that_is_not_utf8_is_left_out() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join(OsStr::from_bytes(b"caf\xe9")), "a").unwrap();
    assert_eq!(list(&*folder(root.path())).await.unwrap()[0].key, "caf\u{fffd}/");
}

#[tokio::test]
async fn a_root_must_be_a_folder_that_exists() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("file"), "a").unwrap();
    assert_fails!(list(&*folder(&root.path().join("gone"))).await, NotFound, "gone");
    assert_fails!(list(&*folder(&root.path().join("file"))).await, InvalidInput, "not a folder");
}

#[tokio::test]
async fn a_file_rewritten_at_the_same_size_is_changed() {
    let root = tempfile::tempdir().unwrap();
    let file = fs::File::create(root.path().join("a")).unwrap();
    let source = folder(root.path());
    let version = list(&*source).await.unwrap().remove(0).version;
    let modified = file.metadata().unwrap().modified().unwrap();
    file.set_modified(modified + Duration::from_micros(1)).unwrap();
    assert_fails!(source.read(in_version("a", &version)).await, Changed);
}

#[tokio::test]
async fn a_file_too_large_for_memory_is_refused_unread() {
    let root = tempfile::tempdir().unwrap();
    fs::File::create(root.path().join("a")).unwrap().set_len(3 << 30).unwrap();
    assert_fails!(folder(root.path()).read(Request::new("a")).await, InvalidInput, "too large");
}
