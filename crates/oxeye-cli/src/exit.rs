//! Exit statuses, and the one line that explains a failure.

use std::ffi::OsStr;
use std::process::ExitStatus;
use std::{fmt, io};

use anyhow::Error;

pub(crate) const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Ends the program with this status and no message.
#[derive(Debug)]
pub(crate) struct Quietly(pub(crate) u8);

impl Quietly {
    /// The status that a shell gives to a process that `signal` ended.
    pub(crate) fn signalled(signal: i32) -> Self {
        Self(128 + signal as u8)
    }
}

impl fmt::Display for Quietly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.0)
    }
}

impl std::error::Error for Quietly {}

/// Comes with the status of a program that Ctrl-C on its terminal has ended.
#[derive(Debug)]
pub(crate) struct CtrlC;

impl fmt::Display for CtrlC {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

/// A failure with a status of its own.
#[derive(Debug)]
struct Failure(u8, String);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Failure {}

/// An error in the arguments, or in a file of settings that they name.
pub(crate) fn wrong_usage(message: impl fmt::Display) -> Error {
    Failure(WRONG_USAGE, message.to_string()).into()
}

/// Keeps the cause and the tips of an error in the arguments, and drops the usage.
pub(crate) fn one_line(error: clap::Error) -> Error {
    let text = error.to_string();
    let parts = (text.trim_start_matches("error: ").split("\n\n"))
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    wrong_usage(format_args!("{}; see --help", parts.collect::<Vec<_>>().join("; ")))
}

/// A user's command that could not be started, with the status that a shell gives for that.
pub(crate) fn cannot_run(program: &OsStr, error: &io::Error) -> Error {
    let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    Failure(status, format!("cannot run {}: {error}", program.display())).into()
}

/// A command's status, as a shell gives it.
pub(crate) fn status_of(status: ExitStatus) -> u8 {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        return Quietly::signalled(signal).0;
    }
    status.code().and_then(|code| code.try_into().ok()).unwrap_or(FAILED)
}

/// `error` with its causes, on one line. The client's errors show their own.
pub(crate) fn describe(error: &Error) -> String {
    let own = error.chain().position(|it| it.is::<oxeye::Error>()).map_or(usize::MAX, |at| at + 1);
    error.chain().take(own).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// The status with which `error` ends the program.
pub(crate) fn status_for(error: &Error) -> u8 {
    if let Some(Failure(status, _)) = error.downcast_ref() {
        return *status;
    }
    let client = error.downcast_ref().map(oxeye::Error::kind);
    let server = error.downcast_ref().map(oxeye_server::Error::kind);
    let is_usage = client == Some(oxeye::ErrorKind::InvalidConfig)
        || server == Some(oxeye_server::ErrorKind::InvalidOption);
    if is_usage { WRONG_USAGE } else { FAILED }
}
