//! This process's descendants. Only Linux can adopt orphans and list them.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, wait};

/// This program again, also if its file has been replaced. Under its new `name`, a `pkill oxeye`
/// passes it over.
pub(super) fn helper(name: &str, role: &str) -> io::Result<Command> {
    let program =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0(name).arg(role);
    Ok(command)
}

/// From now on, a descendant whose parent ends becomes this process's child.
pub(super) fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(())
}

/// Waits for any child to end, which a process with id 1 must do for all. It gives `None` when
/// there are no more.
pub(super) fn reap() -> Option<(Pid, ExitStatus)> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) => return Some((pid, ExitStatus::from_raw(status.as_raw()))),
            Ok(None) | Err(Errno::INTR) => {}
            Err(_) => return None,
        }
    }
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
pub(super) fn descendants(spared: &[Pid]) -> Vec<Pid> {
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
pub(super) fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & (1 << (signal - 1)) != 0)
}

/// Whether this process has a controlling terminal.
pub(super) fn has_terminal() -> bool {
    std::fs::File::open("/dev/tty").is_ok()
}
