//! The process between the holder and the command. It lets nothing run past the lock's end.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::process::{
    Pid, Signal, getppid, kill_process, kill_process_group, setpgid, test_kill_process_group,
};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::orders::{self, Order, PASSED, now};
use super::{Grace, processes};
use crate::exit::{FAILED, Quietly, cannot_run, status_of};

const GUARD: &str = "--guard-a-locked-command";
const LAUNCH: &str = "--launch-a-locked-command";
/// What the command gets once the lock is gone, to flush and go.
const GRACE_AFTER_LOSS: Duration = Duration::from_millis(100);
/// How long its descendants may outlive it unasked, as a `tee` that takes its output does.
const LINGER: Duration = Duration::from_secs(1);
/// Timers stand still during a suspend, so none is set for longer than this.
const LONGEST_NAP: Duration = Duration::from_millis(100);
const KILL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) fn command() -> io::Result<Command> {
    processes::helper("lock-guard", GUARD)
}

/// If this process was started as a part of `lock`, plays that part.
pub(crate) fn run_helper() -> Option<Result<()>> {
    let mut words = std::env::args_os().skip(1);
    match words.next()?.to_str()? {
        GUARD => Some(guard(words).and_then(|status| Err(Quietly(status).into()))),
        LAUNCH => Some(launch(&words.collect::<Vec<_>>())),
        _ => None,
    }
}

/// Becomes the command. Linux kills that when the guard dies, even if the holder has died too.
fn launch(words: &[OsString]) -> Result<()> {
    let [guard, program, arguments @ ..] = words else { bail!("no command was given") };
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(*guard == *Pid::as_raw(getppid()).to_string(), "the command's guard has ended");
    Err(cannot_run(program, &Command::new(program).args(arguments).exec()))
}

enum Event {
    Order(Order),
    HolderGone,
    CommandEnded(u8),
    NoChildren,
}

fn guard(words: impl Iterator<Item = OsString>) -> Result<u8> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdin = orders::receive_stdin(&socket)?;
    let Order::Start { until, before_loss, after_signal } = Order::receive(&socket)? else {
        bail!("the guard got no order to start");
    };
    if until <= now() + before_loss {
        return Ok((&socket).write_all(&[orders::LOST]).map(|()| FAILED)?);
    }
    processes::adopt_orphans()?;
    let mut command = processes::helper("lock-launch", LAUNCH)?;
    command.arg(std::process::id().to_string()).args(words).stdin(stdin);
    // With a terminal it stays in the holder's group, or reading there would suspend it.
    let is_apart = !processes::has_terminal();
    let pid =
        Pid::from_child(&if is_apart { command.process_group(0) } else { &mut command }.spawn()?);
    drop(command);
    // What kills or stops the holder's group must leave the guard at work.
    setpgid(None, None)?;
    #[cfg(target_os = "linux")]
    rustix::thread::set_name(c"lock-guard")?;

    let (sender, events) = mpsc::sync_channel(64);
    listen(socket.try_clone()?, pid, &sender)?;
    let (group, grace) = (is_apart.then_some(pid), Grace { before_loss, after_signal });
    let mut job =
        Job { pid, group, grace, until, status: None, ask_at: None, kill_at: None, is_lost: false };
    let mut has_children = true;
    // Where orphans cannot be adopted, the group shows whether any is left.
    while has_children || group.is_some_and(|group| test_kill_process_group(group).is_ok()) {
        match events.recv_timeout(job.act()) {
            Ok(Event::Order(Order::Lease(until))) => job.until = until,
            Ok(Event::Order(Order::Signal(signal))) => job.pass_on(signal),
            Ok(Event::Order(Order::Lost)) => job.give_up(now() + GRACE_AFTER_LOSS),
            Ok(Event::HolderGone) => job.give_up(now() + before_loss),
            Ok(Event::CommandEnded(status)) => {
                (job.status, job.ask_at) = (Some(status), Some(now() + LINGER))
            }
            Ok(Event::NoChildren) => has_children = false,
            Ok(Event::Order(Order::Start { .. })) | Err(_) => {}
        }
    }
    // The holder may have gone.
    let _ = (&socket).write_all(&[if job.is_lost { orders::LOST } else { orders::ENDED }]);
    Ok(job.status.unwrap_or(FAILED))
}

