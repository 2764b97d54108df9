//! Subsets, sums and pairs of datasets, as `tailcut._unwrap` describes them.

use pyo3::{prelude::*, pybacked::PyBackedBytes};
use tailcut::{LoaderBuilder, internal};

use crate::{dataset::Dataset, errors::exception, options::unpack};

#[derive(FromPyObject)]
pub struct Nested<'py>(Vec<Bound<'py, Dataset>>, Nest);

#[derive(FromPyObject)]
enum Nest {
    /// By its number.
    Dataset(usize),
    /// Of the one nest in the list.
    Subset {
        of: Vec<Nest>,
        indices: PyBackedBytes,
    },
    Concat {
        summed: Vec<Nest>,
    },
    Stack {
        stacked: Vec<Nest>,
    },
}

impl Nested<'_> {
    pub fn loader(self) -> PyResult<LoaderBuilder> {
        let datasets = self.0.iter().map(|data| data.get().0.get().cloned());
        let datasets = datasets.collect::<PyResult<Vec<_>>>()?;
        let nest = self.1.over(&datasets);
        internal::nested_loader(datasets, nest).map_err(exception)
    }
}

impl Nest {
    fn over(self, datasets: &[tailcut::Dataset]) -> internal::Nest {
        let all =
            |parts: Vec<Self>| parts.into_iter().map(|it| it.over(datasets)).collect::<Vec<_>>();
        match self {
            Self::Dataset(nth) => {
                internal::Nest::Dataset(nth, datasets.get(nth).map_or(0, |it| it.len()))
            }
            Self::Subset { of, indices } => {
                let whole = all(of).pop().unwrap_or(internal::Nest::Stack(Vec::new()));
                whole.subset(unpack(indices).into())
            }
            Self::Concat { summed } => internal::Nest::concat(all(summed)),
            Self::Stack { stacked } => internal::Nest::Stack(all(stacked)),
        }
    }
}
