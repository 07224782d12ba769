//! When one call's announcements are followed by reads, and whether it owes one. It is told the time.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::types::Key;

/// The waits between reads for a key that was announced but is not stored yet, in milliseconds.
const REREADS: [u64; 7] = [1, 4, 15, 50, 150, 400, 1000];

/// What a read came to.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    /// The last key that was delivered, by this read or before it.
    pub(super) last: Option<&'a Key>,
    pub(super) advanced: bool,
}

#[derive(Default)]
pub(super) struct Announcements {
    announced: Bytes,
    rereads: usize,
    read_at: Option<Instant>,
    /// Whether a read has been made during this call. Keys from before that need no announcement.
    established: bool,
}

impl Announcements {
    pub(super) fn read_at(&self) -> Option<Instant> {
        self.read_at
    }

    pub(super) fn announced(&mut self, key: Bytes, now: Instant) {
        (self.announced, self.rereads, self.read_at) = (key, 0, Some(now));
    }

    /// Takes the read that [`read_at`](Self::read_at) asked for.
    pub(super) fn followed(&mut self, Reading { last, advanced }: Reading<'_>, now: Instant) {
        let found = advanced && last.is_some_and(|last| **last >= *self.announced);
        let is_replay = !self.established && last.is_some_and(|last| *last == self.announced);
        let wait = REREADS.get(self.rereads).filter(|_| !found && !is_replay);
        self.read_at = wait.map(|&wait| now + Duration::from_millis(wait));
        (self.rereads, self.established) = (self.rereads + 1, true);
    }

    /// Takes a check's read, and says whether it found a key that the call should have announced.
    pub(super) fn is_behind(&mut self, Reading { last, advanced }: Reading<'_>) -> bool {
        let established = std::mem::replace(&mut self.established, true);
        established && advanced && last.is_some_and(|last| *last != self.announced)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_never_stored_is_looked_for_a_few_times() {
        let (mut announcements, now) = (Announcements::default(), Instant::now());
        announcements.announced("s-2".into(), now);
        let mut reads = 0;
        while announcements.read_at().is_some() {
            announcements.followed(Reading { last: Some(&"s-1".into()), advanced: false }, now);
            reads += 1;
        }
        assert_eq!(reads, REREADS.len() + 1);
    }

    #[test]
    fn only_a_new_unannounced_key_after_the_first_read_shows_silence() {
        let (mut announcements, key) = (Announcements::default(), Key::from("s-1"));
        let new = Reading { last: Some(&key), advanced: true };
        assert!(!announcements.is_behind(new) && announcements.is_behind(new));
        assert!(!announcements.is_behind(Reading { advanced: false, ..new }));
        announcements.announced("s-1".into(), Instant::now());
        assert!(!announcements.is_behind(new));
    }
}
