use super::GapReason::{Rewound, Trimmed, Unproved};
use super::*;
use crate::types::Result;

/// After batch 10, written at time 100, which a leader of an earlier term has confirmed.
const OURS: Position = Position {
    offset: 10,
    mark: 10,
    timestamp: Some(100),
    sealed: true,
    lineage: Lineage::Plain,
    leader_epoch: 1,
};
/// The shard's present term.
const TERM: Term = Term { number: 2, began: 50 };
const REIGN: u64 = 52;
const NEW_CALL: CallRecord = CallRecord {
    proved: false,
    bound: false,
    caught_up: false,
    checked: false,
    later: false,
    lasting: None,
    last_version_id: None,
    may_be_a_child: false,
    has_own_entries: false,
};
const PROVED: CallRecord = CallRecord { proved: true, ..NEW_CALL };

/// A shard that answers whatever a decision needs, and counts the reads.
struct Shard {
    head: Head,
    stored: Vec<Stamp>,
}

fn own(offset: i64, timestamp: u64) -> Stamp {
    Stamp { offset, timestamp, inherited: false }
}

fn inherited(offset: i64) -> Stamp {
    Stamp { offset, timestamp: 1, inherited: true }
}

fn shard(offset: i64, timestamp: u64, ends_in_batch: bool, stored: &[Stamp]) -> Shard {
    let (timestamp, term) = (Some(timestamp), Some(TERM));
    let (leader_epoch, ends_in_own_entry, last_version_id) = (REIGN, false, Some(7));
    let head = Head {
        offset,
        timestamp,
        ends_in_batch,
        leader_epoch,
        ends_in_own_entry,
        term,
        last_version_id,
    };
    Shard { head, stored: stored.into() }
}

impl Shard {
    fn decide<T>(&self, decide: impl Fn(&Evidence) -> Result<T, Need>) -> (T, usize) {
        let mut evidence = Evidence::default();
        for reads in 0..4 {
            let mut stored = self.stored.iter().copied();
            match decide(&evidence) {
                Ok(verdict) => return (verdict, reads),
                Err(Need::Head) => evidence.head = Some(self.head),
                Err(Need::AnyStored(first, last)) => {
                    evidence.any_stored =
                        Some(stored.any(|batch| (first..=last).contains(&batch.offset)));
                }
                Err(Need::LastOwn(first, last)) => {
                    let is_own = |it: &Stamp| !it.inherited && (first..=last).contains(&it.offset);
                    evidence.last_own = Some(stored.rfind(is_own).map(|it| it.offset));
                }
                Err(Need::BegunAgain(_)) => evidence.has_begun_again = Some(false),
                Err(Need::LastStored(at)) => {
                    evidence.last_stored = Some(stored.rfind(|batch| batch.offset <= at))
                }
            }
        }
        panic!("a decision reads each thing once")
    }

    fn probe(&self, position: Position) -> (Probed, usize) {
        self.decide(|evidence| position.probe(NEW_CALL, evidence))
    }

    fn admit(&self, position: Position, batch: Stamp, call: CallRecord) -> (Admitted, usize) {
        self.decide(|evidence| position.admit(batch, None, call, evidence))
    }

    fn position(&self, lineage: Lineage) -> Position {
        Position { lineage, ..Position::at(self.head) }
    }
}

#[test]
fn an_idle_shard_costs_one_read_and_a_second_for_control_entries() {
    let confirmed = Position { leader_epoch: REIGN, ..OURS };
    assert_eq!(shard(10, 100, true, &[]).probe(OURS), (Probed::CaughtUp(confirmed), 1));
    let checksums = shard(13, 100, false, &[]);
    assert_eq!(checksums.probe(OURS), (Probed::CaughtUp(checksums.position(Lineage::Plain)), 2));
}

#[test]
fn an_undelivered_batch_shows_the_call_to_be_behind() {
    assert_eq!(shard(12, 120, false, &[own(11, 120)]).probe(OURS), (Probed::Behind, 2));
    // A new leader's clock may be slow, and two batches may share a millisecond.
    assert_eq!(shard(11, 90, true, &[own(11, 90)]).probe(OURS).0, Probed::Behind);
    assert_eq!(shard(11, 100, true, &[own(11, 100)]).probe(OURS).0, Probed::Behind);
    assert_eq!(shard(12, 100, false, &[own(11, 100)]).probe(OURS).0, Probed::Behind);
    assert!(matches!(shard(11, 100, false, &[inherited(11)]).probe(OURS).0, Probed::CaughtUp(_)));
}

#[test]
fn a_batch_that_is_gone_is_a_loss() {
    let trimmed = shard(12, 120, false, &[]);
    assert_eq!(trimmed.probe(OURS).0, Probed::Lost(Trimmed, trimmed.position(Lineage::Plain)));
}

