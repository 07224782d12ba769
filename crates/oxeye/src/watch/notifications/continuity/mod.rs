//! Decides whether a shard's history has reached us whole. No clock and no I/O.
//!
//! Oxia never reports loss, and offsets have natural holes: in a cluster, control entries take
//! offsets and store no batch. Going on without a gap takes two proofs:
//!
//! | That | Follows from any of |
//! |---|---|
//! | No batch was skipped | The next offset. A stored batch from before, since trimming takes the oldest first. A call on which the server had nothing left to send. The timestamp of the shard's newest batch |
//! | The history is still ours, not that of a wiped or restored server | The timestamp of a batch that we had. A call or a leader's term that has lasted since it was last shown. A cluster that has stayed up since then |
//!
//! The functions here return either a verdict or the next piece of evidence that they need.

mod position;

pub(super) use self::position::{Head, Lineage, Position, Stamp, Term, local_epoch};

/// What has been read so far for one decision.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Evidence {
    pub(super) head: Option<Head>,
    pub(super) any_stored: Option<bool>,
    pub(super) last_own: Option<Option<i64>>,
    pub(super) last_stored: Option<Option<Stamp>>,
    pub(super) has_begun_again: Option<bool>,
}

/// The read that a decision needs next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Need {
    Head,
    /// Whether a batch is stored from the first offset to the second, inclusive.
    AnyStored(i64, i64),
    /// The highest such offset whose batch is not inherited.
    LastOwn(i64, i64),
    /// The last batch stored at or below this offset.
    LastStored(i64),
    /// Whether a child has stored a batch of its own up to this position, and after it in time.
    BegunAgain(Position),
}

/// What a quiet call turns out to be.
#[derive(Debug, PartialEq)]
pub(super) enum Probed {
    /// Current, at this position, which may have moved over control entries.
    CaughtUp(Position),
    /// There are batches that it has not delivered.
    Behind,
    /// Entries have come, and nothing stored shows that none was a batch. Unless the call itself
    /// can show it, report a gap and go on from this position.
    Unexplained(Position),
    /// Report a gap, and go on from this position.
    Lost(GapReason, Position),
}

/// What to do with a batch that has arrived.
#[derive(Debug, PartialEq)]
pub(super) enum Admitted {
    /// Deliver it, after a gap if there is a reason. This is the position after it.
    Deliver(Option<GapReason>, Position),
    /// It is a repeat, or a leftover of the parent's. Go on from this position.
    Skip(Position),
    /// The call is reading leftovers, and will miss the batches that overwrite them.
    Reopen(Position),
    /// Report a gap, and go on from this position with a new call.
    Lost(GapReason, Position),
}

/// What is known about a call and its server without reading anything.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallRecord {
    /// A batch of this call was shown to continue our history, so its server has that history.
    pub(super) proved: bool,
    /// Its server had answered it before a check found that server to have our history.
    pub(super) bound: bool,
    /// Its server has had nothing left to send, and has not had to wait for us since. So it sends
    /// each batch as it is written, before it can be trimmed.
    pub(super) caught_up: bool,
    /// A check has found it to be caught up.
    pub(super) checked: bool,
    /// The millisecond of our last batch is over.
    pub(super) later: bool,
    /// The shard as it was last confirmed, if the servers have not all been down since.
    pub(super) lasting: Option<Head>,
    /// The shard's last version id at our position, if no batch has come since it was read.
    pub(super) last_version_id: Option<i64>,
    /// Whether the shard's id allows it to be the child of a split.
    pub(super) may_be_a_child: bool,
    /// Whether the shard has been seen to add entries of its own, so that its offsets cannot fall.
    pub(super) has_own_entries: bool,
}

impl CallRecord {
    /// Whether the shard may be the child of a split that has not been written to.
    pub(super) fn may_be_unwritten(self) -> bool {
        self.may_be_a_child && !self.has_own_entries
    }
}

