//! A real S3 server. Tests that use it are marked `#[ignore = "needs MinIO; run scripts/test"]`.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    sync::Mutex,
    time::{Duration, Instant},
};

use bytes::Bytes;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{ACCESS_KEY, BUCKET, SECRET_KEY, wire::Connection};

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const START_LIMIT: Duration = Duration::from_secs(60);
const UPLOADS_AT_ONCE: usize = 8;

pub struct Minio {
    process: Child,
    address: SocketAddr,
    folder: TempDir,
}

impl Minio {
    /// Starts a server that has the empty bucket [`BUCKET`]. Panics if MinIO is not installed.
    pub fn start() -> Self {
        Self::in_region("")
    }

    /// The same, which refuses requests that are signed for any other region.
    pub fn in_region(region: &str) -> Self {
        let (began, mut restarts, mut minio) = (Instant::now(), 0, Self::spawn(region));
        while let Err(cause) = minio.send("PUT", [(format!("/{BUCKET}"), Bytes::new())]) {
            if restarts == 3 || began.elapsed() > START_LIMIT {
                let log = fs::read_to_string(minio.folder.path().join("log")).unwrap_or_default();
                panic!("MinIO did not start: {cause}\n{log}");
            }
            // MinIO cannot be handed a socket, and another test may take the port before it does.
            if minio.process.try_wait().unwrap().is_some() {
                (minio, restarts) = (Self::spawn(region), restarts + 1);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        minio
    }

    fn spawn(region: &str) -> Self {
        // Deleting many small files from a disk can take minutes.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let program = std::env::var_os("TAILCUT_TEST_MINIO").unwrap_or_else(|| "minio".into());
        let process = Command::new(&program)
            .arg("server")
            .arg(folder.path().join("data"))
            .args(["--address", &address.to_string(), "--certs-dir"])
            .arg(folder.path().join("certs"))
            .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|n| (n, "off")))
            .env("HOME", folder.path())
            .env("MINIO_SITE_REGION", region)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap_or_else(|cause| {
                panic!(
                    "cannot run {program:?}: {cause}; run scripts/test or set TAILCUT_TEST_MINIO"
                )
            });
        Self { process, address, folder }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        super::variables(&self.endpoint())
    }

    pub fn make_bucket(&self, name: &str) {
        self.send("PUT", [(format!("/{name}"), Bytes::new())]).unwrap();
    }

    pub fn put(&self, key: impl Into<String>, bytes: impl Into<Bytes>) {
        self.upload(BUCKET, [(key.into(), bytes.into())]);
    }

    pub fn remove(&self, key: &str) {
        self.send("DELETE", [(format!("/{BUCKET}/{key}"), Bytes::new())]).unwrap();
    }

    /// Puts keys and their bytes, several at once.
    pub fn upload<K: AsRef<str>, B: Into<Bytes>>(
        &self,
        bucket: &str,
        objects: impl IntoIterator<Item = (K, B), IntoIter: Send>,
    ) {
        let request = |(key, bytes): (K, B)| (format!("/{bucket}/{}", key.as_ref()), bytes.into());
        self.send("PUT", objects.into_iter().map(request)).unwrap();
    }

    /// On a thread of its own, so that async tests can call it.
    fn send(
        &self,
        method: &str,
        requests: impl IntoIterator<Item = (String, Bytes), IntoIter: Send>,
    ) -> io::Result<()> {
        let (address, requests) = (self.address, Mutex::new(requests.into_iter()));
        let sender = || async {
            let mut server = Connection::new(TcpStream::connect(address).await?);
            loop {
                let next = requests.lock().unwrap().next();
                let Some((path, body)) = next else { return Ok(()) };
                server.send(signed(method, address, &path, &body).as_bytes(), &body).await?;
                let head = server.head().await?;
                let answer = server.body(&head).await?;
                if !head.words[1].starts_with('2') {
                    let answer = String::from_utf8_lossy(&answer);
                    return Err(io::Error::other(format!("{method} {path}: {answer}")));
                }
            }
        };
        let all = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(futures::future::try_join_all((0..UPLOADS_AT_ONCE).map(|_| sender())))
        };
        std::thread::scope(|scope| scope.spawn(all).join().unwrap()).map(drop)
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A request's head. It is made by hand because `object_store` can make neither a bucket nor a
/// folder marker.
fn signed(method: &str, address: SocketAddr, path: &str, body: &Bytes) -> String {
    let path = utf8_percent_encode(path, ESCAPED);
    let request = http::Request::builder().method(method).uri(format!("http://{address}{path}"));
    let mut request = request.body(Bytes::new().into()).unwrap();
    let keys =
        AwsCredential { key_id: ACCESS_KEY.into(), secret_key: SECRET_KEY.into(), token: None };
    let signer = AwsAuthorizer::new(&keys, "s3", "us-east-1").with_sign_payload(false);
    signer.try_authorize(&mut request, None).unwrap();
    let mut head = format!(
        "{method} {path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {}\r\n",
        body.len()
    );
    for (name, value) in request.headers() {
        head += &format!("{name}: {}\r\n", value.to_str().unwrap());
    }
    head + "\r\n"
}
