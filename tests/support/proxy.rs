//! An HTTP/1.1 proxy that injects faults in front of a store, and counts what it is asked.
//!
//! Requests pass unchanged, `Host` included, so signatures hold. A *key* is a request's path
//! without its first name, the bucket. Chance is a function of the seed, the key and how often the
//! key has been asked for, so a run does not depend on the order in which requests arrive.

mod capacity;
mod rules;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    future::pending,
    io,
    net::SocketAddr,
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::{
    net::TcpStream,
    sync::{Semaphore, watch},
    time::{sleep, sleep_until},
};

use self::capacity::{Cap, Link};
#[allow(unused_imports)]
pub use self::rules::{Action, Rule, Seen};
use super::wire::{Connection, Head, Reply, Server};

/// The proxy does the waiting, so the store behind it needs few connections.
const UPSTREAM_CONNECTIONS: usize = 64;

/// What goes wrong. Unless a field says otherwise it concerns GETs of objects, and a change holds
/// for requests that arrive after it. Shares are between 0 and 1.
#[derive(Clone, Debug)]
pub struct Faults {
    /// The usual time from a request to its answer, drawn uniformly.
    pub latency: Range<Duration>,
    /// In its place, S3's usual latencies: lognormal, with a median of 27 ms and a σ of 0.62.
    pub usual_latency: bool,
    /// Bytes a second, which all answers and uploads share in turns.
    pub link: Option<u64>,
    /// Requests a second, of which one second's can be saved up. The others get 503 `SlowDown`.
    pub cap: Option<u64>,
    /// The share of requests that take `stall` instead.
    pub stall_share: f64,
    pub stall: Range<Duration>,
    /// Keys that always take `slow`.
    pub slow_keys: HashSet<String>,
    pub slow: Duration,
    /// Multiplies each of those times.
    pub slowdown: f64,
    /// The share answered with 503 `SlowDown`.
    pub throttle_share: f64,
    /// The share whose connection is closed after half the body.
    pub cut_share: f64,
    /// Which attempts at a key get half the body and then nothing.
    pub silent_after_half: Attempts,
    /// No request of any kind is answered while this is set. Clearing it releases them.
    pub silent: bool,
    /// Requests for these keys are not passed on until the key is taken out.
    pub held_keys: HashSet<String>,
    /// Sends each body in even pieces over this time.
    pub drip: Option<Duration>,
    /// Answers 500. Listings still work.
    pub refuse_bodies: bool,
    /// The time that each page of a listing takes.
    pub page_latency: Duration,
    /// Answers every nth request for a page of a listing with 503.
    pub fail_every_nth_listing: Option<u64>,
    /// For requests of any kind. The first that catches one decides.
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempts {
    None,
    /// The first since the counts were reset.
    First,
    All,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            latency: Duration::ZERO..Duration::ZERO,
            usual_latency: false,
            link: None,
            cap: None,
            stall_share: 0.0,
            stall: millis(1000..2000),
            slow_keys: HashSet::new(),
            slow: Duration::from_secs(5),
            slowdown: 1.0,
            throttle_share: 0.0,
            cut_share: 0.0,
            silent_after_half: Attempts::None,
            silent: false,
            held_keys: HashSet::new(),
            drip: None,
            refuse_bodies: false,
            page_latency: Duration::ZERO,
            fail_every_nth_listing: None,
            rules: Vec::new(),
        }
    }
}

pub fn millis(range: Range<u64>) -> Range<Duration> {
    Duration::from_millis(range.start)..Duration::from_millis(range.end)
}

/// Requests as they arrived, whatever became of them.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// Requests for a page of a listing.
    pub listings: u64,
    /// GETs of objects.
    pub gets: u64,
    /// Those that were beyond the cap.
    pub over_cap: u64,
    /// What the store answered them with.
    pub body_bytes: u64,
    pub by_key: HashMap<String, u64>,
    /// When each of `gets` arrived, and its key, oldest first.
    pub arrivals: Vec<(Instant, String)>,
    pub last_listing: Option<Instant>,
    /// PUTs, POSTs and DELETEs, oldest first.
    pub writes: Vec<Seen>,
}

pub struct Proxy {
    server: Server,
    shared: Arc<Shared>,
}

struct Shared {
    upstream: SocketAddr,
    seed: u64,
    faults: watch::Sender<Arc<Faults>>,
    counts: Mutex<Counts>,
    idle: Mutex<Vec<Connection>>,
    connections: Semaphore,
    link: Link,
    cap: Cap,
}

