//! The process with the lock: it starts the guard, keeps it informed, and stands in if it fails.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_current_process_group, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::iterator::{Handle, SignalsInfo};
use tokio::sync::mpsc;
use tokio::time::{interval, sleep};

use super::orders::{self, Order, is_typed, now, signals_to_catch};
use super::{Grace, Held, Outcome, feed, guard};
use crate::exit::status_of;
use crate::output::tell;
use crate::processes;
use crate::stop::Stop;

/// How often the guard hears how long the lock lasts.
const LEASE_INTERVAL: Duration = Duration::from_millis(50);
/// How long the guard may take after a loss, before the holder does its work.
const GUARD_TIMEOUT: Duration = Duration::from_millis(300);
const KILL_INTERVAL: Duration = Duration::from_millis(10);
/// The signals that ask this program to end.
const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

pub(crate) struct Holder {
    /// Each signal, and whether it came from the terminal, which tells the command too.
    signals: mpsc::Receiver<(i32, bool)>,
    handle: Handle,
    /// Tells the one thread that waits for children that there is a new one, and hears of their ends.
    reaper: (mpsc::Sender<()>, mpsc::Receiver<(Pid, ExitStatus)>),
    pub(super) saw_ctrl_c: bool,
    /// A signal to end that came while a command ran.
    pub(crate) ending: Option<i32>,
}

impl Holder {
    pub(crate) fn new(stop: &Stop) -> Result<Self> {
        // SIGCHLD is caught only so that it is not ignored, which would discard exit statuses.
        let mut caught = SignalsInfo::<WithRawSiginfo>::new(signals_to_catch().chain([SIGCHLD]))?;
        let (handle, (sender, signals)) = (caught.handle(), mpsc::channel(64));
        // One may have come before these handlers were there.
        stop.last().map(|signal| sender.try_send((signal, false)));
        std::thread::spawn(move || {
            for signal in caught.forever().filter(|it| it.si_signo != SIGCHLD) {
                let is_shared = is_typed(signal.si_signo, signal.si_code);
                let _ = sender.blocking_send((signal.si_signo, is_shared));
            }
        });
        let ((started, mut starts), (ended, ends)) = (mpsc::channel(1), mpsc::channel(64));
        std::thread::spawn(move || {
            while starts.blocking_recv().is_some() {
                std::iter::from_fn(processes::reap).for_each(|end| _ = ended.blocking_send(end));
            }
        });
        Ok(Self { signals, handle, reaper: (started, ends), saw_ctrl_c: false, ending: None })
    }

    /// Waits for a signal that ends a wait for the lock.
    pub(crate) async fn interrupted(&mut self) -> i32 {
        loop {
            let (signal, is_shared) = self.signals.recv().await.expect("its thread runs for ever");
            if ENDING.contains(&signal) {
                self.saw_ctrl_c = is_shared;
                return signal;
            }
        }
    }

    /// Returns once the command and all its descendants have ended.
    pub(crate) async fn run(
        &mut self,
        words: &[OsString],
        lock: &impl Held,
        grace: Grace,
    ) -> Result<Outcome> {
        self.handle.add_signal(SIGTSTP)?;
        processes::adopt_orphans()?;
        // A shell that has made way for this program may have left children behind.
        let strangers = processes::descendants(&[]);
        // In this order, a pause between the two shortens the lease.
        let until = || now() + lock.time_left();
        let (started, ends) = &mut self.reaper;
        while ends.try_recv().is_ok() {}
        let (socket, guard) =
            start(words, lock, until(), grace).context("cannot start the command's guard")?;
        let _ = started.try_send(());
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
                Some((pid, status)) = ends.recv() => if pid == guard { break Some(status) },
                () = &mut overdue => break None,
                Some((signal, is_shared)) = self.signals.recv() => {
                    self.ending = self.ending.or(ENDING.contains(&signal).then_some(signal));
                    self.saw_ctrl_c |= is_shared && signal == SIGINT;
                    match signal {
                        SIGTSTP => refuse_to_suspend(),
                        _ if is_shared => drop(Order::Typed(signal).send(&socket)),
                        _ => drop(Order::Signal(signal).send(&socket)),
                    }
                }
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

/// Gives the socket to the guard, and its id.
fn start(
    words: &[OsString],
    lock: &impl Held,
    until: Duration,
    grace: Grace,
) -> Result<(UnixStream, Pid)> {
    let ((ours, theirs), Grace { before_loss, after_signal }) = (UnixStream::pair()?, grace);
    match lock.input() {
        Some(input) => orders::send_stdin(&ours, feed(input)?.as_fd())?,
        None => orders::send_stdin(&ours, std::io::stdin().as_fd())?,
    }
    Order::Start { until, before_loss, after_signal }.send(&ours)?;
    ours.set_nonblocking(true)?;
    let mut command = guard::command(words)?;
    command.envs(lock.variables()).stdin(OwnedFd::from(theirs));
    Ok((ours, Pid::from_child(&command.spawn()?)))
}

/// If SIGTSTP suspended this process, the lock would run out under the command.
fn refuse_to_suspend() {
    if processes::has_terminal() {
        // Ctrl-Z has reached the command too, and no shell would resume it.
        let _ = kill_current_process_group(Signal::CONT);
    }
    tell("note", "a command that holds a lock or a job cannot be suspended");
}

async fn kill_all(spared: &[Pid]) {
    while let left @ [_, ..] = &processes::descendants(spared)[..] {
        left.iter().for_each(|&pid| _ = kill_process(pid, Signal::KILL));
        sleep(KILL_INTERVAL).await;
    }
}
