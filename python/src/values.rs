//! A sample as a dict of native values.

use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyException, PyImportError, PyMemoryError, PyValueError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyByteArray, PyBytes, PyDict},
};
use tailcut::{Bytes, Sample, Value};

pub fn to_dict<'py>(py: Python<'py>, sample: &Sample) -> PyResult<Bound<'py, PyDict>> {
    to_dict_with(py, sample, |bytes| PyBytes::new(py, bytes).into_any())
}

/// `copy` gives the fields that are bytes.
pub fn to_dict_with<'py>(
    py: Python<'py>,
    sample: &Sample,
    mut copy: impl FnMut(&Bytes) -> Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (name, value) in sample.values() {
        let value = match value {
            Value::Bytes(bytes) => copy(bytes),
            _ => native(py, value).map_err(|cause| undecodable(py, sample.key(), name, cause))?,
        };
        match name {
            "data" => dict.set_item(intern!(py, "data"), value),
            // A table that was made from a WebDataset has such a column.
            "__key__" | "__index__" | "__instead_of__" => {
                dict.set_item(renamed(sample, name), value)
            }
            "__source__" if sample.source().is_some() => {
                dict.set_item(renamed(sample, name), value)
            }
            _ => dict.set_item(name, value),
        }?;
    }
    with_names(dict, sample)
}

/// Adds to a sample's fields what says which it is.
pub fn with_names<'py>(dict: Bound<'py, PyDict>, sample: &Sample) -> PyResult<Bound<'py, PyDict>> {
    let py = dict.py();
    dict.set_item(intern!(py, "__key__"), sample.key())?;
    dict.set_item(intern!(py, "__index__"), sample.index())?;
    if let Some(late) = sample.instead_of() {
        dict.set_item(intern!(py, "__instead_of__"), late)?;
    }
    Ok(dict)
}

/// `name.1`, or the next such name that no field has.
fn renamed(sample: &Sample, name: &str) -> String {
    let mut names = (1u64..).map(|number| format!("{name}.{number}"));
    names.find(|name| sample.value(name).is_none()).unwrap_or_default()
}

/// Names the sample, where Python refuses a value: a date past the year 9999, say, or broken JSON.
fn undecodable(py: Python<'_>, key: &str, field: &str, cause: PyErr) -> PyErr {
    let is_about_the_value = cause.is_instance_of::<PyException>(py)
        && !cause.is_instance_of::<PyImportError>(py)
        && !cause.is_instance_of::<PyMemoryError>(py);
    if !is_about_the_value {
        return cause;
    }
    let error = PyValueError::new_err(format!(
        "cannot decode the field {field:?} of {key:?}: {cause}; write it again, or leave it out of columns="
    ));
    error.set_cause(py, Some(cause));
    error
}

/// As [`to_dict`], for a sample that is just its bytes.
pub fn plain_dict<'py>(
    py: Python<'py>,
    index: u64,
    key: &str,
    data: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    dict.set_item(intern!(py, "data"), data)?;
    dict.set_item(intern!(py, "__key__"), key)?;
    dict.set_item(intern!(py, "__index__"), index)?;
    Ok(dict)
}

fn native<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    static MAKERS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let maker = |name: &str| {
        MAKERS
            .get_or_try_init(py, || py.import("tailcut._values").map(Bound::unbind))?
            .bind(py)
            .getattr(name)
    };
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(value) => value.into_bound_py_any(py),
        Value::Int(value) => value.into_bound_py_any(py),
        Value::UInt(value) => value.into_bound_py_any(py),
        Value::Float(value) => value.into_bound_py_any(py),
        Value::Text(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Value::List(values) => {
            let values = values.iter().map(|value| native(py, value));
            values.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Struct(fields) => {
            let dict = PyDict::new(py);
            fields.iter().try_for_each(|(name, value)| dict.set_item(name, native(py, value)?))?;
            match dict.len() == fields.len() {
                true => Ok(dict.into_any()),
                false => Err(PyValueError::new_err("two parts of a struct have one name")),
            }
        }
        Value::Map(pairs) => {
            let pairs = pairs.iter().map(|(key, value)| Ok((native(py, key)?, native(py, value)?)));
            pairs.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::BigInt(digits) => maker("integer")?.call1((digits,)),
        Value::Decimal(text) => maker("decimal")?.call1((text,)),
        Value::Date(days) => maker("day")?.call1((days,)),
        Value::Time(nanoseconds) => maker("time_of_day")?.call1((nanoseconds,)),
        Value::Timestamp { count, unit, zone } => {
            maker("moment")?.call1((count, unit.nanoseconds(), zone))
        }
        Value::Duration { count, unit } => maker("duration")?.call1((count, unit.nanoseconds())),
        // Over a bytearray, because PyTorch warns of arrays that cannot be written to.
        Value::Array { dtype, shape, data } => {
            maker("array")?.call1((PyByteArray::new(py, data), dtype, shape))
        }
        other => maker("document")?.call1((other.to_json(),)),
    }
}
