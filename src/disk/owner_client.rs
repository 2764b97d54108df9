//! A process's connection to the folder's owner, whoever that is: own, join, take over, or go without.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::OsString,
    fs::File,
    io::{self, ErrorKind as Io},
    os::unix::{net::UnixStream, process::CommandExt},
    process::{Child, Command, Stdio},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    folder::{Folder, Name, unusable},
    owner_server::OwnerServer,
    protocol::{self, CapacityRequest, Hold, Reply, Request, VERSION},
};
use crate::{
    Error, Result,
    sys::{Claim, Lock, may_block},
};

/// An owner that takes longer to answer is bypassed until it answers again.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long a new owner may take to start.
const START: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(250);
/// How often the allocator is asked to give back what has been freed.
const TRIM: Duration = Duration::from_secs(60);
const RENEW: Duration = Duration::from_secs(10);
/// A dataset that has not been read for this long is no longer in use, and loses its pins.
pub(crate) const UNUSED_AFTER: Duration = Duration::from_secs(600);
/// The byte of the claims file that whoever starts a server holds.
const STARTER: u64 = 1 << 32;

enum Peer {
    Own(OwnerServer),
    Joined(UnixStream),
    /// The next call finds an owner, or becomes one.
    Lost,
    /// Calls fail at once, and the renewer tries again.
    Bypassed(Error),
    Closed,
}

/// What one open dataset holds.
#[derive(Default)]
pub(super) struct Usage {
    pub dataset: u64,
    table: Option<Name>,
    /// Set by every read, and cleared by the renewer.
    touched: AtomicBool,
    /// Pinned segments, with a count of pins.
    pins: Mutex<BTreeMap<u64, usize>>,
}

impl Usage {
    /// Says whether the segment had no pin.
    pub fn pin(&self, segment: u64) -> bool {
        *self.pins.locked().entry(segment).and_modify(|count| *count += 1).or_insert(1) == 1
    }

    pub fn unpin(&self, segment: u64) {
        if let Entry::Occupied(mut count) = self.pins.locked().entry(segment) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub fn touch(&self) {
        // Loaded first, so that readers on many cores do not fight over the cache line.
        if !self.touched.load(Ordering::Relaxed) {
            self.touched.store(true, Ordering::Relaxed);
        }
    }
}

struct Connection {
    peer: Peer,
    /// What this peer was last told, and when.
    told: Option<(Hold, Instant)>,
}

pub(super) struct OwnerClient {
    pub folder: Arc<Folder>,
    /// Sent to the first owner only: by the time of a takeover, others may have set another.
    capacity_request: Mutex<CapacityRequest>,
    server: Option<Vec<OsString>>,
    /// Kept to be waited for.
    started: Mutex<Option<Child>>,
    connection: Mutex<Connection>,
    usages: Mutex<Vec<(Weak<Usage>, Instant)>>,
    renewer: Mutex<Option<thread::Thread>>,
    /// Tells a new owner that somebody is about to say what it holds.
    presence: Mutex<Option<File>>,
}

impl OwnerClient {
    /// Succeeds even if there is no owner to be had, since the folder can still be read.
    pub fn open(
        folder: Arc<Folder>,
        capacity_request: CapacityRequest,
        server: Option<Vec<OsString>>,
    ) -> Result<Arc<Self>> {
        let owner = Arc::new(Self {
            folder,
            capacity_request: Mutex::new(capacity_request),
            server,
            started: Mutex::default(),
            connection: Mutex::new(Connection { peer: Peer::Lost, told: None }),
            usages: Mutex::default(),
            renewer: Mutex::default(),
            presence: Mutex::default(),
        });
        owner.connection.locked().peer = owner.find_owner();
        let marker = File::open(owner.folder.marker()).ok();
        *owner.presence.locked() = marker.filter(|marker| marker.try_lock_shared().is_ok());
        let weak = Arc::downgrade(&owner);
        let renewer =
            thread::Builder::new().name("tailcut-link".into()).spawn(move || renew(&weak));
        *owner.renewer.locked() =
            Some(renewer.map_err(|error| owner.folder.error(&error))?.thread().clone());
        Ok(owner)
    }

    /// The owner learns of it with the next call, and forgets it when the result is dropped.
    pub fn hold(&self, dataset: u64, table: Option<Name>) -> Arc<Usage> {
        let usage = Arc::new(Usage { dataset, table, ..Usage::default() });
        self.usages.locked().push((Arc::downgrade(&usage), Instant::now()));
        usage
    }

    pub fn call(&self, request: Request) -> Result<Reply> {
        // Destructors call this too, wherever the last handle is dropped.
        may_block(|| self.exchange(Some(request)))
    }

    /// For a request that an earlier owner does not know, and that must not cost the connection.
    pub fn ask_apart(&self, request: &Request) -> Option<Reply> {
        may_block(|| {
            if let peer @ Peer::Own(_) = &self.connection.locked().peer {
                return peer.ask(request).ok();
            }
            self.join(CapacityRequest::default()).ok()?.ok()?.ask(request).ok()
        })
    }

