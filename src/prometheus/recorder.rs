//! The global recorder, which a forked child lets go of.
//!
//! The child's copy of the exporter may have been locked at the fork, and has no thread to empty
//! its histograms. Its copy of the socket would keep the port from the next job.

use std::{
    net::SocketAddr,
    os::fd::RawFd,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, Ordering},
    },
};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_exporter_prometheus::PrometheusRecorder;

use crate::{Error, Result};

pub(super) struct Endpoint {
    pub exporter: PrometheusRecorder,
    pub address: SocketAddr,
    /// Open for as long as the process lives.
    pub socket: RawFd,
}

static CURRENT: AtomicPtr<Endpoint> = AtomicPtr::new(std::ptr::null_mut());

pub(super) fn current() -> Option<&'static Endpoint> {
    // SAFETY: the pointer is null or comes from a box that is never freed.
    unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
}

/// Says whether this is the process's first, and so took effect.
pub(super) fn install(endpoint: Endpoint) -> Result<bool> {
    static IS_GLOBAL: OnceLock<bool> = OnceLock::new();
    let is_global = IS_GLOBAL.get_or_init(|| {
        // SAFETY: the handler only swaps a pointer and closes a descriptor, as a child may.
        unsafe { libc::pthread_atfork(None, None, Some(release_in_child)) };
        metrics::set_global_recorder(ThisProcess).is_ok()
    });
    if !is_global {
        return Err(Error::invalid(
            "cannot serve metrics, as the program has a recorder of its own; tailcut's go to that one",
        ));
    }
    let (none, endpoint) = (std::ptr::null_mut(), Box::into_raw(Box::new(endpoint)));
    Ok(CURRENT.compare_exchange(none, endpoint, Ordering::AcqRel, Ordering::Acquire).is_ok())
}

extern "C" fn release_in_child() {
    if let Some(endpoint) = current() {
        CURRENT.store(std::ptr::null_mut(), Ordering::Release);
        // SAFETY: the socket's owner is a task of the parent's runtime, which a child neither runs
        // nor drops.
        unsafe { libc::close(endpoint.socket) };
    }
}

struct ThisProcess;

fn exporter() -> &'static dyn Recorder {
    match current() {
        Some(endpoint) => &endpoint.exporter,
        None => &metrics::NoopRecorder,
    }
}

impl Recorder for ThisProcess {
    fn describe_counter(&self, key: KeyName, unit: Option<Unit>, help: SharedString) {
        exporter().describe_counter(key, unit, help);
    }

    fn describe_gauge(&self, key: KeyName, unit: Option<Unit>, help: SharedString) {
        exporter().describe_gauge(key, unit, help);
    }

    fn describe_histogram(&self, key: KeyName, unit: Option<Unit>, help: SharedString) {
        exporter().describe_histogram(key, unit, help);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        exporter().register_counter(key, metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        exporter().register_gauge(key, metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        exporter().register_histogram(key, metadata)
    }
}
