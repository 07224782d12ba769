//! Signals, as a request to stop that each command handles in its own way.

use std::io;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;

use crate::exit::Quietly;
use crate::output;

pub(crate) const SIGINT: i32 = 2;
const SIGTERM: i32 = 15;

/// How long after a signal a write to stdout may hold up the end.
const STUCK: Duration = Duration::from_secs(1);

/// The number of the last signal that came.
#[derive(Clone)]
pub(crate) struct Stop(watch::Sender<Option<i32>>);

impl Stop {
    /// Takes over SIGINT and SIGTERM for the rest of the program.
    pub(crate) fn on_signals() -> Result<Self> {
        let stop = Self(watch::Sender::new(None));
        stop.listen(SIGINT)?;
        stop.listen(SIGTERM)?;
        tokio::spawn(stop.clone().exit_if_stuck());
        Ok(stop)
    }

    pub(crate) fn last(&self) -> Option<i32> {
        *self.0.borrow()
    }

    pub(crate) fn has_come(&self) -> bool {
        self.last().is_some()
    }

    /// Goes on as if `signal` had not come, and says whether it had.
    pub(crate) fn forget(&self, signal: i32) -> bool {
        self.0.send_if_modified(|last| last.take_if(|last| *last == signal).is_some())
    }

    /// Waits for a signal, unless one has come already.
    pub(crate) async fn signalled(&self) -> i32 {
        let signal =
            self.0.subscribe().wait_for(Option::is_some).await.ok().and_then(|signal| *signal);
        signal.expect("this holds a sender")
    }

    /// Runs work that has an end. If a signal cuts it short, the exit status says so.
    pub(crate) async fn interrupts<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            signal = self.signalled() => Err(Quietly::signalled(signal).into()),
            outcome = work => outcome,
        }
    }

    /// Runs a stream of output, for which a signal or a closed pipe is the ordinary end.
    pub(crate) async fn ends(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            biased;
            _ = self.signalled() => Ok(()),
            () = output::closed() => Ok(()),
            outcome = work => outcome,
        }
    }

    /// A command that waits for its reader cannot look for signals.
    async fn exit_if_stuck(self) {
        loop {
            let signal = self.signalled().await;
            let write = output::write_in_progress();
            tokio::time::sleep(STUCK).await;
            if self.has_come() && write.is_some() && write == output::write_in_progress() {
                std::process::exit(Quietly::signalled(signal).0.into());
            }
        }
    }
}

#[cfg(unix)]
impl Stop {
    /// Takes over SIGUSR1, and waits for it.
    pub(crate) fn on_user_signal(&self) -> io::Result<impl Future<Output = ()> + use<>> {
        let mut signals =
            tokio::signal::unix::signal(tokio::signal::unix::SignalKind::user_defined1())?;
        Ok(async move { signals.recv().await.unwrap_or_default() })
    }

    fn listen(&self, number: i32) -> io::Result<()> {
        use tokio::signal::unix::{SignalKind, signal};
        let (mut signals, sender) = (signal(SignalKind::from_raw(number))?, self.0.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                sender.send_replace(Some(number));
            }
        });
        Ok(())
    }
}

/// Of the signals, Windows has only Ctrl-C.
#[cfg(windows)]
impl Stop {
    pub(crate) fn on_user_signal(&self) -> io::Result<impl Future<Output = ()> + use<>> {
        Ok(std::future::pending())
    }

    fn listen(&self, number: i32) -> io::Result<()> {
        if number == SIGINT {
            let (mut signals, sender) = (tokio::signal::windows::ctrl_c()?, self.0.clone());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    sender.send_replace(Some(number));
                }
            });
        }
        Ok(())
    }
}
