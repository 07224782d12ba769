//! Runs the command on Windows, which has neither signals to pass on nor a way to adopt processes.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;
use tokio::time::sleep;

use super::{Grace, Held, Outcome, feed};
use crate::exit::status_of;
use crate::stop::Stop;

const LOOK: Duration = Duration::from_millis(50);

pub(crate) struct Holder {
    stop: Stop,
    pub(super) saw_ctrl_c: bool,
    /// A signal to end that came while a command ran.
    pub(crate) ending: Option<i32>,
}

impl Holder {
    pub(crate) fn new(stop: &Stop) -> Result<Self> {
        Ok(Self { stop: stop.clone(), saw_ctrl_c: false, ending: None })
    }

    pub(crate) async fn interrupted(&mut self) -> i32 {
        self.stop.signalled().await
    }

    pub(crate) async fn run(
        &mut self,
        words: &[OsString],
        lock: &impl Held,
        grace: Grace,
    ) -> Result<Outcome> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(lock.variables()).kill_on_drop(true);
        if let Some(input) = lock.input() {
            command.stdin(feed(input)?);
        }
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
        let running_out = async {
            while lock.time_left() > grace.before_loss {
                sleep(LOOK).await;
            }
        };
        let overdue = async {
            self.ending = Some(self.stop.signalled().await);
            sleep(grace.after_signal).await;
        };
        let is_lost = tokio::select! {
            status = child.wait() => return Ok(Outcome::Ended(status_of(status?))),
            () = running_out => true,
            () = overdue => false,
        };
        let id = child.id().context("the command has no process id")?.to_string();
        Command::new("taskkill").args(["/F", "/T", "/PID", &id]).output().await?;
        let status = status_of(child.wait().await?);
        Ok(if is_lost { Outcome::Lost } else { Outcome::Ended(status) })
    }
}