impl Position {
    /// Compares a quiet call with the shard's internal keys. The verdict holds only if no batch
    /// came meanwhile.
    pub(super) fn probe(self, call: CallRecord, evidence: &Evidence) -> Result<Probed, Need> {
        let head = evidence.head.ok_or(Need::Head)?;
        let rewound = Probed::Lost(GapReason::Rewound, self.rewound_to(head));
        if head.offset < self.mark || (head.offset == self.mark && self.contradicts(head.timestamp))
        {
            return Ok(rewound);
        }
        if head.timestamp.is_none() {
            return Ok(Probed::Behind);
        }
        // Control entries move the offset and leave the newest batch's timestamp alone.
        let same_time = head.timestamp == self.timestamp;
        let no_new_batch = head.offset == self.mark || (same_time && !head.ends_in_batch);
        let last = if no_new_batch { self.mark } else { head.offset };
        if self.offset < last
            && evidence.any_stored.ok_or(Need::AnyStored(self.offset + 1, last))?
        {
            return Ok(Probed::Behind);
        }
        // A batch that shares its millisecond with ours can hide below a control entry.
        let mut explained = head.offset == self.mark || (same_time && self.sealed);
        if last < head.offset {
            let first = last + i64::from(self.sealed || last < 0);
            match evidence.last_own.ok_or(Need::LastOwn(first, head.offset))? {
                Some(offset) if offset > last => return Ok(Probed::Behind),
                ours => explained |= ours.is_some(),
            }
        }
        let mut current = self.moved_to(head);
        if self.contradicts(head.timestamp) {
            let older = head.timestamp < self.timestamp;
            return Ok(if older { rewound } else { Probed::Lost(GapReason::Trimmed, current) });
        }
        let may_have_begun_again = self.lineage == Lineage::Child && head.ends_in_own_entry;
        if self.timestamp.is_none() && (may_have_begun_again || !self.is_held_by(head, call)) {
            let reason =
                if head.offset > self.mark { GapReason::Trimmed } else { GapReason::Unproved };
            return Ok(Probed::Lost(reason, current));
        }
        // Trimming takes the oldest first, so nothing above our position is gone while something at
        // or below it is stored.
        if !explained && evidence.last_stored.ok_or(Need::LastStored(self.mark))?.is_none() {
            let ids = call.last_version_id.zip(head.last_version_id);
            return Ok(match ids.is_some_and(|(ours, theirs)| ours != theirs) {
                true => Probed::Lost(GapReason::Trimmed, current),
                false => Probed::Unexplained(current),
            });
        }
        current.sealed |= same_time && (self.sealed || call.later);
        Ok(Probed::CaughtUp(current))
    }

    /// Judges a batch, whose lowest version id is `first_version_id`. In the usual case, the next
    /// offset on a proved call, it needs no evidence.
    pub(super) fn admit(
        self,
        batch: Stamp,
        first_version_id: Option<i64>,
        call: CallRecord,
        evidence: &Evidence,
    ) -> Result<Admitted, Need> {
        let deliver = Admitted::Deliver(None, self.after(batch));
        if batch.offset <= self.offset {
            return Ok(Admitted::Skip(self));
        }
        if batch.offset <= self.mark {
            if self.predates(batch) {
                let head = evidence.head.ok_or(Need::Head)?;
                return Ok(Admitted::Lost(GapReason::Rewound, self.rewound_to(head)));
            }
            if self.is_surprised_by(batch) {
                let before = Self { mark: self.offset, lineage: Lineage::Rewound, ..self };
                return Ok(Admitted::Deliver(Some(GapReason::Unproved), before.after(batch)));
            }
            let leftover = batch.inherited && self.lineage == Lineage::Rewound;
            return Ok(if leftover { Admitted::Skip(self.after(batch)) } else { deliver });
        }
        if batch.inherited {
            return self.admit_leftover(batch, evidence);
        }
        let nothing_skipped = batch.offset == self.mark + 1 || call.caught_up;
        if (nothing_skipped && call.proved) || batch.offset == 0 {
            return Ok(deliver);
        }
        // A server that was wiped and has been written past our offset shows no jump at all, so the
        // first batch of every call is checked against the stored batch that it follows.
        let last = evidence.last_stored.ok_or(Need::LastStored(self.mark))?;
        let mut is_refuted = last.is_some_and(|last| self.is_refuted_by(last));
        // A rewound child's control entries leave inherited batches in place.
        if !is_refuted && last.is_some_and(|it| it.inherited) && self.knows_its_last_batch() {
            is_refuted = evidence.has_begun_again.ok_or(Need::BegunAgain(self))?;
        }
        if !is_refuted && self.is_just_before(batch) {
            return Ok(deliver);
        }
        if last.is_some() && !is_refuted && self.timestamp.is_some() {
            return Ok(deliver);
        }
        let head = evidence.head.ok_or(Need::Head)?;
        if is_refuted {
            let mut position = self.rewound_to(head);
            position.offset = position.offset.min(batch.offset - 1);
            return Ok(Admitted::Lost(GapReason::Rewound, position));
        }
        let is_whole = last.is_some_and(|last| !self.is_surprised_by(last))
            || (last.is_none()
                && nothing_skipped
                && !self.may_have_been_blind(head, first_version_id, call));
        let reason = match (is_whole, self.is_held_by(head, call)) {
            (true, true) => None,
            _ if last.is_some() => Some(GapReason::Unproved),
            _ => Some(GapReason::Trimmed),
        };
        Ok(Admitted::Deliver(reason, self.after(batch).led_by(head)))
    }

