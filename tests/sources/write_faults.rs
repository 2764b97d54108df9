//! Writes to object stores that fail, stall, forget or lack a feature.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::try_join_all};
use tailcut::internal::Uploader;

use crate::{
    assert_fails,
    support::{
        SECRET_KEY,
        proxy::{Action, Faults, Proxy, Rule},
        store::{Store, Switches},
    },
    writing::{LARGE, Notes, PART, Setup, interrupted, resume, send, until},
};

struct Rig {
    store: Store,
    proxy: Proxy,
    uploader: Arc<Uploader>,
}

impl Rig {
    fn new(scheme: &str, change: impl FnOnce(&mut Setup)) -> Self {
        let store = Store::start();
        let proxy = Proxy::start(store.address(), 0, Faults::default());
        let mut setup = Setup::new(proxy.variables());
        change(&mut setup);
        Self { store, proxy, uploader: setup.open(&format!("{scheme}://bucket")) }
    }

    fn s3() -> Self {
        Self::new("s3", |_| {})
    }

    async fn send_large(&self) -> Notes {
        let notes = Notes::default();
        send(&self.uploader, "large", &LARGE, &notes).await.unwrap();
        assert!(self.store.get("large").unwrap() == *LARGE);
        notes
    }
}

#[test]
fn a_web_server_is_refused_without_its_password() {
    let opened = Setup::new(Default::default()).try_open("http://me:secret@127.0.0.1:9/run");
    assert!(!assert_fails!(opened, InvalidInput, "can only be read", "s3://").contains("secret"));
}

#[tokio::test]
async fn every_request_outlasts_errors_that_pass_and_only_the_failed_part_goes_again() {
    let rig = Rig::s3();
    let rules = [
        ("POST", "?uploads", Action::Refuse(500, "InternalError")),
        ("PUT", "partNumber=2&", Action::Refuse(503, "SlowDown")),
        ("DELETE", "", Action::Refuse(500, "InternalError")),
        ("GET", "list-type", Action::Refuse(500, "InternalError")),
        ("GET", "large", Action::LoseAnswer),
    ]
    .map(|(method, text, action)| rig.proxy.add(Rule::new(method, text, action).times(2)));
    rig.store.change(|switches| (switches.failed_finishes, switches.damaged_bodies) = (1, 1));
    assert_eq!(rig.send_large().await.uploads(), 1);
    assert_eq!(rig.proxy.writes("PUT", "partNumber"), 3 + 2 + 1);
    assert_eq!(rig.proxy.writes("POST", "uploadId"), 2);
    assert_eq!(rig.uploader.get("large", Some(0..9)).await.unwrap().unwrap(), LARGE[..9]);
    rig.uploader.delete(&["large".into()]).await.unwrap();
    assert_eq!(rig.uploader.list("").await.unwrap(), []);
    assert_eq!(rules.map(|rule| rule.caught()), [2; 5]);
}

#[tokio::test]
async fn a_finish_whose_answer_was_lost_succeeds() {
    for (scheme, method, text) in
        [("s3", "POST", "uploadId"), ("gs", "POST", "uploadId"), ("az", "PUT", "blocklist")]
    {
        let rig = Rig::new(scheme, |_| {});
        rig.proxy.add(Rule::new(method, text, Action::LoseAnswer).times(1));
        let mut stream = rig.uploader.stream("a", Arc::new(Notes::default()));
        stream.write(LARGE.slice(..PART + 1)).await.unwrap();
        stream.finish().await.unwrap();
        assert_eq!(rig.proxy.writes(method, text), 2);
        assert!(rig.store.get("a").unwrap() == LARGE[..PART + 1]);
    }
}

#[tokio::test]
async fn an_expired_upload_starts_over() {
    for scheme in ["s3", "az"] {
        let rig = Rig::new(scheme, |_| {});
        let unfinished = interrupted(&rig.uploader, "a").await;
        rig.store.expire_uploads();
        assert_eq!(resume(&rig.uploader, "a", unfinished).await.uploads(), 2);
        assert!(rig.store.get("a").unwrap() == *LARGE);
    }
}

