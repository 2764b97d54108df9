//! Real Valkey servers. Tests that use them are marked `#[ignore = "needs Valkey; run scripts/test"]`.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use redis::FromRedisValue;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::certificates::{Certificates, own_host};

/// With characters that a URL must escape.
pub const PASSWORD: &str = "dummy/hush@word";
pub const PASSWORD_IN_URL: &str = "dummy%2Fhush%40word";
const START_LIMIT: Duration = Duration::from_secs(120);

pub struct Valkey {
    process: Child,
    address: SocketAddr,
    arguments: Vec<String>,
    folder: TempDir,
}

impl Valkey {
    /// `settings` are the server's own, split at their spaces. Panics if Valkey is not installed.
    pub fn start(settings: &str) -> Self {
        Self::at(free_addresses(own_host(), 1)[0], settings, None)
    }

    /// Speaks only TLS, and wants a client's certificate unless `settings` say otherwise.
    pub fn with_tls(settings: &str, certificates: &Certificates) -> Self {
        Self::at(free_addresses(certificates.host, 1)[0], settings, Some(certificates))
    }

    /// Three nodes, each with a third of the slots.
    pub fn cluster(settings: &str, certificates: Option<&Certificates>) -> Vec<Self> {
        let host = certificates.map_or_else(own_host, |certificates| certificates.host);
        let addresses = free_addresses(host, 6);
        let start = |pair: &[SocketAddr]| {
            let bus = pair[1].port();
            let own =
                format!("--cluster-enabled yes --cluster-announce-ip {host} --cluster-port {bus}");
            Self::at(pair[0], &format!("{own} {settings}"), certificates)
        };
        let nodes: Vec<Self> = addresses.chunks(2).map(start).collect();
        for (nth, node) in nodes.iter().enumerate() {
            let (first, end) = (nth * 16384 / 3, (nth + 1) * 16384 / 3);
            node.ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1));
            node.ask::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", nth + 1));
        }
        for (nth, node) in nodes.iter().enumerate() {
            for pair in addresses.chunks(2).take(nth) {
                node.ask::<()>(&format!(
                    "CLUSTER MEET {host} {} {}",
                    pair[0].port(),
                    pair[1].port()
                ));
            }
        }
        let is_well = |node: &Self| node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok");
        wait_until("the cluster is formed", || nodes.iter().all(is_well));
        nodes
    }

    fn at(address: SocketAddr, settings: &str, certificates: Option<&Certificates>) -> Self {
        let (host, port) = (address.ip(), address.port());
        let listening = match certificates {
            None => format!("--port {port}"),
            Some(_) => format!("--port 0 --tls-port {port} --tls-cluster yes"),
        };
        let line =
            format!("--bind {host} {listening} --protected-mode no --unixsocket admin {settings}");
        let mut arguments: Vec<String> = line.split_whitespace().map(Into::into).collect();
        for (option, name) in [("ca-cert", "ca.pem"), ("cert", "cert.pem"), ("key", "key.pem")] {
            if let Some(certificates) = certificates {
                arguments.extend([format!("--tls-{option}-file"), certificates.path(name)]);
            }
        }
        let folder = TempDir::new().unwrap();
        let mut valkey =
            Self { process: spawn(folder.path(), &arguments), address, arguments, folder };
        valkey.wait_for_start();
        valkey
    }

    fn wait_for_start(&mut self) {
        wait_until("Valkey has started", || {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            assert!(self.process.try_wait().unwrap().is_none(), "Valkey did not start:\n{log}");
            log.contains("Ready to accept connections")
        });
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// A connection of the test's own, which needs no certificate.
    pub fn admin(&self) -> redis::Connection {
        let socket = redis::ConnectionAddr::Unix(self.folder.path().join("admin"));
        let mut connection = redis::Client::open(socket).unwrap().get_connection().unwrap();
        // An error where the server has no password.
        let _ = redis::cmd("AUTH").arg(PASSWORD).exec(&mut connection);
        connection
    }

    /// `line` is split at its spaces.
    #[track_caller]
    pub fn ask<T: FromRedisValue>(&self, line: &str) -> T {
        let words: Vec<&str> = line.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.admin()).unwrap()
    }

    pub fn set(&self, key: &str, value: &[u8]) {
        redis::cmd("SET").arg(key).arg(value).exec(&mut self.admin()).unwrap();
    }

    /// The keys of values, sorted.
    pub fn values(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.ask("KEYS *");
        keys.retain(|key| !key.ends_with(":lease"));
        keys.sort();
        keys
    }

    /// It keeps its connections, and answers nothing.
    pub fn pause(&self) {
        kill_process(Pid::from_child(&self.process), Signal::STOP).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// At the same address, and empty.
    pub fn restart(&mut self) {
        self.kill();
        self.process = spawn(self.folder.path(), &self.arguments);
        self.wait_for_start();
    }
}

impl Drop for Valkey {
    fn drop(&mut self) {
        self.kill();
    }
}

fn program() -> PathBuf {
    std::env::var_os("TAILCUT_TEST_VALKEY").unwrap_or_else(|| "valkey-server".into()).into()
}

fn spawn(folder: &Path, arguments: &[String]) -> Child {
    let log = File::create(folder.join("log")).unwrap();
    let mut command = Command::new(program());
    command.args(["--save", ""]).args(arguments).current_dir(folder);
    let spawned = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
    spawned.expect("cannot run valkey-server; run scripts/test or set TAILCUT_TEST_VALKEY")
}

fn free_addresses(host: Ipv4Addr, count: usize) -> Vec<SocketAddr> {
    let held: Vec<_> = (0..count).map(|_| TcpListener::bind((host, 0)).unwrap()).collect();
    let addresses: Vec<_> = held.iter().map(|listener| listener.local_addr().unwrap()).collect();
    drop(held);
    // A child that another test is starting holds copies of them for a moment.
    let is_closed = |address: &SocketAddr| std::net::TcpStream::connect(address).is_err();
    wait_until("the ports are free", || addresses.iter().all(is_closed));
    addresses
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < START_LIMIT, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