    /// Tells the owner now what this process holds.
    pub fn sync(&self) {
        let _ = self.exchange(None);
    }

    pub fn close(&self) {
        // First, so that a call that fails because of this finds it closed.
        let renewer = self.renewer.locked().take();
        // A forked child may have the file open too, and would keep the lock.
        self.presence.locked().take().inspect(|marker| drop(marker.unlock()));
        self.connection.locked().peer = Peer::Closed;
        // Servers outlive their starter's handle, and are waited for when a later one closes. The
        // lock is only tried, since a fork may leave it held for good.
        static UNWAITED: Mutex<Vec<Child>> = Mutex::new(Vec::new());
        if let Ok(mut unwaited) = UNWAITED.try_lock() {
            unwaited.extend(self.started.try_lock().ok().and_then(|mut started| started.take()));
            unwaited.retain_mut(|server| matches!(server.try_wait(), Ok(None)));
        }
        if let Some(renewer) = renewer {
            renewer.unpark();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.renewer.locked().is_none()
    }

    /// The socket, for a forked child to close.
    pub fn descriptor(&self) -> Option<std::os::fd::RawFd> {
        match &self.connection.try_lock().ok()?.peer {
            Peer::Joined(stream) => Some(std::os::fd::AsRawFd::as_raw_fd(stream)),
            _ => None,
        }
    }

    fn exchange(&self, request: Option<Request>) -> Result<Reply> {
        let mut connection = self.connection.locked();
        let mut takeovers = 0;
        loop {
            match &connection.peer {
                Peer::Closed => return Err(unusable("the cache is closed")),
                Peer::Bypassed(error) => return Err(error.clone()),
                Peer::Lost => *connection = Connection { peer: self.find_owner(), told: None },
                _ => match self.deliver(&mut connection, request.as_ref()) {
                    Ok(reply) => return Ok(reply),
                    Err(error) if is_silence(&error) || takeovers == 8 => {
                        connection.peer = Peer::Bypassed(self.silent())
                    }
                    Err(_) => (connection.peer, takeovers) = (Peer::Lost, takeovers + 1),
                },
            }
        }
    }

    fn deliver(&self, connection: &mut Connection, request: Option<&Request>) -> io::Result<Reply> {
        let hold = self.current_hold();
        if connection.told.as_ref().is_none_or(|(told, at)| *told != hold || at.elapsed() >= RENEW)
        {
            connection.peer.ask(&Request::Hold(hold.clone()))?;
            connection.told = Some((hold, Instant::now()));
        }
        request.map_or(Ok(Reply::Done), |request| connection.peer.ask(request))
    }

    fn current_hold(&self) -> Hold {
        let mut hold = Hold { process: std::process::id(), ..Hold::default() };
        self.usages.locked().retain_mut(|(usage, read_at)| {
            let Some(usage) = usage.upgrade() else { return false };
            if usage.touched.swap(false, Ordering::Relaxed) {
                *read_at = Instant::now();
            }
            hold.files.extend(usage.table);
            if read_at.elapsed() < UNUSED_AFTER {
                hold.datasets.push(usage.dataset);
                let pins = usage.pins.locked();
                hold.files.extend(pins.keys().map(|&id| Name::segment(usage.dataset, id)));
            }
            true
        });
        hold
    }

    /// Joins the owner, becomes it or starts it, or else bypasses it.
    fn find_owner(&self) -> Peer {
        let (began, mut starter) = (Instant::now(), None);
        loop {
            match self.try_owner(&mut starter) {
                Ok(Some(peer)) => {
                    *self.capacity_request.locked() = CapacityRequest::default();
                    return peer;
                }
                Ok(None) if began.elapsed() > START => return Peer::Bypassed(self.silent()),
                Ok(None) => thread::sleep(Duration::from_millis(1) + began.elapsed() / 20),
                Err(error) => return Peer::Bypassed(error),
            }
        }
    }

    /// `None` while an owner is starting or ending.
    fn try_owner(&self, starter: &mut Option<Claim>) -> Result<Option<Peer>> {
        let capacity_request = *self.capacity_request.locked();
        match (self.join(capacity_request), &self.server) {
            (Ok(joined), _) => joined.map(Some),
            (Err(error), _) if is_silence(&error) => Err(self.silent()),
            (_, Some(server)) => self.start_server(server, starter).map(|()| None),
            (_, None) => Ok(OwnerServer::start(&self.folder, capacity_request)?.map(Peer::Own)),
        }
    }

    fn join(&self, capacity_request: CapacityRequest) -> io::Result<Result<Peer>> {
        let mut stream = self.folder.with_socket(|path| UnixStream::connect(path))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        let version = protocol::greet(&mut stream)?;
        if version != VERSION {
            return Ok(Err(unusable(format_args!(
                "the cache folder {} is owned by a tailcut that speaks protocol version {version}, and this one speaks {VERSION}; end that job, or choose another folder",
                self.folder.path().display()
            ))));
        }
        let peer = Peer::Joined(stream);
        peer.ask(&Request::SetCapacity(capacity_request)).map(|_| Ok(peer))
    }

    /// Starts a server, unless one is on its way. `starter` is this call's right to do so.
    fn start_server(&self, server: &[OsString], starter: &mut Option<Claim>) -> Result<()> {
        let failed = |error: io::Error| self.folder.error(&error);
        let mut started = self.started.locked();
        let ended = match started.as_mut().map(Child::try_wait) {
            Some(Ok(None)) => return Ok(()),
            ended => ended.and_then(|status| status.ok()??.code()),
        };
        *started = None;
        if starter.is_none() {
            let claims = Arc::new(self.folder.open_claims().map_err(failed)?);
            *starter = Claim::take(&claims, STARTER..STARTER + 1);
        } else if ended.is_some_and(|code| code != 0) {
            let why = "\"tailcut serve\" failed on it; run that command to see why";
            return Err(self.folder.error(&why));
        }
        let owned = File::open(self.folder.lock()).is_ok_and(|it| it.try_lock_shared().is_err());
        let Some((program, arguments)) = server.split_first() else { return Ok(()) };
        if starter.is_some() && !owned {
            let mut command = Command::new(program);
            command.args(arguments).arg("--cache-dir").arg(self.folder.path());
            command.arg("--engine").arg(self.folder.engine().to_string());
            // It needs no credentials and no settings, and may outlive this job.
            let needed = |(name, _): &(OsString, OsString)| {
                let name = name.to_string_lossy();
                ["LD_", "DYLD_", "PYTHONHOME"].iter().any(|start| name.starts_with(start))
            };
            command.env_clear().envs(std::env::vars_os().filter(needed));
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            // In a group of its own, so that Ctrl-C on this job does not end it for the others.
            *started = Some(command.process_group(0).spawn().map_err(failed)?);
        }
        Ok(())
    }

    fn silent(&self) -> Error {
        unusable(format_args!(
            "the process that owns the cache folder {} does not answer",
            self.folder.path().display()
        ))
    }
}

impl Peer {
    fn ask(&self, request: &Request) -> io::Result<Reply> {
        match self {
            Self::Own(server) => {
                server.answer(request.clone()).ok_or_else(|| Io::BrokenPipe.into())
            }
            Self::Joined(stream) => protocol::send(&mut Quiet(stream), request)
                .and_then(|()| protocol::receive(&mut &*stream)),
            _ => Err(Io::NotConnected.into()),
        }
    }