    /// Whether the server that gave `head` has our history, where no batch's timestamp can show it.
    pub(super) fn is_held_by(self, head: Head, call: CallRecord) -> bool {
        let same_term = head.term.is_some() && head.leader_epoch == self.leader_epoch;
        // Terms rise for as long as a cluster lives.
        let has_lasted = call.lasting.is_some_and(|before| match (before.term, head.term) {
            (Some(before), Some(now)) => now == before || now.number > before.number,
            _ => true,
        });
        self.mark < 0 || call.proved || call.bound || same_term || has_lasted
    }

    /// Whether the shard may be the child of an idle split that has written from offset 0 up to
    /// here, which no call shows.
    fn may_have_been_blind(self, head: Head, first_id: Option<i64>, call: CallRecord) -> bool {
        if self.lineage != Lineage::Plain {
            return self.lineage == Lineage::Child && self.mark >= 0;
        }
        // A subscriber that started in such a child does not know of the split. An entry of the
        // shard's own rules it out, and so do version ids that go on from ours.
        let is_from_before =
            self.timestamp.zip(head.term).is_some_and(|(ours, term)| ours <= term.began);
        let before_batch = first_id.map(|id| id - 1).or(head.last_version_id);
        let ids_go_on = before_batch.is_some() && before_batch == call.last_version_id;
        call.may_be_unwritten() && self.mark >= 0 && is_from_before && !ids_go_on
    }

    /// A rewound child overwrites its inherited batches one by one, and serves those that are left.
    fn admit_leftover(self, batch: Stamp, evidence: &Evidence) -> Result<Admitted, Need> {
        let head = evidence.head.ok_or(Need::Head)?;
        if head.offset < self.mark {
            return Ok(Admitted::Lost(GapReason::Rewound, self.rewound_to(head)));
        }
        let leader_epoch =
            if self.lineage == Lineage::Plain { head.leader_epoch } else { self.leader_epoch };
        let position = Self { lineage: Lineage::Rewound, leader_epoch, ..self };
        if batch.offset > head.offset {
            return Ok(Admitted::Reopen(position));
        }
        if self.predates(batch) {
            return Ok(Admitted::Lost(GapReason::Rewound, self.rewound_to(head)));
        }
        // The child has passed this offset, with a control entry or with a batch that we missed.
        let stored = evidence.last_stored.ok_or(Need::LastStored(batch.offset))?;
        Ok(if stored == Some(batch) {
            Admitted::Skip(position)
        } else {
            Admitted::Reopen(position)
        })
    }
}

#[cfg(test)]
mod tests;

use crate::types::{GapReason, Result};
