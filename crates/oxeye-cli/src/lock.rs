//! `lock`.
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

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use oxeye::Client;

#[cfg(unix)]
pub(crate) use self::guard::{GUARD, guard};
use self::holder::Holder;
use crate::exit::{CtrlC, Quietly};
use crate::options::values::{Maybe, duration};
use crate::output::tell;
use crate::stop::{SIGINT, Stop};

/// `EX_TEMPFAIL` of sysexits.h.
const LOST: u8 = 75;
const GRACE_BEFORE_LOSS: Duration = Duration::from_secs(2);
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(10);
const TOKEN_VARIABLE: &str = "OXEYE_FENCING_TOKEN";

/// Run a command while holding a lock
///
/// The command gets OXEYE_FENCING_TOKEN, a number that is higher for each holder, and its exit
/// status is passed on. It and all its descendants are stopped before the lock ends. If the lock
/// cannot be kept, the status is 75.
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye lock compactor -- ./compact --all
  oxeye lock deploy --timeout 30s -- sh -c 'echo $OXEYE_FENCING_TOKEN'")]
pub(crate) struct Lock {
    /// The lock's name: any string
    name: String,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    /// Fail if the lock is not free within this time; 0 does not wait
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// How long a command may take to stop [default: 2s before a loss, 10s after a signal]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    kill_after: Option<Duration>,
}

/// How long the command has between SIGTERM and SIGKILL.
#[derive(Clone, Copy)]
struct Grace {
    before_loss: Duration,
    after_signal: Duration,
}

enum Outcome {
    /// With the command's status, as a shell gives it.
    Ended(u8),
    /// The command was stopped, since the lock was lost or about to be.
    Lost,
}

impl Lock {
    pub(crate) async fn run(
        self,
        client: &Client,
        session_timeout: Duration,
        stop: &Stop,
    ) -> Result<()> {
        let mut holder = Holder::new(stop)?;
        let lock = client.lock(&self.name).maybe(self.timeout, |lock, wait| lock.timeout(wait));
        let guard = tokio::select! {
            biased;
            signal = holder.interrupted() => return Err(exit(Quietly::signalled(signal).0, &holder)),
            guard = lock => guard.with_context(|| format!("cannot take the lock {:?}", self.name))?,
        };
        let grace = Grace {
            // The rest of the timeout is for outlasting an outage.
            before_loss: self.kill_after.unwrap_or(GRACE_BEFORE_LOSS).min(session_timeout / 3),
            after_signal: self.kill_after.unwrap_or(GRACE_AFTER_SIGNAL),
        };
        let outcome = holder.run(&self.command, &guard, grace).await;
        if let Ok(Outcome::Lost) = outcome {
            let cause = match guard.is_lost() {
                true => guard.lost().await.to_string(),
                false => "it was not renewed in time".into(),
            };
            tell("Error", format_args!("the lock {:?} was lost: {cause}", self.name));
        } else if let Ok(Err(error)) = tokio::time::timeout(guard.time_left(), guard.unlock()).await
        {
            tell("warning", format_args!("the lock was not released: {error}"));
        }
        Err(exit(if let Outcome::Ended(status) = outcome? { status } else { LOST }, &holder))
    }
}

fn exit(status: u8, holder: &Holder) -> anyhow::Error {
    let error = anyhow::Error::new(Quietly(status));
    if holder.saw_ctrl_c && status == Quietly::signalled(SIGINT).0 {
        error.context(CtrlC)
    } else {
        error
    }
}
