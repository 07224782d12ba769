//! Why a server did not start, or has failed.

use std::fmt;

/// Why a server did not start or has failed, or a data directory cannot be used. The message names
/// the cause.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option has a value that cannot work.
    InvalidOption,
    /// The address cannot be listened on.
    Listen,
    /// Another server has the data directory open.
    DirectoryInUse,
    /// The data directory holds someone else's files, a newer format, or data with another shard
    /// count or key order. It was left untouched.
    IncompatibleDirectory,
    /// The data directory cannot be read or written, or is damaged.
    Storage,
    /// A part of the server has panicked. It takes no more writes, and must be started anew.
    Crashed,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
