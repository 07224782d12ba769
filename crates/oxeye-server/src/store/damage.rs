//! The error for stored data that cannot be right, as opposed to a disk that refuses.

use std::{fmt, io};

#[derive(Debug)]
struct Damage(String);

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it is damaged: {}", self.0)
    }
}

impl std::error::Error for Damage {}

pub(crate) fn damaged(what: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Damage(what.to_string()))
}

pub(crate) fn is_damage(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Damage>())
}

/// What is wrong, without the words that lead up to it.
pub(super) fn describe(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Damage(what)) => what.clone(),
        None => error.to_string(),
    }
}
