//! The process between the holder and the command. It lets nothing run past the lock's end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{
    Pid, Signal, kill_process, kill_process_group, setpgid, test_kill_process_group,
};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::Grace;
use super::orders::{self, Order, is_typed, now, signals_to_catch};
use crate::exit::{FAILED, status_of};
use crate::processes;

pub(crate) const GUARD: &str = "--guard-a-locked-command";
/// A signal waits this long to show whether it was sent to every process, as a service manager does.
const ECHO: Duration = Duration::from_millis(30);
/// The same signal within this time is that one again, as `timeout` sends it twice.
const REPEAT: Duration = Duration::from_millis(300);
/// What the command gets once the lock is gone, to flush and go.
const GRACE_AFTER_LOSS: Duration = Duration::from_millis(100);
/// How long its descendants may outlive it unasked, as a `tee` that takes its output does.
const LINGER: Duration = Duration::from_secs(1);
/// Timers stand still during a suspend, so none is set for longer than this.
const LONGEST_NAP: Duration = Duration::from_millis(100);
const KILL_INTERVAL: Duration = Duration::from_millis(10);

/// The command's words are not among the guard's own, so what kills by those passes the guard over.
pub(super) fn command(words: &[OsString]) -> io::Result<Command> {
    let mut command = processes::helper("lock-guard", GUARD)?;
    command.envs(words.iter().enumerate().map(|(index, word)| (word_variable(index), word)));
    Ok(command)
}

fn word_variable(index: usize) -> String {
    format!("OXEYE_LOCKED_WORD_{index}")
}

enum Event {
    Order(Order),
    /// A signal to the guard itself.
    Signal(i32),
    HolderGone,
    CommandEnded(u8),
    NoChildren,
}

