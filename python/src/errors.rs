//! tailcut's errors as Python's own, where one fits.

use pyo3::{
    create_exception,
    exceptions::{
        PyConnectionError, PyFileExistsError, PyFileNotFoundError, PyOSError, PyPermissionError,
        PyTimeoutError, PyValueError,
    },
    prelude::*,
};
use tailcut::ErrorKind;

create_exception!(
    tailcut,
    Error,
    PyOSError,
    "Data is damaged or has changed, or the cache cannot be used."
);

pub fn exception(error: tailcut::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::InvalidInput => PyValueError::new_err(message),
        ErrorKind::NotFound => PyFileNotFoundError::new_err(message),
        ErrorKind::AlreadyExists => PyFileExistsError::new_err(message),
        ErrorKind::PermissionDenied => PyPermissionError::new_err(message),
        ErrorKind::Deadline | ErrorKind::Timeout => PyTimeoutError::new_err(message),
        ErrorKind::Unavailable | ErrorKind::Throttled => PyConnectionError::new_err(message),
        _ => Error::new_err(message),
    }
}
