//! Running a command for no longer than a lock, or a job, is held.
//!
//! On Unix three processes run. The holder is this program, with the lock. It starts a guard, which
//! starts the command and adopts all its descendants. The holder keeps telling the guard until when
//! the lock lasts, and the guard ends them by then, whatever has become of the holder. If the guard
//! dies, the holder ends them.

#[cfg(unix)]
mod guard;
#[cfg(unix)]
mod holder;
#[cfg(not(unix))]
#[path = "windows.rs"]
mod holder;
#[cfg(unix)]
mod orders;

use std::time::Duration;

use oxeye::{Job, LockGuard, Value};

#[cfg(unix)]
pub(crate) use self::guard::{GUARD, guard};
pub(crate) use self::holder::Holder;
use crate::exit::{CtrlC, Quietly};
use crate::stop::SIGINT;

const GRACE_BEFORE_LOSS: Duration = Duration::from_secs(2);
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(10);

/// What a command runs under.
pub(crate) trait Held {
    fn is_lost(&self) -> bool;
    fn time_left(&self) -> Duration;
    async fn lost(&self) -> oxeye::Error;
    /// What the command finds in its environment.
    fn variables(&self) -> Vec<(&'static str, String)>;
    /// What it reads on stdin, if not this program's own.
    fn input(&self) -> Option<Value>;

    /// Why a command has ended as [`Outcome::Lost`].
    async fn cause_of_loss(&self) -> String {
        match self.is_lost() {
            true => self.lost().await.to_string(),
            false => "it was not renewed in time".into(),
        }
    }
}

impl Held for LockGuard {
    fn is_lost(&self) -> bool {
        self.is_lost()
    }

    fn time_left(&self) -> Duration {
        self.time_left()
    }

    async fn lost(&self) -> oxeye::Error {
        self.lost().await
    }

    fn variables(&self) -> Vec<(&'static str, String)> {
        vec![("OXEYE_FENCING_TOKEN", self.token().to_string())]
    }

    fn input(&self) -> Option<Value> {
        None
    }
}

impl Held for Job {
    fn is_lost(&self) -> bool {
        self.is_lost()
    }

    fn time_left(&self) -> Duration {
        self.time_left()
    }

    async fn lost(&self) -> oxeye::Error {
        self.lost().await
    }

    fn variables(&self) -> Vec<(&'static str, String)> {
        vec![
            ("OXEYE_JOB_ID", self.id().to_string()),
            ("OXEYE_JOB_ATTEMPT", self.attempt().to_string()),
        ]
    }

    fn input(&self) -> Option<Value> {
        Some(self.value().clone())
    }
}

/// How long the command has between SIGTERM and SIGKILL.
#[derive(Clone, Copy)]
pub(crate) struct Grace {
    before_loss: Duration,
    after_signal: Duration,
}

impl Grace {
    pub(crate) fn new(kill_after: Option<Duration>, session_timeout: Duration) -> Self {
        Self {
            // The rest of the timeout is for outlasting an outage.
            before_loss: kill_after.unwrap_or(GRACE_BEFORE_LOSS).min(session_timeout / 3),
            after_signal: kill_after.unwrap_or(GRACE_AFTER_SIGNAL),
        }
    }
}

pub(crate) enum Outcome {
    /// With the command's status, as a shell gives it.
    Ended(u8),
    /// The command was stopped, since the lock was lost or about to be.
    Lost,
}

impl Holder {
    /// Ends the program with `status`.
    pub(crate) fn exit(&self, status: u8) -> anyhow::Error {
        let error = anyhow::Error::new(Quietly(status));
        if self.saw_ctrl_c && status == Quietly::signalled(SIGINT).0 {
            error.context(CtrlC)
        } else {
            error
        }
    }
}

/// A pipe from which `input` can be read. Its thread ends with the last reader.
fn feed(input: Value) -> std::io::Result<std::io::PipeReader> {
    let (reader, mut writer) = std::io::pipe()?;
    std::thread::Builder::new().spawn(move || std::io::Write::write_all(&mut writer, &input))?;
    Ok(reader)
}
