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
