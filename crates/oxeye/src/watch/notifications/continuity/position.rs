//! A place in a shard's history, and how the shard describes its own.

use oxeye_proto::hash::key_hash;

use crate::types::GapReason;

/// Where a watcher, or a consumer, stands in one shard's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    /// Calls resume after this offset.
    pub(crate) offset: i64,
    /// The offset up to which history is accounted for. It is ahead of `offset` only after a split,
    /// while batches that a gap already covers are being passed on.
    pub(crate) mark: i64,
    /// The timestamp of the last batch up to `mark`: 0 if there is none, `None` if it is not known.
    /// In a child that means that none was found.
    pub(crate) timestamp: Option<u64>,
    /// Whether that millisecond was seen to be over, so that no later batch shares it.
    pub(crate) sealed: bool,
    pub(crate) lineage: Lineage,
    /// The [`Head::leader_epoch`] of a leader that was shown to hold this history, or 0. Unless the
    /// lineage is plain, it is that of the last election which the consumer was told of. See also
    /// [`just_before`](Self::just_before).
    pub(crate) leader_epoch: u64,
}

/// How far the shard's offsets can be trusted, from most to least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lineage {
    Plain,
    /// The child of a split that has not shown yet whether its offsets start again at 0.
    Child,
    /// Its offsets have fallen before. If it is such a child, a new leader loses its early writes.
    Rewound,
}

/// A shard's own position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Head {
    /// The last applied offset, or -1.
    pub(crate) offset: i64,
    /// The timestamp of the newest batch, or 0. It is `None` if a write came between the reads, or
    /// if internal keys cannot be read and that batch is not stored.
    pub(crate) timestamp: Option<u64>,
    /// Whether the last entry may be a batch. It is a control entry otherwise.
    pub(crate) ends_in_batch: bool,
    /// The leader's term plus the time at which it began. Each election changes it, also one that
    /// reuses a term's number after a wipe. Without a `term`, it is a [`local_epoch`].
    pub(crate) leader_epoch: u64,
    /// Whether the last entry is known to be of the present term, or else not to be inherited.
    pub(crate) ends_in_own_entry: bool,
    /// These two are known only where internal keys can be read.
    pub(crate) term: Option<Term>,
    pub(crate) last_version_id: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Term {
    pub(crate) number: i64,
    /// By the leader's clock, like the timestamps of its batches.
    pub(crate) began: u64,
}

/// The bit that tells a [`local_epoch`] from a term's epoch.
const LOCAL_EPOCH: u64 = 1 << 63;

/// The epoch where no term can be read: a client's undisturbed time with one leader.
pub(crate) fn local_epoch(assignments_epoch: u64, leader: &str) -> u64 {
    LOCAL_EPOCH | assignments_epoch.wrapping_add(u64::from(key_hash(leader.as_bytes())) << 24)
}

/// What identifies a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub(crate) offset: i64,
    pub(crate) timestamp: u64,
    /// Whether it bears another shard's id, as those do that a child inherits.
    pub(crate) inherited: bool,
}

impl Position {
    pub(crate) fn at(head: Head) -> Self {
        let Head { offset, timestamp, leader_epoch, .. } = head;
        let sealed = timestamp.is_some_and(|timestamp| timestamp == 0 || !head.ends_in_batch);
        Self { offset, mark: offset, timestamp, sealed, lineage: Lineage::Plain, leader_epoch }
    }

    /// Before all that a shard has stored, after its offsets have fallen to some unknown place.
    pub(crate) fn from_the_start(head: Head) -> Self {
        let start = Self::at(Head { offset: -1, timestamp: None, ..head });
        Self { lineage: Lineage::Rewound, ..start }
    }

    /// Where to start in a shard that took over from one that was followed up to `parent`.
    pub(crate) fn in_child(head: Head, parent: Option<i64>) -> Self {
        let child = Self { lineage: Lineage::Child, ..Self::at(head) };
        let is_being_written = head.term.is_some() && head.timestamp.is_none();
        let offset = parent.unwrap_or(head.offset);
        match head.offset < offset {
            // A replay tells the parent's last offset, whatever the child has written.
            true if head.term.is_none() => child,
            true => child.rewound_to(head),
            false if is_being_written => Self { offset, ..child.plain() },
            false => Self { offset, ..child },
        }
    }

    /// All that a rewound child has written is new to us, so it is followed from its start.
    pub(crate) fn rewound_to(self, head: Head) -> Self {
        let offset = if self.lineage == Lineage::Child { -1 } else { head.offset };
        Self { offset, lineage: Lineage::Rewound, ..Self::at(head) }
    }

    /// At the shard's end, with no change in what is known of its offsets.
    pub(crate) fn moved_to(self, head: Head) -> Self {
        Self { lineage: self.lineage, leader_epoch: self.leader_epoch, ..Self::at(head) }
            .led_by(head)
    }