#[tokio::test]
async fn a_stalled_part_or_put_is_hedged_and_the_late_loser_does_no_harm() {
    let rig = Rig::new("s3", |setup| setup.hedge_budget = 0.05);
    rig.store.change(|switches| switches.page_size = Some(2));
    let stalled = rig.proxy.add(Rule::new("PUT", "partNumber=3&", Action::Delay).times(1));
    let finish = rig.proxy.add(Rule::new("POST", "uploadId", Action::Hold));
    rig.proxy.add(Rule::new("PUT", "small", Action::Hold).times(1));
    let loser = async {
        rig.uploader.put("small", "small".into()).await.unwrap();
        until(|| finish.caught() > 0).await;
        let before = rig.store.requests();
        rig.proxy.lift(&stalled);
        until(|| rig.store.requests() > before).await;
        rig.proxy.lift(&finish);
    };
    let (notes, ()) = tokio::join!(rig.send_large(), loser);
    assert_eq!(notes.uploads(), 1);
}

#[tokio::test]
async fn a_store_that_stays_down_or_silent_times_out_by_name() {
    let rig = Rig::new("s3", |setup| setup.timeout = Duration::from_millis(300));
    rig.proxy.add(Rule::new("", "down", Action::Refuse(500, "InternalError")));
    rig.proxy.add(Rule::new("", "silent", Action::Hold));
    for key in ["down", "silent"] {
        assert_fails!(
            rig.uploader.put(key, "a".into()).await,
            Timeout,
            key,
            "s3://bucket",
            "300ms"
        );
    }
}

#[tokio::test]
async fn a_refusal_is_final_and_shows_no_secret() {
    let rig = Rig::new("s3", |setup| {
        _ = setup.options.insert("AWS_SESSION_TOKEN".into(), "made-up-token".into())
    });
    rig.store.change(|switches| switches.demand = Some("something else".into()));
    let put = assert_fails!(
        rig.uploader.put("a", "a".into()).await,
        PermissionDenied,
        "s3://bucket/a",
        "may write"
    );
    let sent = assert_fails!(
        send(&rig.uploader, "b", &LARGE, &Notes::default()).await,
        PermissionDenied,
        "/b"
    );
    for secret in ["made-up-token", SECRET_KEY, "Signature"] {
        assert!(!put.contains(secret) && !sent.contains(secret));
    }
    assert_eq!(rig.proxy.writes("", ""), 4, "each is tried once more, in case the refusal passes");
}

#[tokio::test]
async fn a_token_that_was_renewed_in_the_profile_is_picked_up() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rig = Rig::new("s3", |setup| {
        let path = file.path().to_str().unwrap();
        let own = [
            ("AWS_ACCESS_KEY_ID", ""),
            ("AWS_SECRET_ACCESS_KEY", ""),
            ("AWS_SHARED_CREDENTIALS_FILE", path),
        ];
        setup.options.extend(own.map(|(name, value)| (name.into(), value.into())));
    });
    for token in ["first", "second"] {
        let profile = format!(
            "[default]\naws_access_key_id=a\naws_secret_access_key=b\naws_session_token={token}\n"
        );
        fs::write(&file, profile).unwrap();
        rig.store.change(|switches| switches.session_token = Some(token.into()));
        assert!(rig.uploader.create(token, token.into()).await.unwrap());
        assert_eq!(rig.store.get(token).unwrap(), token);
    }
}

#[tokio::test]
async fn a_create_keeps_what_is_there_whatever_the_store_makes_of_the_condition() {
    for switches in [
        Switches { ignore_if_none_match: true, ..Switches::default() },
        Switches { reject_if_none_match: true, ..Switches::default() },
        Switches { conflicts: 2, ..Switches::default() },
    ] {
        let rig = Rig::s3();
        rig.store.change(|old| *old = switches);
        assert!(rig.uploader.create("a", "first".into()).await.unwrap());
        assert!(!rig.uploader.create("a", "second".into()).await.unwrap());
        assert_eq!(rig.store.get("a").unwrap(), "first");
    }
}

#[tokio::test]
async fn a_create_loses_to_one_that_came_after_it_had_looked() {
    for scheme in ["s3", "gs", "az"] {
        let rig = Rig::new(scheme, |_| {});
        let held = rig.proxy.add(Rule::new("PUT", "", Action::Hold));
        let rival = async {
            until(|| held.caught() == 1).await;
            rig.store.put("a", "rival");
            rig.proxy.lift(&held);
        };
        assert!(!tokio::join!(rig.uploader.create("a", "mine".into()), rival).0.unwrap());
        assert_eq!(rig.store.get("a").unwrap(), "rival");
    }
}

