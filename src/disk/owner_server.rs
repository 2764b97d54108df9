//! Owning a folder: its lock, and the socket through which other processes join.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io,
    net::Shutdown,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::Path,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, poll};

use super::{
    folder::Folder,
    owner::Owner,
    protocol::{self, CapacityRequest, Reply, Request},
};
use crate::{Result, sys::Lock};

/// A thread serves each. Any more are turned away, and go on without the owner.
const MAX_JOINED: usize = 1024;
const OWN_SESSION: u64 = 0;

struct ServerState {
    /// `None` once the folder has been given up.
    owner: Mutex<Option<Owner>>,
    joined: Mutex<BTreeMap<u64, Arc<UnixStream>>>,
    last_left: Mutex<Instant>,
}

pub(super) struct OwnerServer {
    state: Arc<ServerState>,
    /// Shutting this down ends the thread.
    accepting: Option<(UnixStream, JoinHandle<()>)>,
}

impl OwnerServer {
    /// `None` if the folder has an owner.
    pub fn start(folder: &Arc<Folder>, capacity_request: CapacityRequest) -> Result<Option<Self>> {
        let owner = Owner::open(folder.clone()).map_err(|error| folder.error(&error))?;
        let Some(mut owner) = owner else { return Ok(None) };
        owner.answer(OWN_SESSION, Request::SetCapacity(capacity_request));
        let (owner, last_left) = (Mutex::new(Some(owner)), Mutex::new(Instant::now()));
        let state = Arc::new(ServerState { owner, joined: Mutex::default(), last_left });
        let accepting = folder.with_socket(|path| listen(path, state.clone()));
        if let Err(error) = &accepting {
            let folder = folder.path().display();
            tracing::warn!("other processes cannot share the cache folder {folder}: {error}");
        }
        Ok(Some(Self { state, accepting: accepting.ok() }))
    }

    pub fn answer(&self, request: Request) -> Option<Reply> {
        self.state.answer(OWN_SESSION, request)
    }

    /// Returns once nobody has been joined for `idle`, or the folder is gone.
    pub fn wait_until_idle(&self, idle: Duration) {
        loop {
            thread::sleep(Duration::from_millis(100));
            let alone = self.state.joined.locked().is_empty()
                && self.state.last_left.locked().elapsed() >= idle;
            if alone || self.state.owner.locked().as_ref().is_none_or(Owner::is_deleted) {
                return;
            }
        }
    }
}

impl Drop for OwnerServer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.accepting.take() {
            let _ = stop.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
        let owner = self.state.owner.locked().take();
        if let Some(mut owner) = owner.filter(|owner| !owner.is_deleted()) {
            owner.leave(OWN_SESSION);
            let _ = owner.folder.with_socket(|path| fs::remove_file(path));
        }
        for stream in self.state.joined.locked().values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl ServerState {
    fn answer(&self, session: u64, request: Request) -> Option<Reply> {
        Some(self.owner.locked().as_mut()?.answer(session, request))
    }

    fn leave(&self, session: u64) {
        if let Some(owner) = self.owner.locked().as_mut() {
            owner.leave(session);
        }
        *self.last_left.locked() = Instant::now();
        self.joined.locked().remove(&session);
    }
}

fn listen(path: &Path, state: Arc<ServerState>) -> io::Result<(UnixStream, JoinHandle<()>)> {
    let _ = fs::remove_file(path);
    let (listener, (stop, stopped)) = (UnixListener::bind(path)?, UnixStream::pair()?);
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    let thread = thread::Builder::new().name("tailcut-owner".into());
    Ok((stop, thread.spawn(move || accept(&state, &listener, &stopped))?))
}

fn accept(state: &Arc<ServerState>, listener: &UnixListener, stopped: &UnixStream) {
    for session in OWN_SESSION + 1.. {
        let mut watched =
            [PollFd::new(listener, PollFlags::IN), PollFd::new(stopped, PollFlags::IN)];
        if poll(&mut watched, None).is_ok() && !watched[1].revents().is_empty() {
            return;
        }
        let Ok((stream, _)) = listener.accept() else {
            // Most likely out of descriptors, and the listener stays readable.
            thread::sleep(Duration::from_millis(10));
            continue;
        };
        let (stream, mut joined) = (Arc::new(stream), state.joined.locked());
        if joined.len() < MAX_JOINED {
            let (state, served) = (state.clone(), stream.clone());
            let serve = move || {
                let _ = serve_client(&state, session, &served);
                state.leave(session);
            };
            if thread::Builder::new().name("tailcut-joined".into()).spawn(serve).is_ok() {
                joined.insert(session, stream);
            }
        }
    }
}

fn serve_client(state: &ServerState, session: u64, mut stream: &UnixStream) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    if protocol::greet(&mut stream)? == protocol::VERSION {
        while let Some(reply) = state.answer(session, protocol::receive(&mut stream)?) {
            protocol::send(&mut stream, &reply)?;
        }
    }
    Ok(())
}