    /// The same place, which the leader that gave `head` has been shown to hold.
    pub(crate) fn led_by(self, head: Head) -> Self {
        let is_proof = self.lineage == Lineage::Plain && head.term.is_some();
        if is_proof { Self { leader_epoch: head.leader_epoch, ..self } } else { self }
    }

    /// The same place in a shard that is known not to be the child of a split.
    pub(crate) fn plain(self) -> Self {
        Self { lineage: Lineage::Plain, ..self }
    }

    /// Where to go on, and after which gap, if the shard may have had an election. The child of an
    /// idle split does not replicate its early writes, so a new leader lacks them, and nothing else
    /// shows it. `same_leader` is whether we have stayed with one leader, for where no term tells.
    pub(crate) fn after_election(self, head: Head, same_leader: bool) -> (Option<GapReason>, Self) {
        if self.lineage == Lineage::Plain || self.leader_epoch == head.leader_epoch {
            return (None, self);
        }
        let here = Self { leader_epoch: head.leader_epoch, ..self };
        let compares_terms =
            self.leader_epoch != 0 && (self.leader_epoch | head.leader_epoch) & LOCAL_EPOCH == 0;
        let is_unwritten = head.offset == self.mark && !head.ends_in_own_entry;
        let after = match self.lineage {
            _ if head.term.is_none() => {
                return ((!same_leader).then_some(GapReason::Unproved), here);
            }
            Lineage::Child if compares_terms && head.offset >= self.mark => here,
            // A replay does not show the timestamp that the child's keys have from its parent.
            Lineage::Child if same_leader && is_unwritten && !compares_terms => {
                return (None, Self { offset: self.offset, ..Self::in_child(head, None) });
            }
            Lineage::Child => Self::in_child(head, Some(self.mark).filter(|it| head.offset < *it)),
            _ if same_leader && !compares_terms => return (None, here),
            _ => Self { offset: self.offset.min(head.offset), ..self.rewound_to(head) },
        };
        (Some(if compares_terms { GapReason::Rewound } else { GapReason::Unproved }), after)
    }

    /// After `batch`, if nothing speaks against it.
    pub(crate) fn after(self, batch: Stamp) -> Self {
        if batch.offset <= self.mark {
            return Self { offset: batch.offset, ..self };
        }
        let (offset, timestamp) = (batch.offset, Some(batch.timestamp));
        let after = Self { offset, mark: offset, timestamp, sealed: false, ..self };
        if self.lineage == Lineage::Child { after.plain() } else { after }
    }

    /// Between a gap and `batch`, after which this position is. That batch is then the proof.
    pub(crate) fn just_before(self, batch: Stamp) -> Self {
        let leader_epoch =
            if self.lineage == Lineage::Plain { batch.timestamp } else { self.leader_epoch };
        let offset = batch.offset - 1;
        Self { offset, mark: offset, timestamp: None, leader_epoch, ..self }
    }

    pub(crate) fn is_just_before(self, batch: Stamp) -> bool {
        self.lineage == Lineage::Plain && self == self.just_before(batch)
    }

    /// Whether two watchers stand at the same place, though one may know more of it than the other.
    pub(crate) fn coincides_with(self, other: Self) -> bool {
        let same_leader_epoch = self.leader_epoch == other.leader_epoch
            || self.lineage.min(other.lineage) == Lineage::Plain;
        let place = |it: Self| (it.offset, it.mark, it.timestamp);
        same_leader_epoch && place(self) == place(other)
    }

    /// Whether `batch`, which should be from before this position, was written after it.
    pub(crate) fn predates(self, batch: Stamp) -> bool {
        self.timestamp.is_some_and(|ours| ours < batch.timestamp)
    }

    pub(crate) fn contradicts(self, timestamp: Option<u64>) -> bool {
        self.timestamp.zip(timestamp).is_some_and(|(ours, theirs)| ours != theirs)
    }

    /// Whether `last`, the last batch stored up to the mark, is a child's own where none was found
    /// before. The child may have begun again, or a replay may have been too slow.
    pub(crate) fn is_surprised_by(self, last: Stamp) -> bool {
        self.lineage == Lineage::Child && self.timestamp.is_none() && !last.inherited
    }

    /// Whether it knows its last batch, or that none was found.
    pub(crate) fn knows_its_last_batch(self) -> bool {
        self.lineage == Lineage::Child || self.timestamp.is_some()
    }

    /// Whether `last`, the last batch stored up to the mark, is of another history. A child keeps
    /// only some of its parent's batches, so an inherited one may be older than ours.
    pub(crate) fn is_refuted_by(self, last: Stamp) -> bool {
        match last.inherited {
            true => self.predates(last),
            false => self.contradicts(Some(last.timestamp)),
        }
    }
}