#[tokio::test]
async fn checksums_can_be_turned_off_and_encryption_is_asked_for() {
    let rig = Rig::s3();
    rig.store.change(|switches| switches.reject_checksums = true);
    assert_fails!(rig.uploader.put("a", "a".into()).await, InvalidInput, "when_required");
    let mut setup = Setup::new(rig.store.variables());
    let own = [
        ("AWS_REQUEST_CHECKSUM_CALCULATION", "WHEN_REQUIRED"),
        ("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms"),
    ];
    setup.options.extend(own.map(|(name, value)| (name.into(), value.into())));
    let uploader = setup.open("s3://bucket");
    for demand in ["x-amz-server-side-encryption: aws:kms", "UNSIGNED-PAYLOAD"] {
        rig.store.change(|switches| switches.demand = Some(demand.into()));
        uploader.put("a", "a".into()).await.unwrap();
    }
}

#[tokio::test]
async fn all_files_share_one_bound_which_is_low_while_samples_wait() {
    let (waiting, asked) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicU64::new(0)));
    let (flag, count) = (waiting.clone(), asked.clone());
    let rig = Rig::new("s3", |setup| {
        setup.reads_are_due = Arc::new(move || {
            count.fetch_add(1, Ordering::SeqCst);
            flag.load(Ordering::SeqCst)
        });
    });
    let (held, notes) = (rig.proxy.add(Rule::new("PUT", "file", Action::Hold)), Notes::default());
    let files = try_join_all(
        (0..40).map(async |nth| send(&rig.uploader, &format!("file{nth}"), b"a", &notes).await),
    );
    let watch = async {
        for limit in [2, 32] {
            until(|| held.caught() >= limit).await;
            // The queue asks each time that it looks for a place.
            let before = asked.load(Ordering::SeqCst);
            until(|| asked.load(Ordering::SeqCst) > before + 3).await;
            assert_eq!(held.caught(), limit);
            rig.uploader.put("record", Bytes::new()).await.unwrap();
            waiting.store(false, Ordering::SeqCst);
        }
        rig.proxy.lift(&held);
    };
    tokio::join!(files, watch).0.unwrap();
    assert_eq!(rig.store.keys().len(), 41);
}

#[tokio::test]
async fn a_stream_waits_when_its_memory_is_full_and_an_interrupted_write_spoils_it() {
    let rig = Rig::s3();
    let held = rig.proxy.add(Rule::new("PUT", "", Action::Hold));
    let mut stream = rig.uploader.stream("a", Arc::new(Notes::default()));
    for _ in 0..10 {
        stream.write(LARGE.slice(..PART)).await.unwrap();
    }
    until(|| held.caught() == 10).await;
    assert!(stream.write("a".into()).now_or_never().is_none());
    assert_fails!(stream.finish().await, Io, "interrupted");
    assert_eq!((rig.store.keys(), rig.store.uploads()), (vec![], vec![]));
}

#[tokio::test]
async fn the_retries_of_uploads_that_all_fail_stay_within_a_budget() {
    let (timeout, began) = (Duration::from_secs(3), std::time::Instant::now());
    let rig = Rig::new("s3", |setup| setup.timeout = timeout);
    rig.proxy.add(Rule::new("", "", Action::Refuse(500, "InternalError")));
    let keys: Vec<_> = (0..32).map(|nth| nth.to_string()).collect();
    let puts = keys.iter().map(|key| rig.uploader.put(key, "a".into()));
    assert!(futures::future::join_all(puts).await.iter().all(Result::is_err));
    // A burst of twenty, a fifth of the requests, and ten a second.
    let allowed = 32 + 20 + 7 + (began.elapsed().as_secs_f64() * 10.0) as u64;
    assert!((33..=allowed).contains(&rig.proxy.writes("", "")), "{}", rig.proxy.writes("", ""));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_upload_that_drains_slowly_from_the_sockets_buffers_does_not_time_out() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    const SIZE: usize = 1536 << 10;
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket
        .set_recv_buffer_size(16 << 10)
        .and_then(|()| socket.bind(([127, 0, 0, 1], 0).into()))
        .unwrap();
    let (endpoint, listener) =
        (format!("http://{}", socket.local_addr().unwrap()), socket.listen(1).unwrap());
    tokio::spawn(async move {
        let (mut client, mut piece, mut count) =
            (listener.accept().await.unwrap().0, vec![0; 8 << 10], 0);
        while count < SIZE {
            let len = client.read(&mut piece).await.unwrap();
            count += piece[..len].iter().filter(|&&byte| byte == 0).count();
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.unwrap();
    });
    let mut setup = Setup::new(crate::support::variables(&endpoint));
    setup.timeout = Duration::from_secs(3);
    setup.open("s3://bucket").put("a", vec![0; SIZE].into()).await.unwrap();
}
