//! A user with an empty home folder and a store of their own, who runs commands there.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{
        fs::MetadataExt,
        process::{CommandExt, ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{
    bytes_of,
    proxy::{Faults, Proxy},
    store::Store,
};

/// The dataset that [`User::upload`] makes.
pub const TRAIN: &str = "s3://bucket/train";
/// Longer than anything takes on the busiest machine.
pub const PATIENCE: Duration = Duration::from_secs(180);

pub struct User {
    pub store: Store,
    pub proxy: Proxy,
    variables: BTreeMap<String, String>,
    home: TempDir,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

/// A command under way, which is killed if the test ends first.
pub struct Running {
    pub child: Child,
    outputs: [tempfile::NamedTempFile; 2],
}

/// Runs `test` with a new user for each engine.
pub fn on_each_engine(test: impl Fn(User)) {
    for engine in ["sled", "rocksdb"].into_iter().take(1 + cfg!(feature = "rocksdb") as usize) {
        eprintln!("on {engine}");
        test(User::new().with("TAILCUT_ENGINE", engine));
    }
}

/// `count` keys in four classes, in index order.
pub fn keys(count: usize) -> Vec<String> {
    let mut keys: Vec<_> = (0..count).map(|n| format!("class{}/{n:04}.bin", n % 4)).collect();
    keys.sort();
    keys
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl User {
    pub fn new() -> Self {
        let store = Store::start();
        let proxy = Proxy::start(store.address(), 0, Faults::default());
        // Deleting many small files from a disk is slow.
        let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let mut variables = proxy.variables();
        variables.extend(std::env::vars().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
        let path = home.path().to_str().unwrap().to_owned();
        Self { store, proxy, variables, home }.with("HOME", &path).with("TMPDIR", &path)
    }

    pub fn with(mut self, variable: &str, value: &str) -> Self {
        self.variables.insert(variable.into(), value.into());
        self
    }

    /// In the home folder, where commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().canonicalize().unwrap().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Makes [`TRAIN`], and returns its keys.
    pub fn upload(&self, count: usize, size: usize) -> Vec<String> {
        let keys = keys(count);
        keys.iter().for_each(|key| self.store.put(format!("train/{key}"), bytes_of(key, size)));
        keys
    }

    /// Reads of these keys of [`TRAIN`] wait until this is called without them.
    pub fn hold(&self, keys: &[String]) {
        let keys = keys.iter().map(|key| format!("train/{key}")).collect();
        self.proxy.change(|faults| faults.held_keys = keys);
    }

    /// Makes the same dataset in a folder.
    pub fn folder(&self, name: &str, count: usize, size: usize) -> Vec<String> {
        let keys = keys(count);
        keys.iter().for_each(|key| self.write(&format!("{name}/{key}"), bytes_of(key, size)));
        keys
    }

    /// [`TRAIN`] as a web server has it.
    pub fn web(&self) -> String {
        format!("{}/bucket/train", self.proxy.endpoint())
    }

    /// `line` is split at its spaces.
    pub fn command(&self, line: &str) -> Command {
        self.command_of(env!("CARGO_BIN_EXE_tailcut").as_ref(), line)
    }

    pub fn command_of(&self, program: &Path, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(line.split_whitespace()).current_dir(self.home.path());
        command.env_clear().envs(&self.variables);
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(self.command(line), b"")
    }

    /// The result of a command that must succeed.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).succeeds().json()
    }

    /// With a clock that is this many seconds ahead.
    pub fn run_ahead(&self, seconds: i64, line: &str) -> Ran {
        let mut command = self.command_of(
            "/usr/bin/faketime".as_ref(),
            &format!("-m --exclude-monotonic -f {seconds:+}s"),
        );
        command.arg(env!("CARGO_BIN_EXE_tailcut")).args(line.split_whitespace());
        Ran::of(command, b"")
    }

    pub fn run_with_file_limit(&self, line: &str, bytes: u64) -> Ran {
        let mut command = self.command(line);
        limit_file_size(&mut command, bytes);
        Ran::of(command, b"")
    }

    pub fn start(&self, line: &str) -> Running {
        Running::of(self.command(line))
    }

    /// The lines of a `--samples` file, each checked against the bytes that its key should have.
    #[track_caller]
    pub fn served(&self, name: &str) -> Vec<Value> {
        check_samples(&self.read(name))
    }

    #[track_caller]
    pub fn served_keys(&self, name: &str) -> Vec<String> {
        self.served(name).iter().map(|line| line["key"].as_str().unwrap().to_owned()).collect()
    }

    pub fn cache(&self) -> PathBuf {
        self.path(".cache/tailcut")
    }

    /// What `du` says of the cache folder. Files may come and go meanwhile.
    pub fn disk_use(&self) -> u64 {
        // Names first and sizes after, or a file and the one that replaced it could both count.
        let paths = walk(&self.cache());
        paths.iter().filter_map(|path| path.metadata().ok()).map(|found| found.blocks() * 512).sum()
    }

    pub fn segments(&self) -> Vec<PathBuf> {
        let mut paths = walk(&self.cache());
        paths.retain(|path| path.extension().is_some_and(|ending| ending == "segment"));
        paths
    }
}

/// As under `ulimit -f`, which fails writes as a full disk does.
pub fn limit_file_size(command: &mut Command, bytes: u64) {
    let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) };
}

#[track_caller]
pub fn check_samples(text: &str) -> Vec<Value> {
    let lines: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
    for line in &lines {
        let bytes = bytes_of(line["key"].as_str().unwrap(), number(&line["size"]) as usize);
        assert_eq!(line["blake3"], blake3::hash(&bytes).to_string(), "{line}");
    }
    lines
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// As `cp -R` does.
pub fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").arg(from).arg(to).status().unwrap().success());
}

/// `path` and all that is below it.
pub fn walk(path: &Path) -> Vec<PathBuf> {
    let inside = fs::read_dir(path).into_iter().flatten().flatten();
    sorted(inside.flat_map(|entry| walk(&entry.path())).chain([path.to_owned()]).collect())
}

/// Checks some fields of a JSON object.
macro_rules! assert_fields {
    ($object:expr, $($field:ident: $value:expr),+ $(,)?) => {{
        let object = &$object;
        $(assert_eq!(object[stringify!($field)], $value, "{} in {object}", stringify!($field));)+
    }};
}
pub(crate) use assert_fields;

impl Ran {
    pub fn of(command: Command, input: &[u8]) -> Self {
        let mut command = assert_cmd::Command::from_std(command);
        command.write_stdin(input).timeout(PATIENCE).output().unwrap().into()
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    /// With this status and one line, an error, that has each of these words.
    #[track_caller]
    pub fn fails(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        self.says("error: ", words)
    }

    /// With one line, a warning, that has each of these words.
    #[track_caller]
    pub fn warns(self, words: &[&str]) -> Self {
        self.succeeds().says("warning: ", words)
    }

    #[track_caller]
    pub fn says(self, start: &str, words: &[&str]) -> Self {
        let said = &self.stderr;
        assert!(said.starts_with(start) && said.lines().count() == 1, "{said}");
        assert!(words.iter().all(|word| said.contains(word)), "not all of {words:?} in: {said}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        self.stdout.parse().unwrap()
    }

    pub fn lines(&self) -> Vec<&str> {
        self.stdout.lines().collect()
    }
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [text, stderr] = [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes).into());
        Self { status: status.code(), bytes: stdout, stdout: text, stderr }
    }
}

impl Running {
    pub fn of(mut command: Command) -> Self {
        let outputs = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let [stdout, stderr] = outputs.each_ref().map(|file| file.reopen().unwrap());
        let child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn();
        Self { child: child.unwrap(), outputs }
    }

    /// On standard error, so far.
    pub fn said(&self) -> String {
        fs::read_to_string(&self.outputs[1]).unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// So far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.outputs[1]).unwrap()).into()
    }

    pub fn wait(&mut self) {
        eventually("the command ends", || self.has_ended());
    }

    pub fn finish(mut self) -> Ran {
        self.wait();
        self.stop().0
    }

    /// Sends SIGKILL unless it has ended, and says whether that is what ended it.
    pub fn stop(&mut self) -> (Ran, bool) {
        self.child.kill().unwrap();
        let status = self.child.wait().unwrap();
        let [stdout, stderr] = self.outputs.each_ref().map(|file| fs::read(file).unwrap());
        (Output { status, stdout, stderr }.into(), status.signal() == Some(libc::SIGKILL))
    }

    /// With SIGKILL.
    pub fn kill(mut self) {
        assert!(!self.has_ended(), "it ended by itself: {:?}", self.finish());
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
