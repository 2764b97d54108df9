//! Python's own buffers, filled before any Python code has seen them.

use std::{ffi::c_char, mem::MaybeUninit};

use pyo3::{ffi, prelude::*};

pub struct Uninit<'py> {
    /// A `bytes` or a `bytearray`. It must be filled before it is handed on.
    pub object: Bound<'py, PyAny>,
    start: *mut c_char,
    len: usize,
}

impl<'py> Uninit<'py> {
    pub fn bytes(py: Python<'py>, len: usize) -> PyResult<Self> {
        // SAFETY: the GIL is held. Given no string, the first call returns a new reference to a
        // `bytes` with its contents unset, or null with an exception, which is taken here.
        unsafe {
            let made = ffi::PyBytes_FromStringAndSize(std::ptr::null(), len.try_into()?);
            let object = Bound::from_owned_ptr_or_err(py, made)?;
            Ok(Self { start: ffi::PyBytes_AsString(made), object, len })
        }
    }

    pub fn bytearray(py: Python<'py>, len: usize) -> PyResult<Self> {
        // SAFETY: as for `bytes`.
        unsafe {
            let made = ffi::PyByteArray_FromStringAndSize(std::ptr::null(), len.try_into()?);
            let object = Bound::from_owned_ptr_or_err(py, made)?;
            Ok(Self { start: ffi::PyByteArray_AsString(made), object, len })
        }
    }

    pub fn buffer(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the object has `len` bytes, which stay where they are while nobody else has it.
        // Only an empty one's are shared, and the collector looks into neither type.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}
