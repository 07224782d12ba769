//! Compares what one subscriber was handed with the ledger and with what the storm did.

use std::collections::BTreeMap;
use std::time::Duration;

use oxeye::{Cursor, Event, GapReason};
use oxeye_testkit::internal::proto::hash::key_hash;

use super::ledger::{Ledger, Outcome, Write};
use crate::world::{Change, Upheaval, World};

/// What a subscriber was handed and when, across all its restarts.
#[derive(Default)]
pub(super) struct Seen {
    pub(super) live_from: Option<Duration>,
    pub(super) events: Vec<(Duration, Event)>,
}

impl Seen {
    pub(super) fn has(&self, key: &str) -> bool {
        self.events.iter().any(|(_, event)| event.key().is_some_and(|seen| *seen == key))
    }

    pub(super) fn has_gap_since(&self, since: Duration) -> bool {
        self.events.iter().any(|(at, event)| *at >= since && matches!(event, Event::Gap { .. }))
    }

    /// Takes back the part of a batch that `cursor` has not passed, since it must come again.
    pub(super) fn forget_unfinished_batch(&mut self, cursor: &Cursor) {
        let place = |event: &Event| Some((event.shard(), event.offset()?));
        let Some((shard, offset)) = self.events.last().and_then(|(_, event)| place(event)) else {
            return;
        };
        if cursor.offsets().any(|(id, passed)| id == shard && passed < offset) {
            while self.events.pop_if(|(_, event)| place(event) == Some((shard, offset))).is_some() {
            }
        }
    }
}

struct Audit<'a> {
    world: &'a World,
    upheavals: &'a [Upheaval],
    /// Each event with its time and, unless it is a gap, its write.
    items: Vec<Item<'a>>,
}

struct Item<'a> {
    at: Duration,
    event: &'a Event,
    write: Option<&'a Write>,
}

type Verdict = Result<(), String>;

pub(super) fn check(world: &World, ledger: &Ledger<'_>, seen: &Seen) -> Verdict {
    let (writes, upheavals) = (ledger.writes(), world.upheavals());
    let mut items = Vec::new();
    for (at, event) in &seen.events {
        let write = writes.iter().find(|write| write.is_told_by(event));
        match (event, write) {
            (Event::Gap { .. }, _) => world.count("gaps"),
            (_, Some(write)) if write.outcome != Outcome::NotApplied => world.count("events"),
            _ => {
                return Err(format!("{event:?} came of no write that may have applied: {write:?}"));
            }
        }
        items.push(Item { at: *at, event, write });
    }
    let audit = Audit { world, upheavals: &upheavals, items };
    audit.check_versions()?;
    audit.check_order()?;
    audit.check_repeats()?;
    audit.check_causes()?;
    audit.check_erasures()?;
    let live_from = seen.live_from.expect("every subscriber opens");
    let owed = |write: &&Write| write.outcome == Outcome::Acknowledged && write.sent > live_from;
    writes.iter().filter(owed).try_for_each(|write| audit.check_delivery(write))
}

