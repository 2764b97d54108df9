//! What a failed system call means, and what to do about it.

use std::{io, path::Path};

use crate::{Error, ErrorKind, message::spelling::option};

/// `verb` is "read", "list" or the like.
pub(super) fn failure(verb: &str, path: &Path, cause: &io::Error) -> Error {
    use libc::*;
    let fewer = format!("raise \"ulimit -n\" or lower {}", option("concurrency"));
    let (kind, remedy) = match cause.raw_os_error() {
        Some(ENOENT | ENOTDIR | ELOOP) => {
            (ErrorKind::NotFound, "check the path, or index again if it was removed")
        }
        Some(EACCES | EPERM) => (ErrorKind::PermissionDenied, "check its permissions"),
        Some(ENAMETOOLONG) => (ErrorKind::InvalidInput, "check the path"),
        Some(EMFILE) => (ErrorKind::Unavailable, fewer.as_str()),
        // A network file system, or a busy machine, may do better at the next attempt.
        Some(ESTALE | EIO | EINTR | EAGAIN | EBUSY | ENFILE | ENOMEM | ENOBUFS | ETIMEDOUT)
        | Some(ENOTCONN | ESHUTDOWN | ECONNABORTED | ECONNRESET | ECONNREFUSED)
        | Some(EHOSTDOWN | EHOSTUNREACH | ENETDOWN | ENETUNREACH) => {
            (ErrorKind::Unavailable, "check the file system")
        }
        _ => (ErrorKind::Io, "check the file system"),
    };
    Error::new(kind, format_args!("cannot {verb} {}: {cause}; {remedy}", path.display()))
}

/// The same for a call that changes the folder.
pub(super) fn write_failure(verb: &str, path: &Path, cause: &io::Error) -> Error {
    use io::ErrorKind::*;
    let (kind, remedy) = match cause.kind() {
        NotFound => (ErrorKind::NotFound, "check the path, and that nothing else removes it"),
        NotADirectory | IsADirectory | DirectoryNotEmpty => {
            (ErrorKind::InvalidInput, "a file and a folder cannot have the same name")
        }
        InvalidInput if cause.raw_os_error().is_none() => {
            (ErrorKind::InvalidInput, "remove the link, or name the folder that it leads to")
        }
        StorageFull | QuotaExceeded | FileTooLarge => (ErrorKind::Io, "make room there"),
        ReadOnlyFilesystem => (ErrorKind::PermissionDenied, "give a folder that takes writes"),
        _ => return failure(verb, path, cause),
    };
    Error::new(kind, format_args!("cannot {verb} {}: {cause}; {remedy}", path.display()))
}

/// Another process removed a folder, or took a temporary file for a leftover, in mid-call.
pub(super) fn retry_if_removed(error: Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => Error::new(ErrorKind::Unavailable, error),
        _ => error,
    }
}

pub(super) fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transient_errors_are_retried_and_others_are_not() {
        let kind =
            |code| failure("read", "/a".as_ref(), &io::Error::from_raw_os_error(code)).kind();
        for code in [libc::ESTALE, libc::EIO, libc::EINTR, libc::EMFILE] {
            assert_eq!(kind(code), ErrorKind::Unavailable);
        }
        assert_eq!(kind(libc::EACCES), ErrorKind::PermissionDenied);
        assert_eq!(kind(libc::ENOTDIR), ErrorKind::NotFound);
    }
}
