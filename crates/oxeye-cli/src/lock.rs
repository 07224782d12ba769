//! `lock`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use oxeye::Client;

use crate::exit::Quietly;
use crate::guarded::{Grace, Held, Holder, Outcome};
use crate::options::values::{Maybe, duration};
use crate::output::tell;
use crate::stop::Stop;

/// `EX_TEMPFAIL` of sysexits.h.
const LOST: u8 = 75;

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
            signal = holder.interrupted() => return Err(holder.exit(Quietly::signalled(signal).0)),
            guard = lock => guard.with_context(|| format!("cannot take the lock {:?}", self.name))?,
        };
        let grace = Grace::new(self.kill_after, session_timeout);
        let outcome = holder.run(&self.command, &guard, grace).await;
        if let Ok(Outcome::Lost) = outcome {
            let cause = guard.cause_of_loss().await;
            tell("Error", format_args!("the lock {:?} was lost: {cause}", self.name));
        } else if let Ok(Err(error)) = tokio::time::timeout(guard.time_left(), guard.unlock()).await
        {
            tell("warning", format_args!("the lock was not released: {error}"));
        }
        Err(holder.exit(if let Outcome::Ended(status) = outcome? { status } else { LOST }))
    }
}
