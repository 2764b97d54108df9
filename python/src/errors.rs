//! tailcut's errors as Python's own, where one fits.

use std::time::Duration;

use pyo3::{
    create_exception,
    exceptions::{
        PyConnectionError, PyFileExistsError, PyFileNotFoundError, PyOSError, PyPermissionError,
        PyTimeoutError, PyValueError,
    },
    prelude::*,
};
use tailcut::{ErrorKind, internal::without_secrets};

create_exception!(
    tailcut,
    Error,
    PyOSError,
    "Data is damaged or has changed, or the cache cannot be used."
);

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for tailcut::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let message = error.to_string();
            match error.kind() {
                ErrorKind::InvalidInput => PyValueError::new_err(message),
                ErrorKind::NotFound => PyFileNotFoundError::new_err(message),
                ErrorKind::AlreadyExists => PyFileExistsError::new_err(message),
                ErrorKind::PermissionDenied => PyPermissionError::new_err(message),
                ErrorKind::Deadline | ErrorKind::Timeout => PyTimeoutError::new_err(message),
                ErrorKind::Unavailable | ErrorKind::Throttled => {
                    PyConnectionError::new_err(message)
                }
                _ => Error::new_err(message),
            }
        })
    }
}

pub fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| PyValueError::new_err(format!("{seconds} is not a number of seconds")))
}

/// The one of `choices` that is called `text`.
pub fn choose<T: Copy>(option: &str, text: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(name, _)| *name == text).map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let message = format!("{option} is {text:?}, but must be one of {}", names.join(", "));
        PyValueError::new_err(without_secrets(&message))
    })
}
