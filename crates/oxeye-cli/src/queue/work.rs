//! `queue work`.

use std::ffi::{OsStr, OsString};
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use oxeye::{Client, Job};
use tokio::time::timeout;

use super::Name;
use crate::exit::{Quietly, cannot_run};
use crate::guarded::{Grace, Held, Holder, Outcome};
use crate::options::values::duration;
use crate::output::tell;
use crate::stop::Stop;

/// Run a command for one job at a time, with the job's value on stdin
///
/// Status 0 acknowledges the job, and any other gives it back. The command gets OXEYE_JOB_ID and
/// OXEYE_JOB_ATTEMPT. It and all its descendants are stopped before another worker can take the job.
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye queue work thumbnails -- ./make-thumbnail
  oxeye queue work mails --until-empty --max-attempts 3 -- sendmail -t")]
pub(crate) struct Work {
    #[command(flatten)]
    queue: Name,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    /// Exit once no job is waiting, delayed or held
    #[arg(long)]
    until_empty: bool,
    /// Make a job a dead letter after this many attempts; 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 10)]
    max_attempts: u32,
    /// How long a job waits after its command has failed
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "1s")]
    retry_delay: Duration,
    /// How long a command may take to stop [default: 2s before a loss, 10s after a signal]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    kill_after: Option<Duration>,
}

impl Work {
    /// A command that cannot start would turn every job into a dead letter.
    pub(super) fn check(&self) -> Result<()> {
        check_runnable(&self.command[0]).map_err(|error| cannot_run(&self.command[0], &error))
    }

    pub(super) async fn run(
        self,
        client: &Client,
        session_timeout: Duration,
        stop: &Stop,
    ) -> Result<()> {
        let queue = self.queue.on(client).max_attempts(self.max_attempts);
        let (mut holder, grace) =
            (Holder::new(stop)?, Grace::new(self.kill_after, session_timeout));
        let signal = loop {
            let take = async {
                if self.until_empty {
                    queue.take_unless_empty().await
                } else {
                    queue.take().await.map(Some)
                }
            };
            let job = tokio::select! {
                biased;
                signal = holder.interrupted() => break signal,
                job = take => job.with_context(|| format!("cannot take a job of {:?}", self.queue.name))?,
            };
            let Some(job) = job else { return Ok(()) };
            let outcome = holder.run(&self.command, &job, grace).await?;
            let has_failed = matches!(outcome, Outcome::Ended(1..));
            self.settle(&job, outcome, holder.ending.is_some()).await;
            match holder.ending {
                Some(signal) => break signal,
                None if has_failed => self.check()?,
                None => {}
            }
        };
        // Status 0 would say that the queue is empty.
        if self.until_empty { Err(holder.exit(Quietly::signalled(signal).0)) } else { Ok(()) }
    }

    async fn settle(&self, job: &Job, outcome: Outcome, is_stopping: bool) {
        let (id, attempt) = (job.id(), job.attempt());
        let delay = match outcome {
            Outcome::Ended(0) => None,
            Outcome::Ended(_) if is_stopping && attempt != self.max_attempts => {
                Some(Duration::ZERO)
            }
            Outcome::Ended(status) => {
                let last = if attempt == self.max_attempts { ", and is a dead letter" } else { "" };
                tell(
                    "warning",
                    format_args!("job {id} failed with status {status} at attempt {attempt}{last}"),
                );
                Some(self.retry_delay)
            }
            Outcome::Lost => {
                let cause = job.cause_of_loss().await;
                return tell(
                    "warning",
                    format_args!("job {id} was lost, and its command stopped: {cause}"),
                );
            }
        };
        let end = async {
            match delay {
                None => job.ack().await,
                Some(delay) => job.give_back(delay).await,
            }
        };
        let trouble = match timeout(job.time_left().max(Duration::from_secs(1)), end).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the server did not answer in time".into(),
        };
        let what = if delay.is_none() { "acknowledged" } else { "given back" };
        tell(
            "warning",
            format_args!("job {id} may not be {what}, and may be taken again: {trouble}"),
        );
    }
}

#[cfg(unix)]
fn check_runnable(program: &OsStr) -> io::Result<()> {
    use rustix::fs::{Access, access};
    let check = |path: &std::path::Path| match path.is_dir() {
        true => Err(io::ErrorKind::IsADirectory.into()),
        false => Ok(access(path, Access::EXEC_OK)?),
    };
    if program.as_encoded_bytes().contains(&b'/') {
        return check(program.as_ref());
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let is_found = std::env::split_paths(&path).any(|folder| check(&folder.join(program)).is_ok());
    if is_found { Ok(()) } else { Err(rustix::io::Errno::NOENT.into()) }
}

/// There, a command that does not start is an error of the worker's own.
#[cfg(not(unix))]
fn check_runnable(_: &OsStr) -> io::Result<()> {
    Ok(())
}
