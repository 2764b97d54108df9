//! Stores that fail, and what each failure is called.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use tailcut::{Request, Source};
use tokio::time::timeout;

use crate::{
    assert_fails, in_version, list, open, part, samples,
    support::{
        bytes_of,
        proxy::{Action, Attempts, Faults, Proxy, Rule, millis},
        store::{Canned, Store},
        variables,
    },
};

fn behind_proxy(faults: Faults) -> (Store, Proxy, Arc<dyn Source>) {
    let store = Store::start();
    store.put("train/a", bytes_of("a", 1000));
    let proxy = Proxy::start(store.address(), 1, faults);
    let source = open("s3://bucket/train", proxy.variables());
    (store, proxy, source)
}

/// A web server that gives one answer; `head` has the status and any headers.
fn canned(head: &str, body: &str) -> (Canned, Arc<dyn Source>) {
    let server = Canned::start(format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n{body}"));
    let source = open(&server.endpoint(), variables(&server.endpoint()));
    (server, source)
}

#[tokio::test]
async fn a_failed_read_is_one_request_and_says_whether_to_retry() {
    let (_store, proxy, source) = behind_proxy(Faults { throttle_share: 1.0, ..Faults::default() });
    assert_fails!(source.read(Request::new("a")).await, Throttled, "s3://bucket/train/a", "503");
    proxy.set(Faults { refuse_bodies: true, ..Faults::default() });
    assert_fails!(source.read(Request::new("a")).await, Unavailable, "train/a", "500");
    proxy.set(Faults { cut_share: 1.0, ..Faults::default() });
    assert_fails!(source.read(Request::new("a")).await, Unavailable, "train/a");
    assert_eq!((proxy.gets(), proxy.gets_of("train/a")), (3, 3));
}

#[tokio::test]
async fn a_server_that_hangs_up_or_speaks_no_http_is_unavailable() {
    for answer in ["", "SSH-2.0\r\n\r\n"] {
        let server = Canned::start(answer);
        let source = open("s3://bucket", variables(&server.endpoint()));
        assert_fails!(source.read(Request::new("a")).await, Unavailable, &server.endpoint());
    }
}

#[tokio::test]
async fn a_second_read_gets_past_one_that_went_silent() {
    let faults = Faults { silent_after_half: Attempts::First, ..Faults::default() };
    let (_store, proxy, source) = behind_proxy(faults);
    let mut first = source.read(Request::new("a"));
    while proxy.gets() == 0 {
        assert!(timeout(Duration::from_millis(20), &mut first).await.is_err());
    }
    assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, bytes_of("a", 1000));
    assert!(timeout(Duration::from_millis(20), first).await.is_err());
}

#[tokio::test]
async fn hundreds_of_reads_wait_together_for_a_silent_store() {
    let drip = Some(Duration::from_millis(60));
    let faults = Faults { silent: true, latency: millis(5..10), drip, ..Faults::default() };
    let (_store, proxy, source) = behind_proxy(faults);
    let reads = try_join_all((0..600).map(|_| source.read(Request::new("a"))));
    let release = async {
        while proxy.gets() < 600 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        proxy.change(|faults| faults.silent = false);
        Ok(())
    };
    let both = timeout(Duration::from_secs(60), async { tokio::try_join!(reads, release) });
    let (contents, ()) = both.await.unwrap().unwrap();
    assert!(contents.iter().all(|content| content.bytes == bytes_of("a", 1000)));
}

#[tokio::test]
async fn a_failed_page_is_asked_for_again_without_starting_over() {
    let faults = Faults { fail_every_nth_listing: Some(2), ..Faults::default() };
    let (store, proxy, source) = behind_proxy(faults);
    store.put("train/b", "");
    store.put("train/c", "");
    store.change(|switches| switches.page_size = Some(1));
    assert_eq!(samples(&*source).await, ["a", "b", "c"]);
    assert_eq!(proxy.listings(), 5);
    proxy.add(Rule::new("GET", "list-type", Action::Refuse(500, "InternalError")));
    assert_fails!(list(&*source).await, Unavailable, "s3://bucket/train");
}

#[tokio::test]
async fn a_key_that_could_not_be_read_fails_the_listing_by_name() {
    let (store, _proxy, source) = behind_proxy(Faults::default());
    store.put("train/x//y", "");
    assert_fails!(list(&*source).await, InvalidInput, "train/x//y", "rename");
}

#[tokio::test]
async fn a_missing_bucket_is_told_from_a_missing_key() {
    let store = Store::start();
    let other = open("s3://other/train", store.variables());
    assert_fails!(list(&*other).await, NotFound, "s3://other", "bucket does not exist");
    assert_fails!(other.read(Request::new("a")).await, NotFound, "bucket does not exist");
}

#[tokio::test]
async fn an_answer_with_other_bytes_than_were_asked_for_is_an_error() {
    for head in [
        "206 -\r\nContent-Length: 4\r\nContent-Range: bytes 0-3/10",
        "206 -\r\nContent-Length: 4\r\nContent-Range: bytes 3-6/10",
        "206 -\r\nContent-Length: 4\r\nContent-Range: bytes 2-9/10",
        "206 -\r\nContent-Length: 4\r\nContent-Range: bytes 5-2/10",
        "206 -\r\nContent-Length: 4\r\nContent-Range: bytes 0-18446744073709551615/*",
        "206 -\r\nContent-Length: 4",
    ] {
        let (_server, source) = canned(head, "abcd");
        assert_fails!(source.read(part("a", 2..6)).await, Corrupt);
        assert_fails!(source.read(Request::new("a")).await, Corrupt);
    }
    let (_server, source) = canned("206 -\r\nContent-Range: bytes 2-5/10", "cd");
    assert_fails!(source.read(part("a", 2..6)).await, Unavailable, "ended early");
}

#[tokio::test]
async fn a_body_is_taken_only_if_its_end_is_certain() {
    let (_server, source) = canned("200 -\r\nTransfer-Encoding: chunked", "2\r\nab\r\n0\r\n\r\n");
    assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, "ab");
    let (_server, source) = canned("200 -\r\nTransfer-Encoding: chunked", "2\r\nab\r\n");
    assert_fails!(source.read(Request::new("a")).await, Unavailable);
    let (_server, source) = canned("200 -", "ab");
    assert_fails!(source.read(Request::new("a")).await, Corrupt, "Content-Length");
    let (_server, source) = canned("200 -\r\nContent-Length: 9999999999", "ab");
    assert_fails!(source.read(Request::new("a")).await, InvalidInput, "too large");
}

#[tokio::test]
async fn a_date_is_the_version_where_a_web_server_has_no_etag() {
    let on =
        |day| canned(&format!("200 -\r\nContent-Length: 1\r\nLast-Modified: {day} Jan 2026"), "a");
    let ((_old_server, old), (_new_server, new)) = (on(1), on(2));
    let version = old.read(Request::new("a")).await.unwrap().version;
    assert_eq!(old.read(in_version("a", &version)).await.unwrap().bytes, "a");
    assert_fails!(new.read(in_version("a", &version)).await, Changed);
}

#[tokio::test]
async fn redirects_are_followed_but_not_for_ever() {
    let store = Store::start();
    store.put("moved", "here");
    let (_server, source) =
        canned(&format!("302 -\r\nLocation: {}/bucket/moved", store.endpoint()), "");
    assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, "here");
    let (_server, source) = canned("302 -\r\nLocation: /again", "");
    assert_fails!(source.read(Request::new("a")).await, InvalidInput, "redirects");
}
