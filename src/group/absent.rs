//! Takes the place of `server` in a build without the `group` feature, where no group can be opened.

use super::{
    address::Address,
    command::{Command, Failure, Reply},
};
use crate::{Error, Result};

pub(super) struct Server(Never);
pub(super) struct Connection(Never);
enum Never {}

impl Server {
    pub fn new(_: &Address) -> Result<Self> {
        Err(Error::invalid("this build has no group cache; turn on the cargo feature \"group\""))
    }

    pub async fn connect(&self) -> Result<Connection, Failure> {
        match self.0 {}
    }

    pub async fn run(&self, line: &Connection, _: &[Command]) -> Result<Vec<Reply>, Failure> {
        match line.0 {}
    }
}

impl Connection {
    pub fn is_cluster(&self) -> bool {
        match self.0 {}
    }
}
