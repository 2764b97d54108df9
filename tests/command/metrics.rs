//! The Prometheus endpoint.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
};

use crate::user::{Running, TRAIN, User, eventually};

/// Where a command says that it serves.
fn endpoint(running: &Running) -> SocketAddr {
    eventually("it names its endpoint", || running.said().contains("/metrics\n"));
    running.said().split('/').nth(2).unwrap().parse().unwrap()
}

fn ask(address: SocketAddr, request: &str) -> String {
    let (mut server, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    // A request that is refused may be cut off.
    let _ = server.write_all(request.as_bytes()).and_then(|()| server.read_to_string(&mut reply));
    reply
}

fn scrape(address: SocketAddr) -> String {
    ask(address, "GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n")
}

#[test]
fn a_rank_whose_port_is_taken_serves_its_counts_on_loopback_at_another() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let user = (User::new().with("RANK", "0").with("WORLD_SIZE", "1"))
        .with("TAILCUT_METRICS", &port.to_string());
    let keys = user.upload(20, 50);
    user.hold(&keys[19..]);
    let options = "--shuffle none --batch-size 4 --hedge-budget 0 --timeout 10m";
    let running = user.start(&format!("epoch {TRAIN} {options}"));
    let address = endpoint(&running);
    assert!(address.ip().is_loopback() && address.port() > port);

    let expected = [
        "samples_total{rank=\"0\"} 16",
        "sample_bytes_total{rank=\"0\"} 800",
        "store_reads_total{rank=\"0\"} 19",
        "store_read_seconds_count{rank=\"0\"} 19",
        "step_wait_seconds_bucket{rank=\"0\",le=\"+Inf\"} 4",
        "step_compute_seconds_count{rank=\"0\"} 4",
        "replaced_total{rank=\"0\"} 0",
        "lead_seconds{rank=\"0\"} 0",
    ];
    eventually("the counts are served", || {
        let page = scrape(address);
        expected.iter().all(|line| page.contains(&format!("\ntailcut_{line}\n")))
    });

    let silent: Vec<_> = (0..40).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert_eq!(ask(address, &"x".repeat(100_000)), "");
    assert!(ask(address, "GET /other HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(ask(address, "POST /metrics HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 405"));
    assert!(scrape(address).contains("# HELP tailcut_hedges_total Extra requests"));
    drop(silent);
    user.hold(&[]);
    running.finish().succeeds();
}

#[test]
fn gauges_name_each_dataset_and_show_reads_in_flight() {
    let user = User::new();
    let keys = user.upload(20, 50);
    user.folder("other", 3, 10);
    user.run("warm other --cache-size 64MiB").succeeds();
    user.hold(&keys[17..]);
    let options = "--shuffle none --batch-size 4 --hedge-budget 0 --timeout 10m --metrics 0";
    let running = user.start(&format!("epoch {TRAIN} {options}"));
    let address = endpoint(&running);
    eventually("the gauges are served", || {
        let page = scrape(address);
        let value = |name: &str, label: &str| {
            let is_it = |line: &&str| {
                line.starts_with(&format!("tailcut_{name}{{")) && line.contains(label)
            };
            page.lines()
                .find(is_it)
                .map_or(-1.0, |it| it.rsplit(' ').next().unwrap().parse().unwrap())
        };
        value("reads_in_flight", TRAIN) == 3.0
            && value("dataset_samples_total", TRAIN) >= 4.0
            && value("dataset_hits_total", TRAIN) == 0.0
            && value("dataset_store_read_bytes_total", TRAIN) == 850.0
            && value("cache_capacity_bytes", ".cache") == f64::from(64 << 20)
            && value("cache_evicted_bytes_total", ".cache") == 0.0
            && value("dataset_cache_bytes", "/other") > 0.0
            && value("dataset_last_used_seconds", "/other") > 1.7e9
            && value("cache_bytes", ".cache") > value("dataset_cache_bytes", "/other")
    });
    user.hold(&[]);
    running.finish().succeeds();
}

#[test]
fn a_checkpoint_is_pending_until_it_is_committed() {
    let user = User::new();
    user.write("model.pt", "weights");
    user.run("checkpoint put s3://bucket/run step-1 model.pt --no-wait").succeeds();
    assert!(user.run("status").succeeds().stdout.contains("1 checkpoint to be uploaded"));
    user.proxy.change(|faults| faults.silent = true);
    let running = user.start("checkpoint flush s3://bucket/run --timeout 10m --metrics 0");
    let address = endpoint(&running);
    let is_it =
        |line: &str| line.starts_with("tailcut_checkpoints_pending{") && line.ends_with(" 1");
    eventually("it is counted", || scrape(address).lines().any(is_it));
}

#[test]
#[cfg(feature = "group")]
#[ignore = "needs Valkey; run scripts/test"]
fn hits_and_misses_of_the_group_are_counted() {
    let valkey = crate::support::valkey::Valkey::start("");
    let user = crate::group::member(&valkey.url());
    user.run(&format!("warm {TRAIN} --cache-dir other-node --include class0/*")).succeeds();
    user.hold(&crate::user::keys(crate::group::COUNT)[39..]);
    let running = user.start(&format!("epoch {TRAIN} --on-late wait --timeout 10m --metrics 0"));
    let address = endpoint(&running);
    eventually("the counts are served", || {
        let page = scrape(address);
        ["hits_total 10", "hit_bytes_total 30000", "misses_total 29"]
            .iter()
            .all(|line| page.contains(&format!("\ntailcut_group_{line}\n")))
    });
    user.hold(&[]);
    running.finish().succeeds();
}

#[test]
fn without_a_free_port_the_job_goes_on_but_a_wrong_address_is_a_wrong_call() {
    let user = User::new();
    user.folder("data", 3, 10);
    // No port follows the last. If this cannot have it, neither can the command.
    let _taken = TcpListener::bind("127.0.0.1:65535");
    user.run("epoch data --metrics 65535").warns(&["metrics", "65535", "taken"]);
    user.run("epoch data --metrics yes").fails(2, &["metrics", "HOST:PORT"]);
    assert_eq!(user.run("epoch data").succeeds().stderr, "");
}
