//! Passes the crate's warnings to `logging`.
//!
//! They wait here for a Python thread to come by. A thread of tailcut's that took the GIL could
//! hang the interpreter's exit.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use pyo3::prelude::*;
use tailcut::internal::printable;

use crate::command::output::on_warning;

const MAX_WAITING: usize = 64;

/// Each with its process, so that a forked child does not repeat its parent's. The lock is only
/// ever tried, since a fork may leave it held for good.
static WAITING: Mutex<Vec<(u32, String)>> = Mutex::new(Vec::new());
static ANY: AtomicBool = AtomicBool::new(false);

fn keep(message: String) {
    let message = printable(&message);
    let waiting =
        (0..1000).find_map(|_| WAITING.try_lock().inspect_err(|_| std::thread::yield_now()).ok());
    if let Some(mut waiting) = waiting.filter(|waiting| waiting.len() < MAX_WAITING) {
        waiting.push((std::process::id(), message));
        ANY.store(true, Ordering::Release);
    }
}

/// Not at import, because the command prints its warnings itself.
pub fn collect() {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if !BEGUN.swap(true, Ordering::Relaxed) {
        on_warning(keep);
    }
}

pub fn log(py: Python<'_>) -> PyResult<()> {
    if !ANY.load(Ordering::Acquire) {
        return Ok(());
    }
    let taken = WAITING.try_lock().map(|mut waiting| {
        ANY.store(false, Ordering::Release);
        std::mem::take(&mut *waiting)
    });
    for (_, message) in
        taken.unwrap_or_default().into_iter().filter(|(process, _)| *process == std::process::id())
    {
        py.import("logging")?
            .call_method1("getLogger", ("tailcut",))?
            .call_method1("warning", ("%s", message))?;
    }
    Ok(())
}
