//! Regions, addressing, certificates, redirects and rate limits.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use tailcut::Request;

use crate::{
    assert_fails, list, open, part, samples,
    support::{
        certificates::{Certificates, openssl},
        programs::Program,
        service::{Reply, Service, ranged},
        store::Store,
        variables,
    },
    writing::Setup,
};

#[tokio::test]
async fn a_redirect_to_the_buckets_region_is_followed_once_for_all_requests() {
    let store = Store::start();
    store.put("a", "bytes");
    store.change(|switches| switches.region = Some("eu-north-1".into()));
    let source = open("s3://bucket", store.variables());
    for _ in 0..3 {
        assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, "bytes");
    }
    assert_eq!(store.requests(), 4);
    assert_eq!(samples(&*open("s3://bucket", store.variables())).await, ["a"]);
    assert!(
        Setup::new(store.variables()).open("s3://bucket").create("b", "more".into()).await.unwrap()
    );

    let endless = Service::start(|_| Reply::new(301, "").with("x-amz-bucket-region", "eu-north-1"));
    let source = open("s3://bucket", variables(&endless.endpoint()));
    assert_fails!(source.read(Request::new("a")).await, InvalidInput, "AWS_REGION=eu-north-1");
    assert_eq!(endless.asked(""), 2);
}

#[tokio::test]
async fn a_profile_chooses_virtual_hosts_and_a_bundle_which_may_be_the_servers_own_certificate() {
    let (certificates, strangers) = (Certificates::of_localhost(), Certificates::of_localhost());
    let [certificate, key] = ["ca.pem", "ca-key.pem"].map(|name| certificates.path(name));
    let server = Program::start(certificates.host, |address| {
        openssl(&format!("s_server -HTTP -accept {address} -cert {certificate} -key {key}"))
    });
    fs::create_dir(server.folder.path().join("bucket")).unwrap();
    let answer = "HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nbytes";
    fs::write(server.folder.path().join("bucket/a"), answer).unwrap();
    let config = server.folder.path().join("config");
    let read = async |endpoint: &str, settings: &str| {
        fs::write(&config, format!("[default]\n{settings}")).unwrap();
        let mut options = variables(endpoint);
        options.insert("AWS_CONFIG_FILE".into(), config.to_str().unwrap().into());
        open("s3://bucket", options).read(Request::new("a")).await
    };
    let (named, bundle) = (
        format!("https://localhost:{}", server.address.port()),
        format!("ca_bundle = {certificate}"),
    );
    assert_eq!(read(&named, &bundle).await.unwrap().bytes, "bytes");
    assert_fails!(
        read(&format!("https://{}", server.address), &bundle).await,
        InvalidInput,
        "certificate"
    );
    assert_fails!(
        read(&named, &format!("ca_bundle = {}", strangers.path("ca.pem"))).await,
        InvalidInput,
        "certificate"
    );

    let plain = Service::start(|_| Reply::new(200, "bytes"));
    let endpoint = plain.endpoint().replace("127.0.0.1", "localhost");
    read(&endpoint, "s3 =\n  addressing_style = virtual").await.unwrap();
    assert_eq!((plain.asked("GET /a "), plain.asked("host: bucket.localhost:")), (1, 1));
}

#[tokio::test]
async fn a_redirect_is_resolved_once_for_all_ranges_and_again_when_it_has_expired() {
    let signature = Arc::new(AtomicU32::new(0));
    let (wanted, given) = (signature.clone(), signature.clone());
    let content = Service::start(move |request| match request.query("sig") {
        Some(sig) if sig == wanted.load(Ordering::SeqCst).to_string() => {
            ranged(request, b"0123456789").with("ETag", "\"a\"")
        }
        _ => Reply::new(403, ""),
    });
    let to = content.endpoint();
    let front = Service::start(move |_| {
        Reply::new(302, "")
            .with("Location", format!("{to}/a.bin?sig={}", given.load(Ordering::SeqCst)))
    });
    let source = open(&front.endpoint().replace("://", "://me:hunter2@"), Default::default());
    source.read(part("a.bin", 0..1)).await.unwrap();
    for resolved in [1, 2] {
        let parts =
            try_join_all((0..10).map(|at| source.read(part("a.bin", at..at + 1)))).await.unwrap();
        assert_eq!(parts.iter().map(|it| it.bytes[0]).collect::<Vec<_>>(), b"0123456789");
        assert_eq!(front.asked("authorization: Basic"), resolved);
        signature.fetch_add(1, Ordering::SeqCst);
    }
    assert_eq!(content.asked("authorization"), 0);
}

#[tokio::test]
async fn no_request_comes_before_the_time_that_a_store_has_asked_for() {
    for (status, header, value) in [
        (503, "Retry-After", "2"),
        (429, "Retry-After", "2"),
        (429, "RateLimit", "\"all\";r=0;t=2"),
    ] {
        let mut first = None;
        let store =
            Service::start(move |_| match first.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < Duration::from_secs(2) => {
                    Reply::new(status, "").with(header, value)
                }
                _ => Reply::new(200, "<ListBucketResult/>"),
            });
        let options = variables(&store.endpoint());
        match header {
            "RateLimit" => {
                Setup::new(options).open("s3://bucket").put("a", "a".into()).await.unwrap()
            }
            _ => assert_eq!(list(&*open("s3://bucket", options)).await.unwrap(), []),
        }
        assert_eq!(store.asked(""), 2, "{status} {header}");
    }
}

#[tokio::test]
async fn a_quota_that_is_used_up_holds_back_other_requests_too() {
    let server =
        Service::start(|_| Reply::new(200, "bytes").with("RateLimit", "\"all\";r=0;t=300"));
    let source = open(&server.endpoint(), Default::default());
    source.read(Request::new("a")).await.unwrap();
    assert_fails!(source.read(Request::new("b")).await, Throttled, "rate limit", "300 s");
    assert_eq!(server.asked(""), 1);
}

#[tokio::test]
async fn a_listing_outlasts_many_seconds_of_503() {
    let began = Instant::now();
    let store = Service::start(move |_| match began.elapsed().as_secs() {
        ..7 => Reply::error(503, "SlowDown", ""),
        _ => Reply::new(200, "<ListBucketResult/>"),
    });
    assert_eq!(list(&*open("s3://bucket", variables(&store.endpoint()))).await.unwrap(), []);
}
