//! What a copy has done and how far it is behind, on stderr.

use std::cell::Cell;
use std::convert::Infallible;
use std::fmt;
use std::io::IsTerminal;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::output::tell;
use crate::transfer::progress;

const REDRAW: Duration = Duration::from_millis(200);
/// How often a log gets a line, if there is news.
const REPORT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Progress {
    pub(super) read: Cell<u64>,
    pub(super) copied: Cell<u64>,
    pub(super) deleted: Cell<u64>,
    /// The target has every write that the source had acknowledged by then.
    pub(super) as_of: Cell<Option<Instant>>,
}

impl Progress {
    pub(super) async fn show(&self) -> Infallible {
        if std::io::stderr().is_terminal() {
            let bar = progress(None, "{spinner} {msg}");
            loop {
                bar.set_message(self.to_string());
                sleep(REDRAW).await;
            }
        }
        let mut shown = None;
        loop {
            sleep(REPORT).await;
            let is_late = self.as_of.get().is_none_or(|at| at.elapsed() >= REPORT);
            let news = Some((self.read.get(), self.copied.get(), self.deleted.get(), is_late));
            if std::mem::replace(&mut shown, news) != news || is_late {
                tell("progress", self);
            }
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [read, copied, deleted] = [&self.read, &self.copied, &self.deleted].map(Cell::get);
        write!(f, "{read} read, {copied} copied, {deleted} deleted")?;
        match self.as_of.get() {
            Some(at) => write!(f, "; lag {:.1} s at most", at.elapsed().as_secs_f64()),
            None => Ok(()),
        }
    }
}