#[test]
fn an_entry_is_unexplained_while_it_may_be_a_trimmed_batch_of_our_millisecond() {
    let unsealed = Position { sealed: false, ..OURS };
    for ends_in_batch in [false, true] {
        let trimmed = shard(12, 100, ends_in_batch, &[]);
        assert_eq!(
            trimmed.probe(unsealed).0,
            Probed::Unexplained(trimmed.position(Lineage::Plain))
        );
        let whole = shard(12, 100, ends_in_batch, &[own(10, 100)]);
        assert!(matches!(whole.probe(unsealed).0, Probed::CaughtUp(_)));
    }
}

#[test]
fn a_position_without_a_timestamp_holds_only_in_its_own_term() {
    let (shard, blank) =
        (shard(10, 100, true, &[own(10, 100)]), Position { timestamp: None, ..OURS });
    let current = shard.position(Lineage::Plain);
    assert_eq!(shard.probe(blank).0, Probed::Lost(Unproved, current));
    assert_eq!(shard.probe(Position { leader_epoch: REIGN, ..blank }).0, Probed::CaughtUp(current));
    let next = own(11, 110);
    assert_eq!(
        shard.admit(blank, next, NEW_CALL).0,
        Admitted::Deliver(Some(Unproved), current.after(next))
    );
}

#[test]
fn another_history_is_a_loss() {
    for other in [
        shard(-1, 0, false, &[]),
        shard(9, 100, true, &[]),
        shard(10, 130, true, &[]),
        shard(12, 50, false, &[]),
    ] {
        assert_eq!(other.probe(OURS).0, Probed::Lost(Rewound, other.position(Lineage::Rewound)));
    }
}

#[test]
fn only_the_first_batch_of_a_call_and_jumps_cost_a_read() {
    let shard = shard(13, 130, true, &[own(10, 100), own(13, 130)]);
    let deliver = |batch| Admitted::Deliver(None, OURS.after(batch));
    assert_eq!(shard.admit(OURS, own(11, 110), PROVED), (deliver(own(11, 110)), 0));
    assert_eq!(shard.admit(OURS, own(11, 110), NEW_CALL), (deliver(own(11, 110)), 1));
    assert_eq!(shard.admit(OURS, own(13, 130), PROVED), (deliver(own(13, 130)), 1));
    assert_eq!(shard.admit(OURS, own(10, 100), NEW_CALL), (Admitted::Skip(OURS), 0));
}

#[test]
fn a_jump_over_trimmed_history_is_a_gap_unless_the_call_was_caught_up() {
    let (shard, batch) = (shard(13, 130, true, &[own(13, 130)]), own(13, 130));
    let after = Position { leader_epoch: REIGN, ..OURS.after(batch) };
    assert_eq!(shard.admit(OURS, batch, PROVED).0, Admitted::Deliver(Some(Trimmed), after));
    let caught_up = CallRecord { caught_up: true, bound: true, ..NEW_CALL };
    assert_eq!(shard.admit(OURS, batch, caught_up).0, Admitted::Deliver(None, after));
}

#[test]
fn a_wiped_server_that_has_passed_our_offset_is_found_out() {
    let shard = shard(12, 220, true, &[own(10, 200), own(11, 210), own(12, 220)]);
    let position = Position { offset: 10, ..shard.position(Lineage::Rewound) };
    assert_eq!(shard.admit(OURS, own(11, 210), NEW_CALL).0, Admitted::Lost(Rewound, position));
}

#[test]
fn a_busy_child_is_resumed_where_its_parent_was_left() {
    let shard = shard(12, 120, true, &[inherited(11), own(12, 120)]);
    let child = Position::in_child(shard.head, Some(10));
    assert_eq!((child.offset, child.mark, child.lineage), (10, 12, Lineage::Child));
    assert_eq!(shard.probe(child).0, Probed::Behind);
    let replayed = Position { offset: 11, ..child };
    assert_eq!(shard.admit(child, inherited(11), NEW_CALL).0, Admitted::Deliver(None, replayed));
    assert_eq!(child.after(own(13, 130)).lineage, Lineage::Plain);
}

#[test]
fn a_rewound_child_is_followed_from_its_start() {
    let child = Position { lineage: Lineage::Child, ..OURS };
    let shard = shard(1, 200, true, &[inherited(0), own(1, 200), inherited(2)]);
    let rewound = Position { offset: -1, ..shard.position(Lineage::Rewound) };
    assert_eq!(shard.probe(child).0, Probed::Lost(Rewound, rewound));
    assert_eq!(Position::in_child(shard.head, Some(10)), rewound);
    assert_eq!(
        shard.admit(rewound, inherited(0), NEW_CALL).0,
        Admitted::Skip(Position { offset: 0, ..rewound })
    );
    let current = rewound.after(own(1, 200));
    assert_eq!(shard.admit(current, inherited(2), PROVED).0, Admitted::Reopen(current));
}

