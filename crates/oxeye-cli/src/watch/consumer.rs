//! Who handles the events: the reader of stdout, or a command.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::line::Line;
use crate::exit::{Quietly, status_of};
use crate::output::{Output, Reader};
use crate::stop::Stop;

/// How long after a signal the event in hand may still be finished.
const FINISH: Duration = Duration::from_secs(1);

pub(super) enum Consumer {
    /// An event is handled once stdout has it.
    Output,
    /// It is handled once this reader has taken it. One that is slow to take an event holds no
    /// further one in a buffer of its own.
    Reader(Reader),
    /// It is handled once this command has succeeded.
    Command(Vec<OsString>),
}

impl Consumer {
    /// Ends quietly if a signal comes first, or the reader goes.
    pub(super) async fn handle(
        &self,
        line: &Line<'_>,
        out: &mut Output,
        stop: &Stop,
    ) -> Result<()> {
        match self {
            Self::Output => line.print(out),
            Self::Reader(reader) => {
                out.flush()?;
                unless_stopped(stop, reader.has_taken_all()).await??;
                line.print(out)?;
                out.flush()?;
                unless_stopped(stop, reader.has_taken_all()).await?
            }
            Self::Command(words) => run(words, serde_json::to_string(line)? + "\n", stop).await,
        }
    }
}

async fn unless_stopped<T>(stop: &Stop, work: impl Future<Output = T>) -> Result<T> {
    let too_late = async {
        stop.signalled().await;
        sleep(FINISH).await;
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = too_late => Err(Quietly(0).into()),
    }
}

async fn run(words: &[OsString], input: String, stop: &Stop) -> Result<()> {
    let mut child = system::start(words)?;
    let mut stdin = child.stdin.take().expect("it is piped");
    // A command need not read its input.
    let feed = tokio::spawn(async move { stdin.write_all(input.as_bytes()).await });
    let ended = unless_stopped(stop, child.wait()).await;
    feed.abort();
    match ended {
        Ok(status) => {
            system::tidy();
            match status_of(status?) {
                0 => Ok(()),
                status => Err(Quietly(if stop.has_come() { 0 } else { status }).into()),
            }
        }
        Err(stopped) => {
            system::terminate(child).await;
            Err(stopped)
        }
    }
}

#[cfg(unix)]
mod system {
    use rustix::process::{Pid, Signal, kill_process};

    use super::{Child, Command, Duration, OsString, Result, Stdio};
    use crate::processes;

    /// How long a command may take to stop.
    const KILL_AFTER: Duration = Duration::from_secs(10);

    pub(super) fn start(words: &[OsString]) -> Result<Child> {
        let mut command = Command::from(processes::dependent(words.to_vec())?);
        Ok(command.stdin(Stdio::piped()).kill_on_drop(true).spawn()?)
    }

    /// As a container's first process, this one inherits what a command leaves behind.
    pub(super) fn tidy() {
        processes::reap_ended();
    }

    pub(super) async fn terminate(mut child: Child) {
        let _ = processes::adopt_orphans();
        let mut all = processes::descendants(&[]);
        if all.is_empty() {
            all.extend(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
        }
        all.into_iter().for_each(|pid| _ = kill_process(pid, Signal::TERM));
        let _ = tokio::time::timeout(KILL_AFTER, child.wait()).await;
        processes::descendants(&[]).into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
    }
}

#[cfg(not(unix))]
mod system {
    use super::{Child, Command, OsString, Result, Stdio};

    pub(super) fn start(words: &[OsString]) -> Result<Child> {
        let mut command = Command::new(&words[0]);
        let child = command.args(&words[1..]).stdin(Stdio::piped()).kill_on_drop(true).spawn();
        child.map_err(|error| crate::exit::cannot_run(&words[0], &error))
    }

    pub(super) fn tidy() {}

    pub(super) async fn terminate(mut child: Child) {
        let _ = child.kill().await;
    }
}
