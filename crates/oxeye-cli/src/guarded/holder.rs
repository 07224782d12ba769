//! The process with the lock: it starts the guard, keeps it informed, and stands in if it fails.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use oxeye::LockGuard;
use rustix::process::{Pid, Signal, kill_current_process_group, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::iterator::{Handle, SignalsInfo};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{interval, sleep};

use super::orders::{self, Order, PASSED, now};
use super::{Grace, Outcome, TOKEN_VARIABLE, guard};
use crate::exit::status_of;
use crate::output::tell;
use crate::processes;
use crate::stop::Stop;

/// How often the guard hears how long the lock lasts.
const LEASE_INTERVAL: Duration = Duration::from_millis(50);
/// How long the guard may take after a loss, before the holder does its work.
const GUARD_TIMEOUT: Duration = Duration::from_millis(300);
const KILL_INTERVAL: Duration = Duration::from_millis(10);
/// The code of a signal that the kernel sent, as it does for a terminal.
const FROM_KERNEL: i32 = if cfg!(target_os = "linux") { 0x80 } else { 0 };

pub(super) struct Holder {
    /// Each signal, and whether it came from the terminal, which tells the command too.
    signals: mpsc::Receiver<(i32, bool)>,
    handle: Handle,
    pub(super) saw_ctrl_c: bool,
}

impl Holder {
    pub(super) fn new(stop: &Stop) -> Result<Self> {
        // SIGCHLD is caught only so that it is not ignored, which would discard exit statuses.
        let caught = PASSED.into_iter().filter(|&signal| !processes::is_ignored(signal));
        let mut caught = SignalsInfo::<WithRawSiginfo>::new(caught.chain([SIGCHLD]))?;
        let (handle, (sender, signals)) = (caught.handle(), mpsc::channel(64));
        // One may have come before these handlers were there.
        stop.last().map(|signal| sender.try_send((signal, false)));
        std::thread::spawn(move || {
            for signal in caught.forever().filter(|it| it.si_signo != SIGCHLD) {
                let is_shared = signal.si_code == FROM_KERNEL
                    && [SIGINT, SIGQUIT, SIGWINCH].contains(&signal.si_signo);
                let _ = sender.blocking_send((signal.si_signo, is_shared));
            }
        });
        Ok(Self { signals, handle, saw_ctrl_c: false })
    }

    /// Waits for a signal that ends a wait for the lock.
    pub(super) async fn interrupted(&mut self) -> i32 {
        loop {
            let (signal, is_shared) = self.signals.recv().await.expect("its thread runs for ever");
            if [SIGINT, SIGTERM, SIGHUP, SIGQUIT].contains(&signal) {
                self.saw_ctrl_c = is_shared;
                return signal;
            }
        }
    }

    /// Returns once the command and all its descendants have ended.
    pub(super) async fn run(
        &mut self,
        words: &[OsString],
        lock: &LockGuard,
        grace: Grace,
    ) -> Result<Outcome> {
        self.handle.add_signal(SIGTSTP)?;
        processes::adopt_orphans()?;
        // A shell that has made way for this program may have left children behind.
        let strangers = processes::descendants(&[]);
        // In this order, a pause between the two shortens the lease.
        let until = || now() + lock.time_left();
        let (socket, mut ended) = start(words, lock.token(), until(), grace)
            .context("cannot start the command's guard")?;
        let overdue = async {
            lock.lost().await;
            let _ = Order::Lost.send(&socket);
            sleep(GUARD_TIMEOUT).await;
        };
        let (mut overdue, mut ticks, mut told) =
            (std::pin::pin!(overdue), interval(LEASE_INTERVAL), now());
        let status = loop {
            // A guard that does not read gets no lease, and one that has gone needs none.
            tokio::select! {
                biased;
                status = &mut ended => break status.ok(),
                () = &mut overdue => break None,
                Some((signal, is_shared)) = self.signals.recv() => match signal {
                    SIGTSTP => refuse_to_suspend(),
                    _ if is_shared => {
                        self.saw_ctrl_c |= signal == SIGINT;
                        let _ = Order::Typed(signal).send(&socket);
                    }
                    _ => drop(Order::Signal(signal).send(&socket)),
                },
                _ = ticks.tick() => if let until = until() && until > told + LEASE_INTERVAL {
                    told = until;
                    let _ = Order::Lease(until).send(&socket);
                },
            }
        };
        let mut word = [0];
        match ((&socket).read(&mut word).map(|_| word[0]), status) {
            (Ok(orders::ENDED), Some(status)) => return Ok(Outcome::Ended(status_of(status))),
            (Ok(orders::LOST), Some(_)) => return Ok(Outcome::Lost),
            _ => kill_all(&strangers).await,
        }
        match status.filter(|_| !lock.is_lost()) {
            Some(status) => bail!("the command was killed, since its guard has ended ({status})"),
            None => Ok(Outcome::Lost),
        }
    }
}

/// Gives the socket to the guard, and word of its end.
fn start(
    words: &[OsString],
    token: u64,
    until: Duration,
    grace: Grace,
) -> Result<(UnixStream, oneshot::Receiver<ExitStatus>)> {
    let ((ours, theirs), Grace { before_loss, after_signal }) = (UnixStream::pair()?, grace);
    orders::send_stdin(&ours)?;
    Order::Start { until, before_loss, after_signal }.send(&ours)?;
    ours.set_nonblocking(true)?;
    let mut command = guard::command(words)?;
    command.env(TOKEN_VARIABLE, token.to_string()).stdin(OwnedFd::from(theirs));
    let (guard, (sender, ended)) = (Pid::from_child(&command.spawn()?), oneshot::channel());
    std::thread::spawn(move || {
        let mut children = std::iter::from_fn(processes::reap);
        children.find(|(pid, _)| *pid == guard).map(|(_, status)| sender.send(status));
        children.for_each(drop);
    });
    Ok((ours, ended))
}

/// If SIGTSTP suspended this process, the lock would run out under the command.
fn refuse_to_suspend() {
    if processes::has_terminal() {
        // Ctrl-Z has reached the command too, and no shell would resume it.
        let _ = kill_current_process_group(Signal::CONT);
    }
    tell("note", "a command that holds a lock cannot be suspended");
}

async fn kill_all(spared: &[Pid]) {
    while let left @ [_, ..] = &processes::descendants(spared)[..] {
        left.iter().for_each(|&pid| _ = kill_process(pid, Signal::KILL));
        sleep(KILL_INTERVAL).await;
    }
}
