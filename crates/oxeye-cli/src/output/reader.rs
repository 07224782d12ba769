//! Whether the process behind a pipe or a socket has taken what was written to stdout.

use std::time::Duration;

use anyhow::Result;

use crate::exit::Quietly;

/// A reader that keeps up has answered within this many turns of the scheduler.
const SPINS: u32 = 200;
const LONGEST_NAP: Duration = Duration::from_millis(20);

pub(crate) struct Reader {
    is_socket: bool,
}

impl Reader {
    /// Ends quietly if the reader goes first. No event tells of an empty pipe, so this polls.
    pub(crate) async fn has_taken_all(&self) -> Result<()> {
        for turn in 0u32.. {
            match self.look()? {
                (true, _) => break,
                (false, true) => return Err(Quietly(0).into()),
                _ if turn < SPINS => std::thread::yield_now(),
                _ => tokio::time::sleep(LONGEST_NAP.min(LONGEST_NAP * (turn - SPINS) / 100)).await,
            }
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
impl Reader {
    /// There is none behind a file or a terminal.
    pub(crate) fn of_stdout() -> Result<Option<Self>> {
        use rustix::fs::{FileType, fstat};
        use rustix::net::{AddressFamily, sockopt::socket_domain};
        let is_socket = match FileType::from_raw_mode(fstat(std::io::stdout())?.st_mode) {
            FileType::Fifo => false,
            FileType::Socket if socket_domain(std::io::stdout())? == AddressFamily::UNIX => true,
            FileType::Socket => {
                let why =
                    "stdout is a network socket, which does not tell what its reader has taken";
                return Err(crate::exit::wrong_usage(format_args!(
                    "{why}; give `-- COMMAND` with --cursor-file"
                )));
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { is_socket }))
    }

    /// Whether all is taken, and whether the reader had gone before that was looked at.
    fn look(&self) -> std::io::Result<(bool, bool)> {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let stdout = std::io::stdout();
        let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())))?;
        let is_gone = !polled[0].revents().is_empty();
        if !self.is_socket {
            return Ok((rustix::io::ioctl_fionread(&stdout)? == 0, is_gone));
        }
        // A socket drops what its peer has left unread, and then has an error.
        let is_empty = unread_in_socket(&stdout)? == 0;
        let has_dropped = rustix::net::sockopt::socket_error(&stdout)?.is_err();
        Ok((is_empty && !has_dropped, is_gone || has_dropped))
    }
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "rustix has no safe call for this")]
fn unread_in_socket(socket: &std::io::Stdout) -> rustix::io::Result<std::ffi::c_int> {
    use rustix::ioctl::{Getter, Opcode, ioctl};
    // SAFETY: on a socket, this request writes one int and does nothing else.
    unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, std::ffi::c_int>::new()) }
}

/// Other systems do not tell a writer what is unread.
#[cfg(not(target_os = "linux"))]
impl Reader {
    pub(crate) fn of_stdout() -> Result<Option<Self>> {
        Ok(None)
    }

    fn look(&self) -> std::io::Result<(bool, bool)> {
        Ok((true, self.is_socket))
    }
}
