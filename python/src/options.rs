//! Python's arguments, as the crate's builders take them.

use std::{str::FromStr, time::Duration};

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    pybacked::PyBackedBytes,
};
use tailcut::{Mirror, internal::without_secrets};

pub use crate::command::options::{Given, ON_ERROR, ON_LATE, PARTITION, REFRESH, SHUFFLE};
use crate::errors::exception;

/// One of the dataclasses of `tailcut._options`.
#[derive(FromPyObject)]
pub struct Options<'py>(Bound<'py, PyAny>);

impl<'py> Options<'py> {
    pub fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        self.0.getattr(name)?.extract().map_err(|cause: T::Error| {
            let error = PyTypeError::new_err(format!("failed to extract field Options.{name}"));
            error.set_cause(self.0.py(), Some(cause.into()));
            error
        })
    }

    pub fn parse<T: FromStr<Err = tailcut::Error>>(&self, name: &str) -> PyResult<Option<T>> {
        self.get::<Option<String>>(name)?.map(|text| text.parse().map_err(exception)).transpose()
    }

    /// The one of `choices` that the option names.
    pub fn choose<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> PyResult<Option<T>> {
        let Some(text) = self.get::<Option<String>>(name)? else { return Ok(None) };
        if let Some(&(_, choice)) = choices.iter().find(|(word, _)| *word == text) {
            return Ok(Some(choice));
        }
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let message = format!("{name} is {text:?}, but must be one of {}", words.join(", "));
        Err(PyValueError::new_err(without_secrets(&message)))
    }

    pub fn duration(&self, name: &str) -> PyResult<Option<Duration>> {
        let named =
            |error: PyErr| PyValueError::new_err(format!("{name}: {}", error.value(self.0.py())));
        self.get::<Option<f64>>(name)?.map(duration).transpose().map_err(named)
    }
}

/// Lists of numbers come packed, as `array("Q")` has them.
pub fn unpack(bytes: PyBackedBytes) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}

pub fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| PyValueError::new_err(format!("{seconds} is not a number of seconds")))
}

/// The mirrors that `mirror=` and `trust_mirror=` name.
pub fn mirrors(texts: Vec<String>, trusted: bool) -> impl Iterator<Item = Mirror> {
    texts.into_iter().flat_map(|text| Mirror::list(&text)).map(move |it| it.trusted(trusted))
}
