//! Passes the crate's warnings to `logging`.
//!
//! They wait here for a Python thread to come by. A thread of tailcut's that took the GIL could
//! hang the interpreter's exit.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use pyo3::prelude::*;
use tailcut::internal::{Lock, PerProcess, printable};

use crate::command::output::on_warning;

const MAX_WAITING: usize = 64;

/// A forked child does not repeat its parent's.
static WAITING: PerProcess<Mutex<Vec<String>>> = PerProcess::new();

fn keep(message: String) {
    let (message, mut waiting) = (printable(&message), WAITING.get().locked());
    if waiting.len() < MAX_WAITING {
        waiting.push(message);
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
    let waiting = std::mem::take(&mut *WAITING.get().locked());
    for message in waiting {
        py.import("logging")?
            .call_method1("getLogger", ("tailcut",))?
            .call_method1("warning", ("%s", message))?;
    }
    Ok(())
}