impl Proxy {
    pub fn start(upstream: SocketAddr, seed: u64, faults: Faults) -> Self {
        assert!(upstream.ip().is_loopback(), "tests talk only to loopback");
        let shared = Arc::new(Shared {
            upstream,
            seed,
            faults: watch::Sender::new(faults.into()),
            counts: Mutex::default(),
            idle: Mutex::default(),
            connections: Semaphore::new(UPSTREAM_CONNECTIONS),
            link: Link::default(),
            cap: Cap::default(),
        });
        let served = shared.clone();
        Self { server: Server::start(move |client| served.clone().serve(client)), shared }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address())
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        super::variables(&self.endpoint())
    }

    pub fn set(&self, faults: Faults) {
        self.change(|old| *old = faults);
    }

    pub fn change(&self, change: impl FnOnce(&mut Faults)) {
        self.shared.faults.send_modify(|faults| change(Arc::make_mut(faults)));
    }

    pub fn counts(&self) -> Counts {
        self.shared.counts.lock().unwrap().clone()
    }

    pub fn gets(&self) -> u64 {
        self.shared.counts.lock().unwrap().gets
    }

    pub fn listings(&self) -> u64 {
        self.shared.counts.lock().unwrap().listings
    }

    pub fn gets_of(&self, key: &str) -> u64 {
        self.shared.counts.lock().unwrap().by_key.get(key).copied().unwrap_or(0)
    }

    /// How many writes have arrived of which [`Seen::is`] holds.
    pub fn writes(&self, method: &str, text: &str) -> u64 {
        let counts = self.shared.counts.lock().unwrap();
        counts.writes.iter().filter(|write| write.is(method, text)).count() as u64
    }

    /// Puts a rule in force, and gives it back to be asked and lifted.
    pub fn add(&self, rule: Rule) -> Rule {
        self.change(|faults| faults.rules.push(rule.clone()));
        rule
    }

    /// Ends a rule, and releases what it holds.
    pub fn lift(&self, rule: &Rule) {
        self.change(|faults| faults.rules.retain(|other| !other.is_same(rule)));
    }

    /// Returns the counts so far and starts again from nothing.
    pub fn reset(&self) -> Counts {
        std::mem::take(&mut self.shared.counts.lock().unwrap())
    }
}

enum Delivery {
    Whole,
    Refused(u16, &'static str),
    Cut,
    HalfThenSilence,
    Drip(Duration),
}

impl Shared {
    async fn serve(self: Arc<Self>, mut client: Connection) -> io::Result<()> {
        let mut faults = self.faults.subscribe();
        loop {
            let request = client.head().await?;
            let arrived = Instant::now();
            let upload = client.body(&request).await?;
            let link = faults.borrow().link;
            if let Some(rate) = link {
                for piece in upload.chunks(Link::TURN) {
                    self.link.carry(piece.len(), rate).await;
                }
            }
            let (delay, mut delivery) = self.decide(&request, arrived);
            let rule = self.rule(Seen::new(&request, upload.len()));
            let action = rule.as_ref().map(|rule| rule.action);
            match action {
                Some(Action::Hold) => client.wait(self.lifted(&rule)).await?,
                Some(Action::Delay) => self.lifted(&rule).await,
                Some(Action::Refuse(status, code)) => delivery = Delivery::Refused(status, code),
                _ => {}
            }
            let (_, key) = request.bucket_and_key();
            let free = |faults: &Arc<Faults>| !faults.silent && !faults.held_keys.contains(&key);
            if !free(&faults.borrow()) {
                client.wait(async { faults.wait_for(free).await.is_ok() }).await?;
            }
            // The store's own time counts towards the delay, so the delay is what a client sees.
            let answer = match delivery {
                Delivery::Refused(status, code) => Err(Reply::error(status, code, "injected")),
                _ => Ok(self.forward(&request, &upload).await?),
            };
            if let (Ok((_, body)), false) = (&answer, request.is_listing()) {
                self.counts.lock().unwrap().body_bytes += body.len() as u64;
            }
            match action {
                Some(Action::HoldAnswer) => client.wait(self.lifted(&rule)).await?,
                Some(Action::LoseAnswer) => return Ok(()),
                _ => {}
            }
            if !delay.is_zero() {
                client.wait(sleep_until((arrived + delay).into())).await?;
            }
            match (answer, link, &delivery) {
                (Ok((head, body)), Some(rate), Delivery::Whole) => {
                    client.send(&head.raw, &[]).await?;
                    for piece in body.chunks(Link::TURN) {
                        self.link.carry(piece.len(), rate).await;
                        client.send(&[], piece).await?;
                    }
                }
                (Ok((head, body)), ..) => deliver(&mut client, &head.raw, &body, delivery).await?,
                (Err(reply), ..) => reply.send(&request, &mut client).await?,
            }
        }
    }

    /// Counts a write, and finds the rule for any request.
    fn rule(&self, request: Seen) -> Option<Rule> {
        if request.is_write() {
            self.counts.lock().unwrap().writes.push(request.clone());
        }
        self.faults.borrow().rules.iter().find(|rule| rule.catches(&request)).cloned()
    }

