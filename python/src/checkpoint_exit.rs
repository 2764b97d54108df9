//! Fails a process that is already exiting. Python's `atexit` functions cannot, short of skipping
//! the rest of the interpreter's shutdown.

use std::ptr;

use pyo3::prelude::*;

extern "C" fn fail() {
    // SAFETY: a null stream stands for all of them, and an exit handler may call `_exit`.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(1)
    }
}

/// Makes the exit status 1, once the interpreter has shut down. Only glibc tells what the status
/// would have been, so only there another failure keeps its own.
#[pyfunction]
pub fn fail_at_exit() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_int, c_void};

        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn unless_failed(status: c_int, _: *mut c_void) {
            if status == 0 {
                fail();
            }
        }
        // SAFETY: Python never unloads a module, so the handler is still there at the exit.
        unsafe { on_exit(unless_failed, ptr::null_mut()) };
    }
    #[cfg(not(target_env = "gnu"))]
    {
        // SAFETY: Python never unloads a module, so the handler is still there at the exit.
        unsafe { libc::atexit(fail) };
    }
}
