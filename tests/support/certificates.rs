//! Certificates that OpenSSL makes for a test.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use tempfile::TempDir;

/// An authority's certificate `ca.pem` with `ca-key.pem`, and `cert.pem` with `key.pem` that it has
/// signed. Either serves a server or a client at `host`.
pub struct Certificates {
    folder: TempDir,
    pub host: Ipv4Addr,
}

impl Certificates {
    pub fn make() -> Self {
        let host = own_host();
        Self::naming(host, &format!("IP:{host}"))
    }

    /// For the name `localhost`, and no address.
    pub fn of_localhost() -> Self {
        Self::naming(Ipv4Addr::LOCALHOST, "DNS:localhost")
    }

    fn naming(host: Ipv4Addr, name: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("settings"), "[req]\ndistinguished_name=name\n[name]\n")
            .unwrap();
        let new =
            "req -x509 -config settings -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        for rest in [
            "-subj /CN=authority -keyout ca-key.pem -out ca.pem -addext basicConstraints=critical,CA:TRUE",
            "-subj /CN=group -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem",
        ] {
            let mut command = openssl(&format!("{new} {rest} -addext subjectAltName={name}"));
            let made = command
                .current_dir(&folder)
                .output()
                .expect("cannot run openssl; run scripts/test");
            assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        }
        Self { folder, host }
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }
}

/// `line` is split at its spaces.
pub fn openssl(line: &str) -> Command {
    let beside = std::env::var_os("TAILCUT_TEST_VALKEY")
        .map(|it| PathBuf::from(it).with_file_name("openssl"));
    let mut command = Command::new(beside.filter(|it| it.is_file()).unwrap_or("openssl".into()));
    command.args(line.split(' '));
    command
}

/// A loopback address that no other test uses, where the system has several. So none can take a
/// port before the server does, or after it was killed.
pub fn own_host() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let [.., high, low] = std::process::id().to_be_bytes();
    let host = Ipv4Addr::new(
        127,
        high | 0x80,
        low,
        (NEXT.fetch_add(1, Ordering::Relaxed) % 250) as u8 + 2,
    );
    if TcpListener::bind((host, 0)).is_ok() { host } else { Ipv4Addr::LOCALHOST }
}
