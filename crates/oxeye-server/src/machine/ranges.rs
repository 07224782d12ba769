//! Removing a range of records, with their index entries and session links, in bounded memory.

use std::io;

use oxeye_proto::internal::{self, INDEX_SEPARATOR, INDEXES, SESSIONS};

use super::apply::links;
use super::keys::successor;
use super::record::Record;
use super::{Editor, View};
use crate::limits;
use crate::store::{Direction, Span};

/// More neighbours than this are erased as a whole, and not key by key.
const FEW_KEYS: usize = 256;
/// With more links than this, all of the shard's are walked to find those that are neighbours.
const FEW_LINKS: usize = 1 << 16;

/// About what the deletion of `key` takes, in the store and in the log.
fn deletion_bytes(key: &[u8]) -> usize {
    2 * key.len() + 128
}

/// The stored keys to remove.
#[derive(Default)]
struct Plan {
    keys: Vec<Vec<u8>>,
    bytes: usize,
    spans: Vec<Span>,
    /// How many keys in a row have been added.
    neighbours: usize,
}

impl Plan {
    fn add(&mut self, key: Vec<u8>) {
        self.bytes += deletion_bytes(&key);
        self.keys.push(key);
    }

    /// Adds the key that comes next in the store after the last one.
    fn add_next(&mut self, key: &[u8]) {
        self.neighbours += 1;
        if self.neighbours <= FEW_KEYS {
            return self.add(key.to_vec());
        }
        if self.neighbours == FEW_KEYS + 1 {
            let row = self.keys.split_off(self.keys.len() - FEW_KEYS);
            self.bytes -= row.iter().map(|key| deletion_bytes(key)).sum::<usize>();
            self.spans.push(row[0].clone()..Vec::new());
        }
        self.spans.last_mut().expect("a long row has its span").end = successor(key);
    }

    fn is_too_large(&self) -> bool {
        self.bytes > limits::UNLINKED_BYTES
    }
}

impl Editor<'_> {
    /// Removes the records in `span`, or nothing if that takes too much memory. Says which.
    pub(super) fn remove_range(&mut self, span: &Span) -> io::Result<bool> {
        let view = View { store: self.transaction.state(), keys: self.keys };
        let (mut records, mut linked) = (Plan::default(), Some(Plan::default()));
        for item in view.store.scan(span, Direction::Up) {
            let item = item?;
            records.add_next(item.key());
            let Some(plan) = &mut linked else { break };
            let (key, record) = (view.keys.original(item.key()), Record::read(item.value())?);
            links(&key, &record).for_each(|link| plan.add(view.keys.stored(&link)));
            linked.take_if(|plan| plan.keys.len() > FEW_LINKS || plan.is_too_large());
        }
        if linked.is_none() || !records.spans.is_empty() {
            records = Plan { spans: vec![span.clone()], ..Plan::default() };
        }
        let linked = linked.map_or_else(|| links_into(view, span), Ok)?;
        if self.unlinked_bytes + linked.bytes > limits::UNLINKED_BYTES {
            return Ok(false);
        }
        self.unlinked_bytes += linked.bytes;
        for plan in [records, linked] {
            plan.spans.iter().for_each(|span| self.transaction.erase(span));
            plan.keys.into_iter().for_each(|key| self.transaction.delete(&key));
        }
        Ok(true)
    }
}

/// The links to the records in `span`. It stops once they are too many.
fn links_into(view: View<'_>, span: &Span) -> io::Result<Plan> {
    let (keys, mut plan) = (view.keys, Plan::default());
    for item in view.store.scan(&(keys.records().end..keys.visible().end), Direction::Up) {
        let item = item?;
        match target(&keys.original(item.key())) {
            Some(key) if span.contains(&keys.stored(&key)) => plan.add_next(item.key()),
            _ => plan.neighbours = 0,
        }
        if plan.is_too_large() {
            break;
        }
    }
    Ok(plan)
}

/// The key of the record that an internal key points to, if it is a link.
pub(super) fn target(link: &[u8]) -> Option<Vec<u8>> {
    let (rest, separator) = match link.strip_prefix(INDEXES.as_bytes()) {
        Some(rest) => (rest, INDEX_SEPARATOR),
        None => (link.strip_prefix(SESSIONS.as_bytes())?, b'/'),
    };
    Some(internal::unescape(&rest[rest.iter().rposition(|&byte| byte == separator)? + 1..]))
}
