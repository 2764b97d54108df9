//! Runs a program that prints credentials.

use std::{
    io::{self, Read},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use super::super::variables::Variables;

const PROGRAM_LIMIT: Duration = Duration::from_secs(15);

/// The program's standard output. Its standard error is dropped, as it may hold secrets.
pub(super) fn run(command: &mut Command, variables: &Variables) -> io::Result<Vec<u8>> {
    command.env_clear().envs(&variables.0);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let began = Instant::now();
    // Credentials are far smaller than a pipe's buffer, so they can be read after the exit.
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() > PROGRAM_LIMIT => {
                child.kill()?;
                child.wait()?;
                return Err(io::Error::other("it did not finish in time"));
            }
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    if !status.success() {
        return Err(io::Error::other(status.to_string()));
    }
    let mut output = Vec::new();
    if let Some(pipe) = child.stdout.take() {
        // Something that the program left running may hold the pipe open.
        rustix::fs::fcntl_setfl(&pipe, rustix::fs::OFlags::NONBLOCK)?;
        match pipe.take(1 << 20).read_to_end(&mut output) {
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(cause),
            _ => {}
        }
    }
    Ok(output)
}
