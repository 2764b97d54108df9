//! As much of HTTP as a scrape takes: one request a connection, with a bound on everything.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::recorder::{self, Endpoint};
use crate::{
    Error, Result, rank_from_env,
    sys::{Task, meters, runtime},
};

/// More than a node has ranks.
const PORTS: usize = 64;
/// One more ends the oldest, so that silent clients cannot keep a scraper out.
const MAX_CLIENTS: usize = 16;
const MAX_HEAD: u64 = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(10);
/// The exporter keeps every value of a histogram until it is asked to count them.
const UPKEEP: Duration = Duration::from_secs(1);
const BUCKETS: [f64; 17] = [
    0.0001, 0.00025, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    30.0, 60.0,
];

pub(super) fn serve(wanted: SocketAddr) -> Result<SocketAddr> {
    if let Some(endpoint) = recorder::current() {
        return Ok(endpoint.address);
    }
    let failed = |error| Error::io(format_args!("cannot serve metrics at {wanted}"), &error);
    let runtime = runtime()?;
    let _reactor = runtime.enter();
    let listener = bind(wanted).map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    let mut builder = PrometheusBuilder::new().set_buckets(&BUCKETS).map_err(Error::invalid)?;
    if let Ok(Some((rank, _))) = rank_from_env() {
        builder = builder.add_global_label("rank", rank.to_string());
    }
    let exporter = builder.build_recorder();
    let metrics = exporter.handle();
    if recorder::install(Endpoint { exporter, address, socket: listener.as_raw_fd() })? {
        meters::describe();
        runtime.spawn(listen(listener, metrics));
    }
    Ok(recorder::current().map_or(address, |endpoint| endpoint.address))
}

fn bind(first: SocketAddr) -> io::Result<TcpListener> {
    for port in (first.port()..=u16::MAX).take(PORTS) {
        match std::net::TcpListener::bind((first.ip(), port)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => {
                let listener = bound?;
                listener.set_nonblocking(true)?;
                return TcpListener::from_std(listener);
            }
        }
    }
    Err(io::Error::other("that port and those after it are taken; choose another"))
}

async fn listen(listener: TcpListener, metrics: PrometheusHandle) {
    let mut clients = VecDeque::<Task<_>>::new();
    let mut upkeep = tokio::time::interval(UPKEEP);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = upkeep.tick() => {
                metrics.run_upkeep();
                continue;
            }
        };
        let Ok((client, _)) = accepted else {
            // Out of descriptors, most likely.
            tokio::time::sleep(UPKEEP / 10).await;
            continue;
        };
        clients.retain(|task| !task.0.is_finished());
        if clients.len() == MAX_CLIENTS {
            clients.pop_front();
        }
        let answered = tokio::time::timeout(PATIENCE, answer(client, metrics.clone()));
        clients.push_back(Task(tokio::spawn(answered)));
    }
}

/// One at a time, so that scrapes of a hung disk take one thread.
async fn refreshed() {
    static IS_UNDER_WAY: AtomicBool = AtomicBool::new(false);
    let refresh = || {
        if !IS_UNDER_WAY.swap(true, Ordering::Acquire) {
            meters::refresh_metrics();
            IS_UNDER_WAY.store(false, Ordering::Release);
        }
    };
    let _ = crate::sys::unblock(refresh).await;
}

async fn answer(mut client: TcpStream, metrics: PrometheusHandle) -> io::Result<()> {
    let mut head = BufReader::new((&mut client).take(MAX_HEAD)).lines();
    let request = head.next_line().await?.unwrap_or_default();
    while !head.next_line().await?.ok_or(io::ErrorKind::InvalidData)?.is_empty() {}
    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics" | "/")) => {
            // A disk that hangs must not hide the other metrics.
            let _ = tokio::time::timeout(PATIENCE / 4, refreshed()).await;
            ("200 OK", metrics.render())
        }
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "see /metrics\n".to_owned()),
        _ => ("405 Method Not Allowed\r\nAllow: GET, HEAD", String::new()),
    };
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body }
    );
    client.write_all(reply.as_bytes()).await?;
    client.shutdown().await
}