#[test]
fn a_leftover_is_skipped_only_while_it_is_still_stored() {
    let position = Position { lineage: Lineage::Rewound, leader_epoch: REIGN, ..OURS };
    let control = shard(12, 120, true, &[inherited(11), own(12, 120)]);
    assert_eq!(control.admit(OURS, inherited(11), PROVED).0, Admitted::Skip(position));
    let overwritten = shard(12, 120, true, &[own(11, 110), own(12, 120)]);
    assert_eq!(overwritten.admit(OURS, inherited(11), PROVED).0, Admitted::Reopen(position));
}

#[test]
fn the_next_offset_after_trimmed_history_is_a_gap_unless_the_server_is_shown_to_be_ours() {
    let (shard, batch) = (shard(11, 110, true, &[own(11, 110)]), own(11, 110));
    let gap = |position, call| match shard.admit(position, batch, call).0 {
        Admitted::Deliver(reason, _) => reason,
        verdict => panic!("{verdict:?}"),
    };
    let since_term = |number| {
        let before = Head { term: Some(Term { number, began: 1 }), ..shard.head };
        CallRecord { lasting: Some(before), ..NEW_CALL }
    };
    assert_eq!(gap(OURS, NEW_CALL), Some(Trimmed));
    assert_eq!(gap(Position { leader_epoch: REIGN, ..OURS }, NEW_CALL), None);
    assert_eq!(gap(OURS, CallRecord { bound: true, ..NEW_CALL }), None);
    assert_eq!(gap(OURS, since_term(TERM.number - 1)), None);
    assert_eq!(gap(OURS, since_term(TERM.number)), Some(Trimmed));
    let child = Position { lineage: Lineage::Child, leader_epoch: REIGN, ..OURS };
    assert_eq!(gap(child, CallRecord { bound: true, ..NEW_CALL }), Some(Trimmed));
}

#[test]
fn a_batch_from_before_our_position_that_is_newer_than_it_is_of_another_history() {
    let replaying = Position { offset: 3, lineage: Lineage::Child, ..OURS };
    let rewound = shard(4, 200, true, &[own(4, 200)]);
    let from_the_start = Position { offset: -1, ..rewound.position(Lineage::Rewound) };
    let verdict = rewound.admit(replaying, own(4, 200), NEW_CALL).0;
    assert_eq!(verdict, Admitted::Lost(Rewound, from_the_start));

    let [below, above] = [10, 11].map(|offset| Stamp { timestamp: 200, ..inherited(offset) });
    for (stored, batch) in [(below, own(11, 210)), (above, above)] {
        let verdict = shard(11, 210, true, &[stored]).admit(OURS, batch, NEW_CALL).0;
        assert!(matches!(verdict, Admitted::Lost(Rewound, _)), "{verdict:?}");
    }
}

#[test]
fn an_election_is_a_loss_only_where_writes_may_not_have_been_replicated() {
    let head = Head { leader_epoch: 7, ..shard(10, 100, true, &[]).head };
    assert_eq!(OURS.after_election(head, false), (None, OURS));
    for lineage in [Lineage::Child, Lineage::Rewound] {
        let after = Position { lineage, leader_epoch: 7, sealed: false, ..OURS };
        assert_eq!(
            Position { leader_epoch: 6, ..after }.after_election(head, true),
            (Some(Rewound), after)
        );
        assert_eq!(after.after_election(head, false), (None, after));
        let unknown = Position { leader_epoch: 0, ..after };
        assert_eq!(unknown.after_election(head, true), (None, after));
        assert_eq!(unknown.after_election(head, false), (Some(Unproved), after));
        let written = Head { ends_in_own_entry: true, ..head };
        assert_eq!(unknown.after_election(written, true).0.is_some(), lineage == Lineage::Child);
    }
}

#[test]
fn a_childs_own_batch_where_none_was_found_is_a_gap() {
    let child = Position { offset: 8, timestamp: None, lineage: Lineage::Child, ..OURS };
    let stored = shard(11, 200, true, &[own(9, 200), own(10, 200), own(11, 200)]);
    for (at, batch) in [(child, own(9, 200)), (Position { offset: 10, ..child }, own(11, 200))] {
        let verdict = stored.admit(at, batch, NEW_CALL).0;
        assert!(matches!(verdict, Admitted::Deliver(Some(Unproved), _)), "{verdict:?}");
    }
}
