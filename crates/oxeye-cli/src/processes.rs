//! Running users' commands, and finding this process's descendants. Only Linux can adopt orphans and list them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Result, bail, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, getppid, wait};

use crate::exit::cannot_run;

pub(crate) const LAUNCH: &str = "--launch-a-command";

/// The command `words`, which Linux kills when this process's main thread ends.
pub(crate) fn dependent(words: impl IntoIterator<Item = OsString>) -> io::Result<Command> {
    let mut command = helper("launch", LAUNCH)?;
    command.arg(std::process::id().to_string()).args(words);
    Ok(command)
}

/// The start of such a command, in its own process.
pub(crate) fn launch(words: &[OsString]) -> Result<()> {
    let [parent, program, arguments @ ..] = words else { bail!("no command was given") };
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    ensure!(*parent == *Pid::as_raw(getppid()).to_string(), "the command's parent has ended");
    Err(cannot_run(program, &Command::new(program).args(arguments).exec()))
}

/// This program again, also if its file has been replaced. Under its new `name`, a `pkill oxeye`
/// passes it over.
pub(crate) fn helper(name: &str, role: &str) -> io::Result<Command> {
    let program =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0(name).arg(role);
    Ok(command)
}

/// From now on, a descendant whose parent ends becomes this process's child.
pub(crate) fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(())
}

/// Waits for any child to end, which a process with id 1 must do for all. It gives `None` when
/// there are no more.
pub(crate) fn reap() -> Option<(Pid, ExitStatus)> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) => return Some((pid, ExitStatus::from_raw(status.as_raw()))),
            Ok(None) | Err(Errno::INTR) => {}
            Err(_) => return None,
        }
    }
}

/// Does the same for those that have ended already.
pub(crate) fn reap_ended() {
    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
}

/// A process as `/proc` shows it, which may be from outside our namespace of ids.
struct Entry {
    parent: i32,
    /// Its id there, and then in each namespace further in.
    ids: Vec<i32>,
}

impl Entry {
    fn read(name: &str) -> Option<Self> {
        let status = std::fs::read(format!("/proc/{name}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let numbers = |field| -> Option<Vec<i32>> {
            let line = status.lines().find_map(|line| line.strip_prefix(field))?;
            line.split_whitespace().map(|number| number.parse().ok()).collect()
        };
        Some(Self {
            parent: *numbers("PPid:")?.first()?,
            ids: numbers("NSpid:").or_else(|| numbers("Pid:"))?,
        })
    }
}

/// All descendants, but for those that are `spared` and theirs.
pub(crate) fn descendants(spared: &[Pid]) -> Vec<Pid> {
    let Some(own) = Entry::read("self") else { return Vec::new() };
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for file in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let name = file.file_name().into_string().ok().filter(|it| it.parse::<u32>().is_ok());
        if let Some(entry) = name.and_then(|name| Entry::read(&name)) {
            children.entry(entry.parent).or_default().push(entry.ids);
        }
    }
    let (mut found, mut parents) = (Vec::new(), vec![own.ids[0]]);
    while let Some(parent) = parents.pop() {
        for ids in children.remove(&parent).unwrap_or_default() {
            let pid = ids.get(own.ids.len() - 1).copied().and_then(Pid::from_raw);
            if let Some(pid) = pid.filter(|pid| !spared.contains(pid)) {
                found.push(pid);
                parents.push(ids[0]);
            }
        }
    }
    found
}

/// Whether the signal is ignored, as SIGHUP is under `nohup`. Only Linux tells without unsafe code.
pub(crate) fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & (1 << (signal - 1)) != 0)
}

/// Whether this process has a controlling terminal.
pub(crate) fn has_terminal() -> bool {
    std::fs::File::open("/dev/tty").is_ok()
}
