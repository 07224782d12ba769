//! Runs the command on Windows, which has neither signals to pass on nor a way to adopt processes.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use oxeye::LockGuard;
use tokio::process::Command;
use tokio::time::sleep;

use super::{Grace, Outcome, TOKEN_VARIABLE};
use crate::exit::status_of;
use crate::stop::Stop;

const LOOK: Duration = Duration::from_millis(50);

pub(super) struct Holder {
    stop: Stop,
    pub(super) saw_ctrl_c: bool,
}

impl Holder {
    pub(super) fn new(stop: &Stop) -> Result<Self> {
        Ok(Self { stop: stop.clone(), saw_ctrl_c: false })
    }

    pub(super) async fn interrupted(&mut self) -> i32 {
        self.stop.signalled().await
    }

    pub(super) async fn run(
        &mut self,
        words: &[OsString],
        lock: &LockGuard,
        grace: Grace,
    ) -> Result<Outcome> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env(TOKEN_VARIABLE, lock.token().to_string()).kill_on_drop(true);
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
        let running_out = async {
            while lock.time_left() > grace.before_loss {
                sleep(LOOK).await;
            }
        };
        let overdue = async {
            self.stop.signalled().await;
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
