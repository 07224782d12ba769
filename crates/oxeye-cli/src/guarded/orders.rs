//! What the holder tells the guard, over a socket that is the guard's stdin.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};

use crate::processes;

/// The signals that are passed on.
const PASSED: [i32; 8] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH];
/// The guard's last word: the command has ended by itself, or was stopped for the lock's sake.
pub(super) const ENDED: u8 = b'E';
pub(super) const LOST: u8 = b'L';
/// The code of a signal that the kernel sent, as it does for a terminal.
const FROM_KERNEL: i32 = if cfg!(target_os = "linux") { 0x80 } else { 0 };
/// Every order is padded to this length.
const ORDER_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) enum Order {
    /// The first order. `until` is as for a lease.
    Start {
        until: Duration,
        before_loss: Duration,
        after_signal: Duration,
    },
    /// The lock lasts until [`now`] reaches this.
    Lease(Duration),
    Signal(i32),
    /// A signal that the terminal has sent to the holder's group.
    Typed(i32),
    /// Somebody else may have the lock already.
    Lost,
}

/// The signals that are passed on, but for those that this process was started to ignore.
pub(super) fn signals_to_catch() -> impl Iterator<Item = i32> {
    PASSED.into_iter().filter(|&signal| !processes::is_ignored(signal))
}

/// Whether a signal with this `si_code` is the terminal's, which sends it to a whole group.
pub(super) fn is_typed(signal: i32, code: i32) -> bool {
    code == FROM_KERNEL && [SIGINT, SIGQUIT, SIGWINCH].contains(&signal)
}

/// A clock that all processes share, and that runs while the machine is suspended.
pub(super) fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let clock = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::Monotonic;
    clock_gettime(clock).try_into().unwrap_or_default()
}

impl Order {
    pub(super) fn send(self, mut socket: &UnixStream) -> io::Result<()> {
        socket.write_all(format!("{:ORDER_BYTES$}", serde_json::to_string(&self)?).as_bytes())
    }

    pub(super) fn receive(mut socket: &UnixStream) -> io::Result<Self> {
        let mut bytes = [0; ORDER_BYTES];
        socket.read_exact(&mut bytes)?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

/// Hands over what the command gets as its stdin.
pub(super) fn send_stdin(socket: &UnixStream, stdin: BorrowedFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (files, mut control) = ([stdin], SendAncillaryBuffer::new(&mut space));
    control.push(SendAncillaryMessage::ScmRights(&files));
    Ok(sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).map(drop)?)
}

pub(super) fn receive_stdin(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    // The clone is not inherited under its own number.
    files.next().ok_or(io::ErrorKind::UnexpectedEof)?.try_clone()
}
