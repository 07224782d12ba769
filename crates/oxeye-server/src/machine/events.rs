//! The entries of a notification batch.

use std::collections::BTreeMap;

use bytes::Bytes;
use oxeye_proto::messages::{Notification, NotificationEntry, NotificationType};
use oxeye_proto::order::KeyOrder;

use super::record::Record;

/// What a request did, in the order of execution.
#[derive(Default)]
pub(super) struct Events(Vec<NotificationEntry>);

impl Events {
    pub(super) fn put(&mut self, key: Bytes, record: &Record) {
        let kind = match record.modifications {
            ..=0 => NotificationType::KeyCreated,
            _ => NotificationType::KeyModified,
        };
        self.push(key, kind, Some(record.version_id), None);
    }

    pub(super) fn deleted(&mut self, key: Bytes) {
        self.push(key, NotificationType::KeyDeleted, None, None);
    }

    pub(super) fn range_deleted(&mut self, start: Bytes, end: Bytes) {
        self.push(start, NotificationType::KeyRangeDeleted, None, Some(end));
    }

    fn push(
        &mut self,
        key: Bytes,
        kind: NotificationType,
        version_id: Option<i64>,
        key_range_last: Option<Bytes>,
    ) {
        let value = Notification { r#type: kind.into(), version_id, key_range_last };
        self.0.push(NotificationEntry { key: Some(key), value: Some(value) });
    }

    /// One entry per key, sorted by bytes: the last, as far as that hides nothing.
    ///
    /// With `open_ends`, a range with an empty end has no end.
    pub(super) fn into_entries(
        mut self,
        order: KeyOrder,
        open_ends: bool,
    ) -> Vec<NotificationEntry> {
        self.0.reverse();
        if self.0.iter().any(|entry| entry.value.as_ref().and_then(end).is_some()) {
            return self.with_ranges(order, open_ends);
        }
        self.0.sort_by(|a, b| a.key.cmp(&b.key));
        self.0.dedup_by(|earlier, later| earlier.key == later.key);
        self.0
    }

    /// Takes the events from the last to the first. Of two ranges with one start the wider stays,
    /// and an empty one yields to anything. A range whose first key is written afterwards is
    /// announced from the next key on.
    fn with_ranges(self, order: KeyOrder, open_ends: bool) -> Vec<NotificationEntry> {
        let is_open = |end: &[u8]| open_ends && end.is_empty();
        let is_past = |end: &[u8], key: &[u8]| is_open(end) || order.compare(end, key).is_gt();
        let mut kept = BTreeMap::<Bytes, Notification>::new();
        for (mut key, event) in self.0.into_iter().filter_map(|entry| entry.key.zip(entry.value)) {
            let stays = loop {
                let Some(later) = kept.get(&key) else { break true };
                match (end(&event), end(later)) {
                    (None, None) => break false,
                    (None, Some(later)) => break !is_past(later, &key),
                    (Some(end), Some(later)) => break !is_open(later) && is_past(end, later),
                    (Some(end), None) => {
                        key = next_key(order, &key);
                        if !is_past(end, &key) {
                            break false;
                        }
                    }
                }
            };
            if stays {
                kept.insert(key, event);
            }
        }
        let entry = |(key, value)| NotificationEntry { key: Some(key), value: Some(value) };
        kept.into_iter().map(entry).collect()
    }
}

fn end(event: &Notification) -> Option<&Bytes> {
    event.key_range_last.as_ref()
}

/// The least key that sorts after `key`.
fn next_key(order: KeyOrder, key: &[u8]) -> Bytes {
    match key.strip_suffix(b"//") {
        // A byte after the `//` would make both slashes count. 0xFF sorts as a slash does.
        Some(parent) if order == KeyOrder::Hierarchical => [parent, b"/\xFF\0"].concat().into(),
        _ => [key, b"\0"].concat().into(),
    }
}
