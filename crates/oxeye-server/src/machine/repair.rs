//! Making a shard agree with itself after damage has taken some of its changes away.

use std::io;

use oxeye_proto::internal::{self, INDEXES, SESSIONS};

use super::apply::links;
use super::ranges::target;
use super::record::Record;
use super::{Editor, View};
use crate::store::Direction;

/// More offsets and version ids than the lost changes can have used.
const LEAP: i64 = 1 << 32;

impl Editor<'_> {
    /// Rebuilds the index entries from the records. Ends every session and drops the history, so
    /// that clients learn of the break. Lets the counters leap, so that no number is given twice.
    pub(crate) fn repair(mut self) -> io::Result<()> {
        let (before, keys) = (self.transaction.state().clone(), self.keys);
        let view = View { store: &before, keys };
        for item in before.scan(&keys.visible(), Direction::Up) {
            let item = item?;
            let (key, record) = (keys.original(item.key()), Record::read(item.value())?);
            // Such a record goes, and a lock's claim has an id that its writer chose.
            if record.session.is_none() {
                self.head.next_version_id =
                    self.head.next_version_id.max(record.version_id.saturating_add(1));
            }
            if let Some(offset) = internal::notification_offset(&key) {
                self.head.next_offset = self.head.next_offset.max(offset + 1);
            } else if record.session.is_some()
                || key.starts_with(SESSIONS.as_bytes())
                || key.starts_with(INDEXES.as_bytes()) && !has_record(view, &key)?
            {
                self.transaction.delete(item.key());
            } else {
                for link in links(&key, &record) {
                    if view.record(&link)?.is_none() {
                        self.insert(&link, &Record::default(), &[]);
                    }
                }
            }
        }
        self.transaction.erase(&view.batches_after(-1));
        self.head.next_offset += LEAP;
        self.head.next_version_id = self.head.next_version_id.min(i64::MAX / 2) + LEAP;
        self.end_batch();
        Ok(())
    }
}

/// Whether an index entry belongs to a record that stays.
fn has_record(view: View<'_>, entry: &[u8]) -> io::Result<bool> {
    let Some(key) = target(entry) else { return Ok(false) };
    let record = view.record(&key)?.filter(|record| record.session.is_none());
    Ok(record.is_some_and(|record| links(&key, &record).any(|link| link == entry)))
}
