//! A checkpoint while it is written. Its calls block on the caller's thread, without the GIL.

use std::{
    ffi::{c_char, c_int},
    path::PathBuf,
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use pyo3::{exceptions::PyValueError, ffi, prelude::*, types::PyMemoryView};
use tailcut::{SaveOptions, blocking};

use crate::{errors::OrRaise, process::Owned, warnings};

/// Writes up to this size are gathered with the GIL held: taking it back from a busy thread costs
/// 5 ms, and `json.dump` writes a token at a time.
const GATHERED: usize = 64 << 10;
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

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a signal handler raised during a wait inside the crate.
#[derive(Clone, Default)]
struct Raised(Arc<Mutex<Option<PyErr>>>);

impl Raised {
    fn handle_signals(&self) -> bool {
        let handled = Python::try_attach(|py| warnings::log(py).and_then(|()| py.check_signals()));
        let Some(Err(error)) = handled else { return false };
        *locked(&self.0) = Some(error);
        true
    }

    fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> tailcut::Result<T> + Send,
    ) -> PyResult<T> {
        let result = py.detach(work);
        let raised = locked(&self.0).take();
        raised.map_or_else(|| warnings::log(py), Err)?;
        result.or_raise()
    }
}

#[pyclass(frozen, module = "tailcut._native")]
pub struct Draft {
    open: Owned<Mutex<Option<Arc<blocking::Draft>>>>,
    raised: Raised,
    #[pyo3(get)]
    attempt: String,
}

impl Draft {
    pub fn begin(
        py: Python<'_>,
        checkpoints: &blocking::Checkpoints,
        options: SaveOptions,
    ) -> PyResult<Self> {
        let raised = Raised::default();
        let asked = raised.clone();
        let options = options.interrupt(move || asked.handle_signals());
        let draft = raised.run(py, || checkpoints.save(options))?;
        let attempt = draft.attempt().to_owned();
        Ok(Self { open: Owned::new(Mutex::new(Some(Arc::new(draft)))), raised, attempt })
    }

    fn get(&self) -> PyResult<Arc<blocking::Draft>> {
        locked(self.open.get()?).clone().ok_or_else(ended)
    }
}

fn ended() -> PyErr {
    PyValueError::new_err("the save of this checkpoint has ended")
}

#[pymethods]
impl Draft {
    fn create(&self, py: Python<'_>, path: &str) -> PyResult<DraftFile> {
        let draft = self.get()?;
        let file = self.raised.run(py, move || draft.create(path))?;
        let open = Owned::new(Mutex::new(Some(Open { file, gathered: Vec::new() })));
        Ok(DraftFile { open, raised: self.raised.clone() })
    }

    fn copy(&self, py: Python<'_>, sources: Vec<PathBuf>) -> PyResult<()> {
        let draft = self.get()?;
        self.raised.run(py, move || draft.copy(sources))
    }

    fn folder(&self, py: Python<'_>) -> PyResult<PathBuf> {
        let draft = self.get()?;
        self.raised.run(py, move || draft.folder())
    }

    fn stage(&self, py: Python<'_>) -> PyResult<()> {
        let draft = locked(self.open.get()?).take().ok_or_else(ended)?;
        let staged =
            self.raised.run(py, || Arc::into_inner(draft).map(|it| it.stage()).transpose());
        staged?.map(drop).ok_or_else(|| {
            PyValueError::new_err("the checkpoint is not saved: a thread is still adding to it")
        })
    }

    /// Does nothing in a forked child.
    fn abandon(&self) {
        if let Some(draft) = self.open.get().ok().and_then(|open| locked(open).take()) {
            // A writer that waits for the GIL may hold a lock that the drop needs.
            Python::try_attach(|py| py.detach(|| drop(draft)));
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.abandon();
    }
}

struct Open {
    file: tailcut::DraftFile,
    gathered: Vec<u8>,
}

impl Open {
    fn append(&mut self, bytes: &[u8]) -> tailcut::Result<()> {
        self.file.append(&self.gathered)?;
        self.gathered.clear();
        self.file.append(bytes)
    }
}

/// Its lock is held for long, so it is waited for only without the GIL.
#[pyclass(frozen, module = "tailcut._native")]
pub struct DraftFile {
    open: Owned<Mutex<Option<Open>>>,
    raised: Raised,
}

#[pymethods]
impl DraftFile {
    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
        let open = self.open.get()?;
        with_bytes(data, |bytes| {
            if let Ok(Some(open)) = open.try_lock().as_deref_mut()
                && open.gathered.len() + bytes.len() <= GATHERED
            {
                open.gathered.extend_from_slice(bytes);
                return Ok(bytes.len());
            }
            for piece in bytes.chunks(PIECE) {
                let append = || locked(open).as_mut().map(|open| open.append(piece)).transpose();
                self.raised.run(py, append)?.ok_or_else(ended)?;
                py.check_signals()?;
            }
            Ok(bytes.len())
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let open = self.open.get()?;
        self.raised.run(py, || {
            let Some(mut open) = locked(open).take() else { return Ok(()) };
            open.append(&[])?;
            open.file.close()
        })
    }
}

impl Drop for DraftFile {
    fn drop(&mut self) {
        // Dropping closes the file, which must not enter the draft without its last bytes.
        if let Some(mut open) = self.open.get().ok().and_then(|open| locked(open).take()) {
            Python::try_attach(|py| py.detach(move || drop(open.append(&[]))));
        }
    }
}
