//! Version 1 of the records of a work queue. `docs/formats.md` describes it for other clients.

use std::fmt;

use crate::recipes::queue::MemberId;
use crate::types::{Error, ErrorKind, Record, Result, Value};

/// Where a version id has its [`Phase`].
const PHASE_SHIFT: u32 = 49;
const LONGEST_HEADER: usize = 128;

/// What tells a job from all others. It is the same at every attempt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub(super) u128);

/// Shows 32 hex digits.
impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JobId({self})")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// It has a number, and its push is not complete.
    Draft,
    Waiting,
    /// For this many milliseconds from when the record was written.
    Delayed(u64),
    Held(MemberId),
    /// It is a dead letter, or about to be moved to them.
    Dead,
    /// A dead letter that is to become the job in the draft that has its version id.
    Requeued {
        number: u64,
        drafted_ms: u64,
    },
    Done,
}

/// As much of a state as an event shows, in its version id. It saves every worker a read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    /// Only a read tells. So it is with an id that the server chose, as in an import.
    Open = 0,
    Held = 1,
    /// No worker needs to look at it now.
    Closed = 2,
}

impl Phase {
    pub(super) fn of(version_id: i64) -> Self {
        match version_id >> PHASE_SHIFT {
            0b1001 => Self::Held,
            0b1010 => Self::Closed,
            _ => Self::Open,
        }
    }
}

impl State {
    /// Writes the phase into a `unique` version id.
    pub(super) fn version_id(self, unique: i64) -> i64 {
        let phase = match self {
            Self::Waiting | Self::Delayed(_) => Phase::Open,
            Self::Held(_) => Phase::Held,
            Self::Draft | Self::Dead | Self::Requeued { .. } | Self::Done => Phase::Closed,
        };
        unique & !(0b111 << PHASE_SHIFT) | (phase as i64) << PHASE_SHIFT
    }
}

/// What a job's record holds.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Content {
    pub(super) state: State,
    pub(super) id: JobId,
    /// How often it has been taken.
    pub(super) attempts: u32,
    pub(super) value: Value,
}

impl Content {
    pub(super) fn with(&self, state: State) -> Self {
        Self { state, ..self.clone() }
    }

    pub(super) fn encode(&self) -> Value {
        let (state, detail, value) = match self.state {
            State::Draft => ("draft", String::new(), &[][..]),
            State::Waiting => ("waiting", String::new(), &*self.value),
            State::Delayed(millis) => ("delayed", format!(" {millis}"), &*self.value),
            State::Held(by) => {
                ("held", format!(" {} {:032x}", by.number, by.attempt), &*self.value)
            }
            State::Dead => ("dead", String::new(), &*self.value),
            State::Requeued { number, drafted_ms } => {
                ("requeued", format!(" {number} {drafted_ms}"), &*self.value)
            }
            State::Done => ("done", String::new(), &[][..]),
        };
        let header = format!("{state} {} {}{detail}\n", self.id, self.attempts);
        [header.as_bytes(), value].concat().into()
    }

    pub(super) fn of(record: &Record) -> Result<Self> {
        let why = "a record among a queue's jobs is not one; delete it";
        Self::decode(&record.value)
            .ok_or_else(|| Error::new(ErrorKind::InvalidValue, why).for_key(&record.key))
    }

    fn decode(stored: &[u8]) -> Option<Self> {
        let end = stored.iter().take(LONGEST_HEADER).position(|&byte| byte == b'\n')?;
        let words: Vec<_> = str::from_utf8(&stored[..end]).ok()?.split(' ').collect();
        let hex = |digits| u128::from_str_radix(digits, 16).ok();
        let [state, id, attempts, details @ ..] = &words[..] else { return None };
        let state = match (*state, details) {
            ("draft", []) => State::Draft,
            ("waiting", []) => State::Waiting,
            ("delayed", [millis]) => State::Delayed(millis.parse().ok()?),
            ("held", [number, attempt]) => {
                State::Held(MemberId { number: number.parse().ok()?, attempt: hex(attempt)? })
            }
            ("dead", []) => State::Dead,
            ("requeued", [number, millis]) => {
                State::Requeued { number: number.parse().ok()?, drafted_ms: millis.parse().ok()? }
            }
            ("done", []) => State::Done,
            _ => return None,
        };
        let (id, attempts) = (JobId(hex(id)?), attempts.parse().ok()?);
        Some(Self { state, id, attempts, value: stored[end + 1..].into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other clients rely on these bytes, so they never change.
    #[test]
    fn version_1_has_these_values_and_version_ids() {
        let (id, holder) = ("000000000000000000000000000000ab", format!("7 {:032x}", 0xcd));
        for (state, stored, value, bits) in [
            (State::Draft, format!("draft {id} 2\n"), "", 0b1010),
            (State::Waiting, format!("waiting {id} 2\na\nb"), "a\nb", 0b1000),
            (State::Delayed(500), format!("delayed {id} 2 500\nx"), "x", 0b1000),
            (
                State::Held(MemberId { number: 7, attempt: 0xcd }),
                format!("held {id} 2 {holder}\n"),
                "",
                0b1001,
            ),
            (State::Dead, format!("dead {id} 2\nx"), "x", 0b1010),
            (
                State::Requeued { number: 7, drafted_ms: 9 },
                format!("requeued {id} 2 7 9\nx"),
                "x",
                0b1010,
            ),
            (State::Done, format!("done {id} 2\n"), "", 0b1010),
        ] {
            let content = Content { state, id: JobId(0xab), attempts: 2, value: value.into() };
            assert_eq!(content.encode(), stored);
            assert_eq!(Content::decode(stored.as_bytes()), Some(content));
            assert_eq!(state.version_id((1 << 53) - 1) >> PHASE_SHIFT, bits);
        }
        assert_eq!(Phase::of(17), Phase::Open);
    }

    #[test]
    fn the_longest_header_is_read() {
        let state = State::Held(MemberId { number: u64::MAX, attempt: u128::MAX });
        let content =
            Content { state, id: JobId(u128::MAX), attempts: u32::MAX, value: "x".into() };
        assert_eq!(Content::decode(&content.encode()), Some(content));
    }
}
