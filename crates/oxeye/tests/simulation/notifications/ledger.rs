//! Every write that was sent, and what its sender was told.

use std::cell::{Ref, RefCell};
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use oxeye::{Client, Event, PutResult, Result};
use oxeye_testkit::internal::SIMULATED_EPOCH_MS;

use crate::world::{Change, World};

pub(super) const PREFIX: &str = "/watched/";

/// A key gets each at most once, so an event names its write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Create,
    /// On the condition of this version.
    Overwrite(i64),
    Delete,
}

#[derive(Debug)]
pub(super) struct Write {
    pub(super) key: String,
    pub(super) kind: Kind,
    writer: usize,
    pub(super) sent: Duration,
    pub(super) outcome: Outcome,
    /// When it can have taken effect.
    pub(super) applied: RangeInclusive<Duration>,
    /// Whether a later write to its key may have shared its batch, and so taken its event.
    pub(super) may_be_merged: bool,
    put: Option<PutResult>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Acknowledged,
    NotApplied,
    Unknown,
}

impl Write {
    /// Whether `event`, which tells of this write, names the version that its sender was told. The
    /// child of a split that replays a put gives it another.
    pub(super) fn has_version_of(&self, event: &Event) -> bool {
        match (event, &self.put) {
            (Event::Created { version_id, .. } | Event::Modified { version_id, .. }, Some(put)) => {
                put.version.id == *version_id
            }
            _ => true,
        }
    }

    pub(super) fn shard(&self) -> Option<i64> {
        self.put.as_ref().map(|put| put.shard)
    }

    pub(super) fn is_told_by(&self, event: &Event) -> bool {
        event.key().is_some_and(|key| *key == self.key.as_str())
            && matches!(
                (self.kind, event),
                (Kind::Create, Event::Created { .. })
                    | (Kind::Overwrite(_), Event::Modified { .. })
                    | (Kind::Delete, Event::Deleted { .. })
            )
    }
}

pub(super) struct Ledger<'a> {
    world: &'a World,
    writes: RefCell<Vec<Write>>,
}

impl<'a> Ledger<'a> {
    pub(super) fn new(world: &'a World) -> Self {
        Self { world, writes: RefCell::default() }
    }

    pub(super) fn writes(&self) -> Ref<'_, Vec<Write>> {
        self.writes.borrow()
    }

    pub(super) fn is_acknowledged(&self, key: &str) -> bool {
        self.writes().iter().any(|write| write.key == key && write.outcome == Outcome::Acknowledged)
    }

    /// A key that `writer` has created and nothing else, with its version.
    pub(super) fn oldest_untouched(&self, writer: usize) -> Option<(String, i64)> {
        let writes = self.writes();
        let is_alone =
            |write: &&Write| writes.iter().filter(|other| other.key == write.key).count() == 1;
        let mut own = writes.iter().filter(|write| write.writer == writer).filter(is_alone);
        own.find_map(|write| Some((write.key.clone(), write.put.as_ref()?.version.id)))
    }

    /// Fixes a write's place in the order. The future that it gives books the reply.
    pub(super) async fn send(
        &self,
        writer: usize,
        client: &Client,
        key: String,
        kind: Kind,
    ) -> LocalBoxFuture<'_, ()> {
        let (sent, index) = (self.world.now(), self.writes().len());
        let reply = match kind {
            Kind::Delete => {
                let reply = client.delete(&key).send().await.unwrap();
                reply.map(|reply| reply.map(|existed| (existed, None))).boxed_local()
            }
            Kind::Create | Kind::Overwrite(_) => {
                let put = client.put(&key, "");
                let put = if let Kind::Overwrite(id) = kind { put.if_version(id) } else { put };
                put.send()
                    .await
                    .unwrap()
                    .map(|reply| reply.map(|put| (true, Some(put))))
                    .boxed_local()
            }
        };
        let mut writes = self.writes.borrow_mut();
        assert_eq!(writes.len(), index, "a write waited for room, so the ledger's order is wrong");
        for earlier in writes.iter_mut().filter(|earlier| earlier.key == key) {
            earlier.may_be_merged = earlier.outcome == Outcome::Unknown;
        }
        let (outcome, applied) = (Outcome::Unknown, sent..=Duration::MAX);
        writes.push(Write {
            key,
            kind,
            writer,
            sent,
            outcome,
            applied,
            may_be_merged: false,
            put: None,
        });
        reply.map(move |reply| self.book(index, reply)).boxed_local()
    }

    fn book(&self, index: usize, reply: Result<(bool, Option<PutResult>)>) {
        let write = &mut self.writes.borrow_mut()[index];
        write.outcome = match &reply {
            Ok((true, _)) => Outcome::Acknowledged,
            Err(error) if error.may_have_applied() => Outcome::Unknown,
            _ => Outcome::NotApplied,
        };
        let error = reply.as_ref().err().map(|error| format!(" ({error})")).unwrap_or_default();
        if let Ok((_, put)) = reply {
            self.world.count("acknowledged writes");
            let at = |put: &PutResult| {
                Duration::from_millis(put.version.modified_ms - SIMULATED_EPOCH_MS)
            };
            write.applied =
                put.as_ref().map_or(write.sent..=self.world.now(), |put| at(put)..=at(put));
            write.put = put;
        }
        let Write { kind, key, outcome, applied, .. } = write;
        self.world
            .note(format_args!("{kind:?} {key}: {outcome:?} from {:?}{error}", applied.start()));
    }

    /// One writer's puts to one shard took effect in the order they were sent. Version ids show
    /// that, unless an erasure between two puts has set them back.
    pub(super) fn check_order(&self) {
        let (upheavals, writes) = (self.world.upheavals(), self.writes());
        let erasures = upheavals.iter().filter(|it| matches!(it.kind, Change::Erase { .. }));
        let is_erased = |span: RangeInclusive<_>| erasures.clone().any(|it| span.contains(&it.at));
        let puts: Vec<_> = writes.iter().filter_map(|it| Some((it, it.put.as_ref()?))).collect();
        for (index, (write, put)) in puts.iter().enumerate() {
            let same_way =
                |it: &&(&Write, &PutResult)| (it.0.writer, it.1.shard) == (write.writer, put.shard);
            for (earlier, its_put) in puts[..index].iter().filter(same_way) {
                let (then, now) = (*earlier.applied.start(), *write.applied.start());
                let is_later =
                    then <= now && (its_put.version.id < put.version.id || is_erased(then..=now));
                // They may have been sent to two children, which an erasure has joined again.
                let went_apart = || {
                    is_erased(Duration::ZERO..=now.max(then))
                        && self.world.has_parted(&earlier.key, &write.key)
                };
                assert!(is_later || went_apart(), "{write:?} overtook {earlier:?}");
            }
        }
    }
}