/// The guard's `main`.
pub(crate) fn guard() -> Result<u8> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdin = orders::receive_stdin(&socket)?;
    let Order::Start { until, before_loss, after_signal } = Order::receive(&socket)? else {
        bail!("the guard got no order to start");
    };
    if until <= now() + before_loss {
        return Ok((&socket).write_all(&[orders::LOST]).map(|()| FAILED)?);
    }
    processes::adopt_orphans()?;
    let words: Vec<_> = (0..).map_while(|index| std::env::var_os(word_variable(index))).collect();
    let mut command = processes::dependent(words.clone())?;
    (0..words.len()).for_each(|index| _ = command.env_remove(word_variable(index)));
    command.stdin(stdin);
    // With a terminal it stays in the holder's group, or reading there would suspend it.
    let is_apart = !processes::has_terminal();
    // Once the command runs, no signal may end the guard.
    let signals = SignalsInfo::new(signals_to_catch())?;
    let pid =
        Pid::from_child(&if is_apart { command.process_group(0) } else { &mut command }.spawn()?);
    drop(command);
    // What kills or stops the holder's group must leave the guard at work.
    setpgid(None, None)?;
    #[cfg(target_os = "linux")]
    rustix::thread::set_name(c"lock-guard")?;

    let (sender, events) = mpsc::sync_channel(64);
    listen(socket.try_clone()?, pid, signals, &sender)?;
    let (group, grace) = (is_apart.then_some(pid), Grace { before_loss, after_signal });
    let mut job = Job::new(pid, group, grace, until);
    let mut has_children = true;
    // Where orphans cannot be adopted, the group shows whether any is left.
    while has_children || group.is_some_and(|group| test_kill_process_group(group).is_ok()) {
        match events.recv_timeout(job.act()) {
            Ok(Event::Order(Order::Lease(until))) => job.until = until,
            Ok(Event::Order(Order::Signal(signal))) => job.receive(signal, now()).to_holder = true,
            Ok(Event::Signal(signal)) => job.receive(signal, now()).to_guard = true,
            // A command that has made a group of its own, as `timeout` does, has not had it.
            Ok(Event::Order(Order::Typed(signal))) => {
                let _ = Signal::from_named_raw(signal).map(|it| kill_process_group(pid, it));
            }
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
fn listen(
    socket: UnixStream,
    command: Pid,
    mut signals: SignalsInfo<WithRawSiginfo>,
    events: &SyncSender<Event>,
) -> io::Result<()> {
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
    let signals = std::iter::from_fn(move || signals.forever().next());
    // The terminal reaches the guard only until it has left the holder's group.
    let sent = signals.filter(|it| !is_typed(it.si_signo, it.si_code));
    forward(Box::new(sent.map(|it| Event::Signal(it.si_signo)))).map(drop)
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
    /// The latest of each kind.
    signals: BTreeMap<i32, Received>,
}

struct Received {
    at: Duration,
    /// Whom it is for, until it is passed on. What the command starts in answer to it is spared.
    targets: Option<Vec<Pid>>,
    to_holder: bool,
    to_guard: bool,
}

impl Job {
    fn new(pid: Pid, group: Option<Pid>, grace: Grace, until: Duration) -> Self {
        let (status, ask_at, kill_at, is_lost, signals) = Default::default();
        Self { pid, group, grace, until, status, ask_at, kill_at, is_lost, signals }
    }

    /// Does what is due, and says how long it may then wait.
    fn act(&mut self) -> Duration {
        let (now, last_call) = (now(), self.until.saturating_sub(self.grace.before_loss));
        self.pass_on_signals(now);
        if now >= last_call {
            self.give_up(self.until);
        } else if self.kill_at.is_none() && self.ask_at.is_some_and(|at| at <= now) {
            self.stop(now + self.grace.after_signal);
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            // Again and again, since one of them may fork meanwhile.
            self.signal(&processes::descendants(&[]), Signal::KILL);
            return KILL_INTERVAL;
        }
        let times = [Some(last_call), self.ask_at, self.kill_at].into_iter().flatten();
        let times = times.chain(self.signals.values().map(|signal| signal.at + ECHO));
        times.filter_map(|at| at.checked_sub(now)).fold(LONGEST_NAP, Duration::min)
    }

    fn give_up(&mut self, by: Duration) {
        self.is_lost |= self.status.is_none();
        match &mut self.kill_at {
            Some(at) => *at = by.min(*at),
            None => self.stop(by),
        }
    }

    fn receive(&mut self, signal: i32, at: Duration) -> &mut Received {
        let stops = [SIGINT, SIGTERM].contains(&signal);
        let is_over = |it: &Received| it.targets.is_none() && (!stops || it.at + REPEAT <= at);
        self.signals.retain(|number, it| *number != signal || !is_over(it));
        self.signals.entry(signal).or_insert_with(|| {
            let targets = Some(if stops { processes::descendants(&[]) } else { Vec::new() });
            Received { at, targets, to_holder: false, to_guard: false }
        })
    }

    fn pass_on_signals(&mut self, now: Duration) {
        let due = self.signals.iter_mut().filter(|(_, it)| it.at + ECHO <= now);
        let due = due.filter_map(|(number, it)| {
            Some((
                Signal::from_named_raw(*number)?,
                it.targets.take()?,
                it.to_holder && it.to_guard,
            ))
        });
        for (signal, targets, has_reached_all) in due.collect::<Vec<_>>() {
            let stops = [Signal::INT, Signal::TERM].contains(&signal);
            if stops {
                self.kill_at.get_or_insert(now + self.grace.after_signal);
            }
            match (has_reached_all, stops) {
                (false, true) => {
                    [signal, Signal::CONT].into_iter().for_each(|it| self.signal(&targets, it))
                }
                (false, false) if self.status.is_none() => _ = kill_process(self.pid, signal),
                _ => {}
            }
        }
    }

    fn stop(&mut self, by: Duration) {
        self.kill_at = Some(by);
        // A process that is suspended handles no signal.
        let all = processes::descendants(&[]);
        [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| self.signal(&all, signal));
    }

    /// `all` is empty where descendants cannot be listed.
    fn signal(&self, all: &[Pid], signal: Signal) {
        all.iter().for_each(|&pid| _ = kill_process(pid, signal));
        let _ = match self.group {
            _ if !all.is_empty() => Ok(()),
            Some(group) => kill_process_group(group, signal),
            None if self.status.is_none() => kill_process(self.pid, signal),
            None => Ok(()),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_that_comes_twice_at_once_is_passed_on_once() {
        let grace = Grace { before_loss: LINGER, after_signal: LINGER };
        let mut job = Job::new(Pid::INIT, None, grace, Duration::MAX);
        let mut is_new = |at| job.receive(SIGTERM, at).targets.take().is_some();
        assert!(is_new(Duration::ZERO) && !is_new(REPEAT / 2) && is_new(REPEAT));
    }
}
