//! Other people's servers: Azurite, an emulator of Google Cloud Storage, and OpenSSL's.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::TempDir;

use super::{AZURE_KEY, BUCKET, certificates::own_host};

const START_LIMIT: Duration = Duration::from_secs(120);

/// A server that runs in a folder of its own.
pub struct Program {
    process: Child,
    pub address: SocketAddr,
    pub folder: TempDir,
}

impl Program {
    /// Returns when it listens.
    pub fn start(host: std::net::Ipv4Addr, command: impl FnOnce(SocketAddr) -> Command) -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap();
        // A child that another test is starting holds a copy of that listener for a moment.
        while TcpStream::connect(address).is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let (log, mut command) =
            (File::create(folder.path().join("log")).unwrap(), command(address));
        command.current_dir(&folder).env("HOME", folder.path()).env_remove("LD_LIBRARY_PATH");
        let spawned =
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let process = spawned
            .unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}; run scripts/test"));
        let (mut program, began) = (Self { process, address, folder }, Instant::now());
        while TcpStream::connect(address).is_err() {
            let log = fs::read_to_string(program.folder.path().join("log")).unwrap();
            let is_starting =
                program.process.try_wait().unwrap().is_none() && began.elapsed() < START_LIMIT;
            assert!(is_starting, "{command:?} did not start:\n{log}");
            std::thread::sleep(Duration::from_millis(50));
        }
        program
    }

    /// One request, which must succeed. `headers` are whole lines.
    pub fn send(&self, method: &str, target: &str, headers: &str, body: &[u8]) {
        let mut server = TcpStream::connect(self.address).unwrap();
        let (host, length, mut answer) = (self.address, body.len(), String::new());
        let head = format!(
            "{method} {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n"
        );
        server.write_all(&[head.as_bytes(), body].concat()).unwrap();
        server.read_to_string(&mut answer).unwrap();
        assert!(
            answer.split(' ').nth(1).is_some_and(|it| it.starts_with('2')),
            "{target}: {answer}"
        );
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn installed(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run scripts/test"))
        .into()
}

/// Microsoft's emulator, with the account `dummy` and its empty container [`BUCKET`]. It checks signatures.
pub struct Azurite(Program);

impl Azurite {
    pub fn start() -> Self {
        let azurite = Self(Program::start(own_host(), |address| {
            let mut command = Command::new(installed("TAILCUT_TEST_NODE"));
            command
                .arg(installed("TAILCUT_TEST_AZURITE"))
                .env("AZURITE_ACCOUNTS", format!("dummy:{AZURE_KEY}"));
            command.args(["--silent", "--inMemoryPersistence", "--disableTelemetry", "--blobHost"]);
            command.args([
                address.ip().to_string(),
                "--blobPort".into(),
                address.port().to_string(),
            ]);
            command
        }));
        azurite.0.send(
            "PUT",
            &format!("/dummy/{BUCKET}?restype=container&{}", Self::sas()),
            "",
            b"",
        );
        azurite
    }

    /// A token that allows everything in the account.
    pub fn sas() -> String {
        let (permissions, expiry, version) = ("rwdlac", "2099-01-01T00:00:00Z", "2019-02-02");
        let signed = format!("dummy\n{permissions}\nb\nsco\n\n{expiry}\n\n\n{version}\n");
        let key =
            ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &STANDARD.decode(AZURE_KEY).unwrap());
        let signature = STANDARD.encode(ring::hmac::sign(&key, signed.as_bytes()));
        let signature = utf8_percent_encode(&signature, NON_ALPHANUMERIC);
        format!("sv={version}&ss=b&srt=sco&sp={permissions}&se={expiry}&sig={signature}")
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}/dummy", self.0.address)
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        super::variables(&self.endpoint())
    }

    /// `headers` are whole lines.
    pub fn put(&self, key: &str, headers: &str, bytes: &[u8]) {
        let target = format!(
            "/dummy/{BUCKET}/{}?{}",
            utf8_percent_encode(key, NON_ALPHANUMERIC),
            Self::sas()
        );
        self.0.send("PUT", &target, &format!("x-ms-blob-type: BlockBlob\r\n{headers}"), bytes);
    }
}

/// `gcp-storage-emulator`, with the empty bucket [`BUCKET`]. Of the XML API it has only whole
/// objects and their ranges.
pub fn google_emulator() -> Program {
    Program::start(own_host(), |address| {
        let mut command = Command::new(installed("TAILCUT_TEST_GCS"));
        command.args(["start", "--in-memory", "--default-bucket", BUCKET, "--host"]);
        command.args([address.ip().to_string(), "--port".into(), address.port().to_string()]);
        command
    })
}
