//! A checkpoint while it is written. Its calls block on the caller's thread, without the GIL.

use std::{
    ffi::{c_char, c_int},
    path::PathBuf,
    ptr,
    sync::{Arc, Mutex},
};

use pyo3::{exceptions::PyValueError, ffi, prelude::*, types::PyMemoryView};
use tailcut::{blocking, internal::Lock};

use crate::{process::ProcessBound, waiting::run_blocking};

/// Signals are handled between pieces of this size.
const PIECE: usize = 64 << 20;

unsafe extern "C" {
    /// The one way to a buffer's bytes in the stable ABI of Python 3.10, and kept in it for good.
    fn PyObject_AsReadBuffer(
        object: *mut ffi::PyObject,
        start: *mut *const c_char,
        len: *mut ffi::Py_ssize_t,
    ) -> c_int;
}

/// Lends the bytes of any contiguous buffer, without a copy.
fn with_bytes<T>(data: &Bound<'_, PyAny>, read: impl FnOnce(&[u8]) -> PyResult<T>) -> PyResult<T> {
    let view = PyMemoryView::from(data)?;
    let (mut start, mut len) = (ptr::null(), 0);
    // SAFETY: the thread is attached, and all three pointers are to live values.
    if unsafe { PyObject_AsReadBuffer(view.as_ptr(), &mut start, &mut len) } != 0 {
        return Err(PyErr::fetch(data.py()));
    }
    if len <= 0 {
        return read(&[]);
    }
    // SAFETY: `view` is ours alone and outlives the call, so the memory is neither freed nor
    // resized. As with any file, the caller must not change it while it is being written.
    read(unsafe { std::slice::from_raw_parts(start.cast(), len as usize) })
}

#[pyclass(frozen, module = "tailcut._native")]
pub struct Draft {
    open: ProcessBound<Mutex<Option<Arc<blocking::Draft>>>>,
    #[pyo3(get)]
    attempt: String,
}

impl Draft {
    pub fn new(draft: blocking::Draft) -> Self {
        let attempt = draft.attempt().to_owned();
        Self { open: ProcessBound::new(Mutex::new(Some(Arc::new(draft)))), attempt }
    }

    fn get(&self) -> PyResult<Arc<blocking::Draft>> {
        self.open.get()?.locked().clone().ok_or_else(ended)
    }
}

/// Dropping a file closes it, and a writer that waits for the GIL may hold a lock that a drop needs.
fn drop_without_gil<T: Send>(open: &ProcessBound<Mutex<Option<T>>>) {
    if let Some(value) = open.get().ok().and_then(|open| open.locked().take()) {
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

fn ended() -> PyErr {
    PyValueError::new_err("the save of this checkpoint has ended")
}

#[pymethods]
impl Draft {
    fn create(&self, py: Python<'_>, path: &str) -> PyResult<DraftFile> {
        let draft = self.get()?;
        let file = run_blocking(py, move || draft.create(path))?;
        Ok(DraftFile(ProcessBound::new(Mutex::new(Some(file)))))
    }

    fn copy(&self, py: Python<'_>, sources: Vec<PathBuf>) -> PyResult<()> {
        let draft = self.get()?;
        run_blocking(py, move || draft.copy(sources))
    }

    fn folder(&self, py: Python<'_>) -> PyResult<PathBuf> {
        let draft = self.get()?;
        run_blocking(py, move || draft.folder())
    }

    fn stage(&self, py: Python<'_>) -> PyResult<()> {
        let draft = self.open.get()?.locked().take().ok_or_else(ended)?;
        let draft = Arc::into_inner(draft).ok_or_else(|| {
            PyValueError::new_err("the checkpoint is not saved: a thread is still adding to it")
        })?;
        run_blocking(py, || draft.stage().map(drop))
    }

    /// Does nothing in a forked child.
    fn abandon(&self) {
        drop_without_gil(&self.open);
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// Its lock is held for long, so it is waited for only without the GIL.
#[pyclass(frozen, module = "tailcut._native")]
pub struct DraftFile(ProcessBound<Mutex<Option<tailcut::DraftFile>>>);

#[pymethods]
impl DraftFile {
    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
        let open = self.0.get()?;
        with_bytes(data, |bytes| {
            // Small writes keep the GIL: taking it back from a busy thread costs 5 ms, and
            // `json.dump` writes a token at a time.
            if let Ok(Some(file)) = open.try_lock().as_deref_mut()
                && file.try_buffer(bytes)
            {
                return Ok(bytes.len());
            }
            for piece in bytes.chunks(PIECE) {
                let append = || open.locked().as_mut().map(|file| file.append(piece)).transpose();
                run_blocking(py, append)?.ok_or_else(ended)?;
                py.check_signals()?;
            }
            Ok(bytes.len())
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let open = self.0.get()?;
        run_blocking(py, || open.locked().take().map_or(Ok(()), tailcut::DraftFile::close))
    }
}

impl Drop for DraftFile {
    fn drop(&mut self) {
        drop_without_gil(&self.0);
    }
}
