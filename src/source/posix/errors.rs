//! What a failed system call means, and what to do about it.

use std::{io, path::Path};

use crate::{Error, ErrorKind, message::spelling::option};

/// Whether a network file system, or a busy machine, may do better at the next attempt.
pub(super) fn may_pass(cause: &io::Error) -> bool {
    use libc::*;
    matches!(
        cause.raw_os_error(),
        Some(ESTALE | EIO | EINTR | EAGAIN | EBUSY | EMFILE | ENFILE | ENOMEM | ENOBUFS)
            | Some(ETIMEDOUT | ENOTCONN | ESHUTDOWN | ECONNABORTED | ECONNRESET | ECONNREFUSED)
            | Some(EHOSTDOWN | EHOSTUNREACH | ENETDOWN | ENETUNREACH)
    )
}

/// `verb` is "read", "list" or the like.
pub(super) fn failure(verb: &str, path: &Path, cause: &io::Error) -> Error {
    let fewer = format!("raise \"ulimit -n\" or lower {}", option("concurrency"));
    let (kind, remedy) = match cause.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => {
            (ErrorKind::NotFound, "check the path, or index again if it was removed")
        }
        Some(libc::EACCES | libc::EPERM) => (ErrorKind::PermissionDenied, "check its permissions"),
        Some(libc::ENAMETOOLONG) => (ErrorKind::InvalidInput, "check the path"),
        Some(libc::EMFILE) => (ErrorKind::Unavailable, fewer.as_str()),
        _ if may_pass(cause) => (ErrorKind::Unavailable, "check the file system"),
        _ => (ErrorKind::Io, "check the file system"),
    };
    Error::new(kind, format_args!("cannot {verb} {}: {cause}; {remedy}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_may_pass_are_retried_and_others_are_not() {
        let kind =
            |code| failure("read", "/a".as_ref(), &io::Error::from_raw_os_error(code)).kind();
        for code in [libc::ESTALE, libc::EIO, libc::EINTR, libc::EMFILE] {
            assert_eq!(kind(code), ErrorKind::Unavailable);
        }
        assert_eq!(kind(libc::EACCES), ErrorKind::PermissionDenied);
        assert_eq!(kind(libc::ENOTDIR), ErrorKind::NotFound);
    }
}