    /// An owner only ever answers, so anything to read between calls means that it has hung up.
    fn has_hung_up(&self) -> bool {
        let Self::Joined(stream) = self else { return false };
        poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&Timespec::default()))
            .is_ok_and(|ready| ready > 0)
    }
}

/// Writes to an owner that may be gone, in a program that may not ignore SIGPIPE.
struct Quiet<'a>(&'a UnixStream);

impl io::Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let socket = std::os::fd::AsRawFd::as_raw_fd(self.0);
        // SAFETY: the pointer and length are those of a live slice, and the socket is open.
        let sent =
            unsafe { libc::send(socket, bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn is_silence(error: &io::Error) -> bool {
    matches!(error.kind(), Io::WouldBlock | Io::TimedOut)
}

/// Renews the hold, takes over from an owner that has ended, and returns to one that was silent.
fn renew(owner: &Weak<OwnerClient>) {
    let (mut retry_at, mut pause) = (Instant::now(), Duration::from_secs(1));
    let mut trimmed = Instant::now();
    loop {
        thread::park_timeout(TICK);
        if trimmed.elapsed() >= TRIM {
            crate::sys::give_memory_back();
            trimmed = Instant::now();
        }
        let Some(owner) = owner.upgrade() else { return };
        let mut connection = owner.connection.locked();
        match &connection.peer {
            Peer::Closed => return,
            Peer::Bypassed(_) if Instant::now() < retry_at => continue,
            Peer::Bypassed(_) => {
                // Callers must not wait for this.
                drop(connection);
                let peer = owner.find_owner();
                connection = owner.connection.locked();
                if let Peer::Bypassed(_) = peer {
                    // Each try leaves a connection in a stopped owner's backlog, which must not fill.
                    pause = (pause * 2).min(Duration::from_secs(60));
                } else if let Peer::Bypassed(_) = connection.peer {
                    (*connection, pause) =
                        (Connection { peer, told: None }, Duration::from_secs(1));
                }
                retry_at = Instant::now() + pause;
            }
            peer if peer.has_hung_up() => connection.peer = Peer::Lost,
            _ => {}
        }
        drop(connection);
        owner.sync();
    }
}
