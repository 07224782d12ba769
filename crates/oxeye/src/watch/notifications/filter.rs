//! Which events a subscriber wants.

use super::batch::Batch;
use crate::types::{Event, Key, KeyOrder};

#[derive(Clone, Debug, Default)]
pub(super) struct Filter {
    pub(super) prefix: Key,
    /// An empty bound is open.
    pub(super) start: Key,
    pub(super) end: Key,
    /// It is known if there is a range. For a prefix alone it only spares some range deletes.
    pub(super) order: Option<KeyOrder>,
}

impl Filter {
    pub(super) fn has_range(&self) -> bool {
        !self.start.is_empty() || !self.end.is_empty()
    }

    /// The [places](Batch::event) of the wanted events of `batch`, in the order in which they apply.
    pub(super) fn select(&self, batch: &Batch) -> impl Iterator<Item = usize> {
        let (records, prefix, ranged) = (&batch.records, &*self.prefix, self.has_range());
        let first = records.partition_point(|it| batch.key(it) < prefix);
        let count = records[first..].partition_point(|it| batch.key(it).starts_with(prefix));
        let is_wanted = move |&at: &usize| !ranged || self.in_range(batch.key(&records[at]));
        let rest = (records.len()..).zip(&batch.rest).filter(move |(_, event)| match event {
            Event::RangeDeleted { start, .. } => self.reaches_past(start),
            _ => event.key().is_none_or(|key| key.starts_with(prefix) && self.in_range(key)),
        });
        (first..first + count).filter(is_wanted).chain(rest.map(|(place, _)| place))
    }

    fn in_range(&self, key: &[u8]) -> bool {
        self.order.is_none_or(|order| order.compare(key, &self.start).is_ge())
            && self.is_before_end(key)
    }

    fn is_before_end(&self, key: &[u8]) -> bool {
        self.end.is_empty() || self.order.is_none_or(|order| order.compare(key, &self.end).is_lt())
    }

    /// Whether a wanted key can lie at or after `start`. The range's end is not looked at, because
    /// the event may stand for a wider range with the same start.
    fn reaches_past(&self, start: &Key) -> bool {
        // Under the hierarchical order a prefix has keys on every deeper level.
        let past_prefix = self.order == Some(KeyOrder::Natural)
            && *start > self.prefix
            && !start.starts_with(&self.prefix);
        !past_prefix && self.is_before_end(start)
    }
}

#[cfg(test)]
mod tests {
    use oxeye_proto::messages::{Notification, NotificationBatch, NotificationEntry};
    use prost::Message;

    use super::super::batch::RawBatch;
    use super::*;

    /// Puts of `a`, `m`, `m/x` and `z`; ranges from `a!` and from `x`; an event of a future kind.
    fn selected(filter: Filter) -> Vec<String> {
        let entry = |(key, r#type): (&'static str, i32)| NotificationEntry {
            key: Some(key.into()),
            value: Some(Notification {
                r#type,
                version_id: None,
                key_range_last: Some("b".into()),
            }),
        };
        let entries = [("z", 0), ("a", 0), ("a!", 3), ("m", 1), ("m/x", 2), ("x", 3), ("y", 99)];
        let message =
            NotificationBatch { notifications: entries.map(entry).into(), ..Default::default() };
        let name = |event: Event| match &event {
            Event::RangeDeleted { start, .. } => format!("{start}.."),
            _ => event.key().map_or("gap".into(), Key::to_string),
        };
        let batch = RawBatch::read(&message.encode_to_vec().into(), 0).unwrap().events().unwrap();
        filter.select(&batch).map(|place| name(batch.event(place))).collect()
    }

    #[test]
    fn range_deletes_come_after_the_other_events() {
        assert_eq!(selected(Filter::default()), ["a", "m", "m/x", "z", "a!..", "x..", "gap"]);
    }

    #[test]
    fn a_filter_keeps_every_range_that_starts_before_its_end() {
        let prefix = |order| Filter { prefix: "m".into(), order: Some(order), ..Filter::default() };
        assert_eq!(selected(prefix(KeyOrder::Natural)), ["m", "m/x", "a!..", "gap"]);
        assert_eq!(selected(prefix(KeyOrder::Hierarchical)), ["m", "m/x", "a!..", "x..", "gap"]);
        let order = Some(KeyOrder::Hierarchical);
        let range = Filter { start: "c".into(), end: "n".into(), order, ..Filter::default() };
        assert_eq!(selected(range), ["m", "a!..", "gap"]);
    }
}