/// Starts a thread for each kind of event.
fn listen(socket: UnixStream, command: Pid, events: &SyncSender<Event>) -> io::Result<()> {
    let forward = |all: Box<dyn Iterator<Item = Event> + Send>| {
        let events = events.clone();
        thread::Builder::new().spawn(move || all.for_each(|event| drop(events.send(event))))
    };
    let orders = std::iter::from_fn(move || Order::receive(&socket).ok().map(Event::Order));
    forward(Box::new(orders.chain([Event::HolderGone])))?;
    let ends = std::iter::from_fn(processes::reap).filter(move |(pid, _)| *pid == command);
    forward(Box::new(
        ends.map(|(_, status)| Event::CommandEnded(status_of(status))).chain([Event::NoChildren]),
    ))?;
    let mut signals = Signals::new(PASSED.into_iter().filter(|&it| !processes::is_ignored(it)))?;
    let signals = std::iter::from_fn(move || signals.forever().next());
    forward(Box::new(signals.map(|signal| Event::Order(Order::Signal(signal))))).map(drop)
}

/// The command with its descendants. All times are by [`now`].
struct Job {
    pid: Pid,
    group: Option<Pid>,
    grace: Grace,
    /// When the lock ends.
    until: Duration,
    /// The command's own, once it has ended.
    status: Option<u8>,
    /// When those that it has left behind are asked to stop.
    ask_at: Option<Duration>,
    /// It is set once they have been asked.
    kill_at: Option<Duration>,
    is_lost: bool,
}

impl Job {
    /// Does what is due, and says how long it may then wait.
    fn act(&mut self) -> Duration {
        let (now, last_call) = (now(), self.until.saturating_sub(self.grace.before_loss));
        if now >= last_call {
            self.give_up(self.until);
        } else if self.kill_at.is_none() && self.ask_at.is_some_and(|at| at <= now) {
            self.stop(Signal::TERM, now + self.grace.after_signal);
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            // Again and again, since one of them may fork meanwhile.
            self.signal_all(Signal::KILL);
            return KILL_INTERVAL;
        }
        let times = [Some(last_call), self.ask_at, self.kill_at].into_iter().flatten();
        times.filter_map(|at| at.checked_sub(now)).fold(LONGEST_NAP, Duration::min)
    }

    fn give_up(&mut self, by: Duration) {
        self.is_lost |= self.status.is_none();
        match &mut self.kill_at {
            Some(at) => *at = by.min(*at),
            None => self.stop(Signal::TERM, by),
        }
    }

    fn pass_on(&mut self, number: i32) {
        let Some(signal) = Signal::from_named_raw(number) else { return };
        if [SIGINT, SIGTERM].contains(&number) {
            self.stop(signal, now() + self.grace.after_signal);
        } else if self.status.is_none() {
            let _ = kill_process(self.pid, signal);
        }
    }

    fn stop(&mut self, signal: Signal, by: Duration) {
        self.kill_at = Some(self.kill_at.map_or(by, |at| at.min(by)));
        // A process that is suspended handles no signal.
        [signal, Signal::CONT].into_iter().for_each(|signal| self.signal_all(signal));
    }

    fn signal_all(&self, signal: Signal) {
        let all = processes::descendants(&[]);
        all.iter().for_each(|&pid| _ = kill_process(pid, signal));
        let _ = match self.group {
            _ if !all.is_empty() => Ok(()),
            Some(group) => kill_process_group(group, signal),
            None if self.status.is_none() => kill_process(self.pid, signal),
            None => Ok(()),
        };
    }
}