impl Audit<'_> {
    /// Whether `item` is from a shard that holds the key of `write`.
    fn concerns(&self, item: &Item<'_>, write: &Write) -> bool {
        let hash = key_hash(write.key.as_bytes());
        self.world.shard_overlaps(item.event.shard(), &(hash..=hash))
    }

    fn is_gap_over(&self, item: &Item<'_>, write: &Write) -> bool {
        item.write.is_none() && self.concerns(item, write)
    }

    /// The spans of time whose writes a wipe or a restore took back.
    fn erasures(&self) -> impl Iterator<Item = (Duration, Duration)> {
        self.upheavals.iter().filter_map(|upheaval| match upheaval.kind {
            Change::Erase { since } => Some((since, upheaval.at)),
            _ => None,
        })
    }

    /// Each event names the version of its put, unless a busy split has replayed that.
    fn check_versions(&self) -> Verdict {
        for Item { event, write, .. } in &self.items {
            let Some(write) = write.filter(|write| !write.has_version_of(event)) else { continue };
            let replays = |it: &Upheaval| it.kind == Change::BusySplit && touches(it, write);
            if write.shard() == Some(event.shard()) || !self.upheavals.iter().any(replays) {
                return Err(format!("{event:?} names another version than {write:?}"));
            }
        }
        Ok(())
    }

    /// Between gaps, a shard's offsets never fall.
    fn check_order(&self) -> Verdict {
        let mut offsets = BTreeMap::new();
        for Item { event, .. } in &self.items {
            let before = offsets.insert(event.shard(), event.offset()).flatten();
            if event.offset().is_some() && before > event.offset() {
                return Err(format!("{event:?} came after offset {before:?}"));
            }
        }
        Ok(())
    }

    /// An event comes again only after a gap, and only if a split replayed it or offsets fell.
    fn check_repeats(&self) -> Verdict {
        for (index, item) in self.items.iter().enumerate() {
            let Some(write) = item.write else { continue };
            let Some(first) = self.items[..index].iter().rposition(|it| write.is_told_by(it.event))
            else {
                continue;
            };
            let replays = |upheaval: &Upheaval| {
                let replayed =
                    upheaval.kind == Change::BusySplit && *write.applied.start() <= upheaval.at;
                upheaval.at <= item.at
                    && touches(upheaval, write)
                    && (replayed || upheaval.kind.rewinds())
            };
            let announced = self.items[first..index].iter().any(|it| self.is_gap_over(it, write));
            if !announced || !self.upheavals.iter().any(replays) {
                return Err(format!("{:?} came again at {:?}", item.event, item.at));
            }
            self.world.count("repeats");
        }
        Ok(())
    }

    /// An acknowledged write is delivered, or a gap stands where it would have come.
    fn check_delivery(&self, write: &Write) -> Verdict {
        if self.items.iter().any(|item| write.is_told_by(item.event)) {
            return Ok(());
        }
        let of_its_key = |item: &Item<'_>| item.write.is_some_and(|other| other.key == write.key);
        if write.may_be_merged && self.items.iter().any(of_its_key) {
            return Ok(());
        }
        let (earliest, latest) = write.applied.clone().into_inner();
        let is_gap = |item: &Item<'_>| item.at >= earliest && self.is_gap_over(item, write);
        let is_later = |item: &Item<'_>| {
            let at = item.write.map(|other| *other.applied.start()).filter(|at| *at > latest);
            at.is_some_and(|at| self.world.shard_held(item.event.shard(), &write.key, at))
        };
        match self.items.iter().find(|item| is_gap(item) || is_later(item)) {
            Some(item) if is_gap(item) => self.world.count("writes covered by a gap"),
            // The store is back in a state that the subscriber had not passed, so it cannot tell.
            _ if self.erasures().any(|(since, until)| since <= latest && earliest <= until) => {
                self.world.count("writes erased unseen");
            }
            next => {
                return Err(format!("{write:?} is missing before {:?}", next.map(|it| it.event)));
            }
        }
        Ok(())
    }

    /// A subscriber that was told of a write hears of a gap if that write is then erased.
    fn check_erasures(&self) -> Verdict {
        for (index, item) in self.items.iter().enumerate() {
            let Some(write) = item.write else { continue };
            let (earliest, latest) = (*write.applied.start(), item.at.min(*write.applied.end()));
            let is_erased =
                self.erasures().any(|(since, until)| since < earliest && latest < until);
            let is_told = self.items[index..].iter().any(|it| self.is_gap_over(it, write));
            if is_erased && !is_told {
                return Err(format!("{:?} was erased, and no gap followed", item.event));
            }
        }
        Ok(())
    }

    /// Each gap has a cause of its own, which the subscriber had not already got past.
    fn check_causes(&self) -> Verdict {
        let mut spent = BTreeMap::<_, usize>::new();
        for (index, item) in self.items.iter().enumerate() {
            let &Event::Gap { shard, reason, .. } = item.event else { continue };
            let of_shard = self.items[..index].iter().filter(|it| it.event.shard() == shard);
            let has_been_rewound = (of_shard.clone())
                .any(|it| matches!(it.event, Event::Gap { reason: GapReason::Rewound, .. }));
            let passed =
                of_shard.filter_map(|it| it.write).map(|write| *write.applied.start()).max();
            let concerns =
                |it: &Upheaval| it.at <= item.at && self.world.shard_overlaps(shard, &it.hashes);
            let has_had = |wanted: &dyn Fn(Change) -> bool| {
                self.upheavals.iter().any(|it| concerns(it) && wanted(it.kind))
            };
            let has_gone_back = has_been_rewound && has_had(&|it| it == Change::HiddenSuccessor);
            let is_wary = |it: &Upheaval| it.kind.rewinds() || it.kind == Change::BusySplit;
            // Without internal keys, a stored batch is the only proof. It has to exist, and its
            // replay has to get through.
            let lacks_proof = self.world.faults.iter().any(|fault| fault.hides_leaders())
                || has_had(&|it| {
                    it.rewinds()
                        || matches!(
                            it,
                            Change::Trim { .. } | Change::BareHole { .. } | Change::BusySplit
                        )
                });
            // A cause is spent separately on a split's gap, and on one that comes after its end.
            let account = |cause: usize| {
                let Upheaval { kind, until, .. } = self.upheavals[cause];
                let is_late = kind == Change::KeysWithheld && passed > Some(until);
                (cause, shard, reason == GapReason::Split || is_late)
            };
            let causes = self.upheavals.iter().enumerate().filter(|&(number, upheaval)| {
                let is_rewound =
                    self.upheavals[..number].iter().any(|it| concerns(it) && is_wary(it));
                let used = spent.get(&account(number)).copied().unwrap_or(0);
                let is_past = match upheaval.kind {
                    // An election that the same node wins shows only when the call is renewed.
                    Change::Election | Change::IdleSplit | Change::Erase { .. } => false,
                    // A position that was taken without a term meets one only at the next call.
                    Change::KeysWithheld if reason == GapReason::Unproved && used == 0 => false,
                    _ => passed > Some(upheaval.until),
                };
                let is_spent = match upheaval.kind {
                    // A client can turn to the deposed leader, and back, more than once.
                    Change::HiddenSuccessor => false,
                    Change::KeysWithheld => !lacks_proof,
                    // It can come between the reads of one check, and pass where that goes on.
                    Change::Trim { .. } => used > 1,
                    _ => used > 0,
                };
                // One that has gone back to a deposed leader's state passes the same places again.
                let is_again = reason == GapReason::Trimmed && has_gone_back;
                concerns(upheaval)
                    && (is_again || (!is_spent && !is_past))
                    && explains(upheaval.kind, reason, is_rewound)
            });
            // A cause that is never spent comes first, and one that can explain any gap last.
            let cause = causes.min_by_key(|(_, it)| (it.at == it.until, it.kind.rewinds()));
            let Some((cause, Upheaval { kind, .. })) = cause else {
                return Err(format!("{:?} at {:?} has no cause", item.event, item.at));
            };
            match kind {
                Change::HiddenSuccessor => self.world.count("gaps beside a hidden successor"),
                Change::KeysWithheld => self.world.count("gaps without internal keys"),
                _ => {}
            }
            *spent.entry(account(cause)).or_default() += 1;
        }
        Ok(())
    }
}

fn touches(upheaval: &Upheaval, write: &Write) -> bool {
    upheaval.hashes.contains(&key_hash(write.key.as_bytes()))
}

/// Whether `change` can bring about a gap for `reason`.
fn explains(change: Change, reason: GapReason, is_rewound: bool) -> bool {
    match change {
        Change::Trim { .. } | Change::BareHole { .. } => reason == GapReason::Trimmed,
        // A child that holds no batch cannot show a paused subscriber that it was not rewound.
        Change::BusySplit => reason != GapReason::Rewound,
        Change::IdleSplit | Change::Erase { .. } => true,
        Change::HiddenSuccessor => reason != GapReason::Trimmed,
        // The rewound child of a split loses writes at an election, and nothing shows it.
        Change::Election => is_rewound && reason == GapReason::Rewound,
        Change::KeysWithheld => matches!(reason, GapReason::Trimmed | GapReason::Unproved),
        Change::EarlyExpiry => false,
    }
}
