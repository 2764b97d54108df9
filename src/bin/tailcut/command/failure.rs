//! How a command ends early.

use std::{fmt::Display, io, path::Path};

use tailcut::ErrorKind;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    /// `None` if all that there is to say has been said.
    pub message: Option<String>,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { status: 1, message: Some(message.to_string()) }
    }

    pub fn usage(message: impl Display) -> Self {
        Self { status: 2, ..Self::new(message) }
    }

    pub fn silent(status: u8) -> Self {
        Self { status, message: None }
    }

    /// `doing` reads like "read the key list".
    pub fn file(doing: &str, path: &Path, cause: impl Display) -> Self {
        Self::new(format_args!("cannot {doing} {}: {cause}", path.display()))
    }

    /// A reader that has seen enough, such as `head`, is no error.
    pub fn stdout(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Self::silent(0),
            _ => Self::new(format_args!("cannot write to standard output: {cause}")),
        }
    }

    pub fn is_usage(&self) -> bool {
        self.status == 2
    }
}

impl From<tailcut::Error> for Failure {
    fn from(error: tailcut::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::usage(error),
            _ => Self::new(error),
        }
    }
}