    async fn lifted(&self, rule: &Option<Rule>) {
        let stands = |other: &Rule| rule.as_ref().is_some_and(|rule| rule.is_same(other));
        let _ = self.faults.subscribe().wait_for(|faults| !faults.rules.iter().any(stands)).await;
    }

    fn decide(&self, request: &Head, arrived: Instant) -> (Duration, Delivery) {
        let faults = self.faults.borrow().clone();
        let mut counts = self.counts.lock().unwrap();
        if request.is_listing() {
            counts.listings += 1;
            counts.last_listing = Some(arrived);
            let fails =
                faults.fail_every_nth_listing.is_some_and(|n| counts.listings.is_multiple_of(n));
            return (
                faults.page_latency,
                if fails { Delivery::Refused(503, "SlowDown") } else { Delivery::Whole },
            );
        }
        let (_, key) = request.bucket_and_key();
        if request.method() != "GET" || key.is_empty() {
            return (Duration::ZERO, Delivery::Whole);
        }
        counts.gets += 1;
        counts.arrivals.push((arrived, key.clone()));
        let attempt = *counts.by_key.entry(key.clone()).and_modify(|n| *n += 1).or_insert(1);

        let hash = blake3::hash(format!("{} {attempt} {key}", self.seed).as_bytes());
        let (words, _) = hash.as_bytes().as_chunks();
        let [stalls, time, throttled, cut, angle] =
            [0, 1, 2, 3, 4].map(|n| f64::from(u32::from_le_bytes(words[n])) / 2f64.powi(32));
        let within = |range: &Range<Duration>| {
            range.start + range.end.saturating_sub(range.start).mul_f64(time)
        };
        let delay = if faults.slow_keys.contains(&key) {
            faults.slow
        } else if stalls < faults.stall_share {
            within(&faults.stall)
        } else if faults.usual_latency {
            let normal = (-2.0 * (1.0 - time).ln()).sqrt() * (std::f64::consts::TAU * angle).cos();
            Duration::from_millis(27).mul_f64((0.62 * normal).exp())
        } else {
            within(&faults.latency)
        };
        let is_over_cap = faults.cap.is_some_and(|cap| !self.cap.admits(cap));
        counts.over_cap += u64::from(is_over_cap);
        let delivery = match (faults.silent_after_half, attempt) {
            _ if faults.refuse_bodies => Delivery::Refused(500, "InternalError"),
            _ if is_over_cap || throttled < faults.throttle_share => {
                Delivery::Refused(503, "SlowDown")
            }
            _ if cut < faults.cut_share => Delivery::Cut,
            (Attempts::All, _) | (Attempts::First, 1) => Delivery::HalfThenSilence,
            _ => faults.drip.map_or(Delivery::Whole, Delivery::Drip),
        };
        (delay.mul_f64(faults.slowdown), delivery)
    }

    async fn forward(&self, request: &Head, upload: &[u8]) -> io::Result<(Head, Bytes)> {
        let _permit = self.connections.acquire().await;
        loop {
            let kept = self.idle.lock().unwrap().pop();
            let fresh = kept.is_none();
            let mut upstream = match kept {
                Some(upstream) => upstream,
                None => Connection::new(TcpStream::connect(self.upstream).await?),
            };
            match exchange(&mut upstream, request, upload).await {
                Ok(answer) => {
                    self.idle.lock().unwrap().push(upstream);
                    return Ok(answer);
                }
                Err(error) if fresh => return Err(error),
                // The store closed an idle connection, which is no fault of the test's choosing.
                Err(_) => {}
            }
        }
    }
}

async fn exchange(
    upstream: &mut Connection,
    request: &Head,
    upload: &[u8],
) -> io::Result<(Head, Bytes)> {
    upstream.send(&request.raw, upload).await?;
    let head = upstream.head().await?;
    let body = if request.method() == "HEAD" { Bytes::new() } else { upstream.body(&head).await? };
    Ok((head, body))
}

/// An error closes the connection.
async fn deliver(
    client: &mut Connection,
    head: &[u8],
    body: &[u8],
    delivery: Delivery,
) -> io::Result<()> {
    let half = &body[..body.len() / 2];
    match delivery {
        Delivery::Cut => {
            client.send(head, half).await?;
            Err(io::ErrorKind::ConnectionAborted.into())
        }
        Delivery::HalfThenSilence => {
            client.send(head, half).await?;
            client.wait(pending::<()>()).await
        }
        Delivery::Drip(time) => {
            client.send(head, &[]).await?;
            let steps = (time.as_millis() as usize / 20).max(1);
            let pieces = body.chunks(body.len().div_ceil(steps).max(1));
            let pause = time / pieces.len().max(1) as u32;
            for piece in pieces {
                sleep(pause).await;
                client.send(&[], piece).await?;
            }
            Ok(())
        }
        Delivery::Whole | Delivery::Refused(..) => client.send(head, body).await,
    }
}
