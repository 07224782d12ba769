//! Splitting a shard, with the marks that Oxia v0.17.1 leaves on its children.

use std::collections::BTreeMap;
use std::io;

use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::internal;
use oxeye_proto::messages::{NotificationBatch, NotificationEntry};
use prost::Message;

use super::{Control, in_memory};
use crate::machine::{Editor, Head, Record, View};
use crate::store::catalog::Placement;
use crate::store::{Direction, Transaction};

/// What the parent was doing while it was split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// It was taking writes. The children go on from its offset.
    Busy {
        /// How many of its last offsets the children replay. Those batches bear a child's id, and
        /// their puts get new version ids, unless they override them. Earlier
        /// batches keep the parent's id.
        replayed: u32,
    },
    /// It was idle. The children's offsets start again at 0, over the batches that they inherit.
    Idle,
}

impl Control {
    /// Replaces a shard by two new ones with half of its hashes each, and returns their ids. Both
    /// inherit its sessions. Its calls end, and assignment calls get the new shards.
    pub fn split(&self, shard: i64, kind: Split) -> [i64; 2] {
        let _turn = self.turn();
        let (node, parent, store) = (&self.0, self.shard(shard), self.0.snapshot());
        let first = self.shards().last().map_or(0, |&highest| highest as u16 + 1);
        let (low, high) = parent.placement.range.halves();
        let child = |id, range| Placement { id, range, ..parent.placement.clone() };
        let layout = vec![child(first, low), child(first + 1, high)];
        let view = View { store: &store, keys: parent.keys };
        let mut transaction = Transaction::new((*store).clone());
        for &Placement { id, range, .. } in &layout {
            let editor = in_memory(node.editor(&mut transaction, node.keys(id), 0));
            let (replayed_ids, head) = (BTreeMap::new(), in_memory(view.head()));
            in_memory(Child { parent: view, id, range, editor, replayed_ids }.inherit(head, kind));
        }
        for item in store.scan(&parent.keys.visible(), Direction::Up) {
            transaction.delete(in_memory(item).key());
        }
        in_memory(node.begin_term(transaction, &layout, |id| id == shard, |_| Ok(())));
        [first.into(), (first + 1).into()]
    }
}

struct Child<'a> {
    parent: View<'a>,
    id: u16,
    range: HashRange,
    editor: Editor<'a>,
    /// The new version id of each replayed put, by the parent's.
    replayed_ids: BTreeMap<i64, i64>,
}

impl Child<'_> {
    fn inherit(mut self, head: Head, kind: Split) -> io::Result<()> {
        self.editor.head = head;
        match kind {
            Split::Busy { replayed } => {
                self.inherit_batches(head.next_offset - i64::from(replayed))?
            }
            Split::Idle => {
                self.inherit_batches(i64::MAX)?;
                self.editor.head.inherited_offsets = head.next_offset.max(head.inherited_offsets);
                self.editor.head.next_offset = 0;
            }
        }
        self.inherit_records()?;
        self.editor.save_head();
        Ok(())
    }

    fn inherit_batches(&mut self, first_replayed: i64) -> io::Result<()> {
        let mut batches = Vec::new();
        for item in self.parent.store.scan(&self.parent.batches_after(-1), Direction::Up) {
            batches.push(NotificationBatch::decode(Record::parse(&item?.value().bytes()?)?.1)?);
        }
        let replayed = batches.iter().filter(|batch| batch.offset >= first_replayed);
        let ids = replayed.flat_map(|batch| &batch.notifications).filter_map(version_id);
        let counter = self.editor.head.next_version_id;
        self.editor.head.next_version_id = ids.fold(counter, i64::min);
        for mut batch in batches {
            if batch.offset >= first_replayed {
                self.replay(&mut batch, counter);
            } else {
                batch.notifications.retain(|entry| self.owns(key(entry), None));
                if batch.notifications.is_empty() {
                    continue;
                }
            }
            self.editor.store_batch(&batch);
        }
        Ok(())
    }

    /// An id from the parent's `counter` up was overridden, and the replayed put overrides it again.
    fn replay(&mut self, batch: &mut NotificationBatch, counter: i64) {
        batch.shard = self.id.into();
        batch.notifications.retain(|entry| {
            let is_range = entry.value.as_ref().is_some_and(|value| value.key_range_last.is_some());
            is_range || self.owns(key(entry), in_memory(self.parent.record(key(entry))).as_ref())
        });
        let values = batch.notifications.iter_mut().filter_map(|entry| entry.value.as_mut());
        let mut ids: Vec<_> = values.filter_map(|value| value.version_id.as_mut()).collect();
        ids.retain(|id| **id < counter);
        ids.sort();
        for id in ids {
            let new = self.editor.take_version_id();
            self.replayed_ids.insert(std::mem::replace(id, new), new);
        }
    }

    /// Index entries and session links are not copied: storing a record makes them.
    fn inherit_records(&mut self) -> io::Result<()> {
        let last_version_id = (self.editor.head.next_version_id - 1).to_string();
        for item in self.parent.store.scan(&self.parent.keys.visible(), Direction::Up) {
            let item = item?;
            let key = self.parent.keys.original(item.key());
            let stored = item.value().bytes()?;
            let (mut record, value) = Record::parse(&stored)?;
            if key == internal::LAST_VERSION_ID {
                self.editor.insert(&key, &record, last_version_id.as_bytes());
            } else if [internal::COMMIT_OFFSET, internal::TERM].contains(&&key[..])
                || internal::session_id(&key).is_some()
            {
                self.editor.insert(&key, &record, value);
            } else if !internal::is_internal(&key) && self.owns(&key, Some(&record)) {
                record.version_id =
                    *self.replayed_ids.get(&record.version_id).unwrap_or(&record.version_id);
                self.editor.insert(&key, &record, value);
            }
        }
        Ok(())
    }

    fn owns(&self, key: &[u8], record: Option<&Record>) -> bool {
        let partition_key = record.and_then(|record| record.partition_key.as_deref());
        self.range.contains(key_hash(partition_key.unwrap_or(key)))
    }
}

fn key(entry: &NotificationEntry) -> &[u8] {
    entry.key.as_deref().unwrap_or_default()
}

fn version_id(entry: &NotificationEntry) -> Option<i64> {
    entry.value.as_ref()?.version_id
}
