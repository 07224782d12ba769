//! The last good value of each key, and what its reader has not been told.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::types::{Error, Key, Result};

/// What has happened to a [`LiveValue`](crate::LiveValue) or in a [`LiveMap`](crate::LiveMap).
#[derive(Debug)]
#[non_exhaustive]
pub enum LiveEvent<T> {
    /// The key has a new good value.
    #[non_exhaustive]
    Set {
        /// The record's key.
        key: Key,
        /// The value.
        value: Arc<T>,
    },
    /// The record is gone, and its value with it.
    #[non_exhaustive]
    Removed {
        /// The record's key.
        key: Key,
    },
    /// The stored value does not parse. The last good one stays.
    #[non_exhaustive]
    Invalid {
        /// The record's key.
        key: Key,
        /// Why.
        error: Error,
    },
}

pub(super) struct Table<T> {
    entries: BTreeMap<Key, Entry<T>>,
    /// The keys that have an event. One that came and went untold has none, which bounds them.
    untold: BTreeSet<Key>,
}

struct Entry<T> {
    good: Option<Arc<T>>,
    error: Option<Error>,
    is_good_untold: bool,
    is_error_untold: bool,
    /// Whether the reader knows of the key.
    is_known: bool,
}

impl<T> Table<T> {
    /// The reader starts from the good values, and is told of the others.
    pub(super) fn new(first: impl Iterator<Item = (Key, Result<T>)>) -> Self {
        let mut table = Self { entries: BTreeMap::new(), untold: BTreeSet::new() };
        first.for_each(|(key, parsed)| table.set(key, parsed));
        for (key, entry) in table.entries.iter_mut().filter(|(_, entry)| entry.good.is_some()) {
            (entry.is_good_untold, entry.is_known) = (false, true);
            table.untold.remove(key);
        }
        table
    }

    pub(super) fn set(&mut self, key: Key, parsed: Result<T>) {
        let new = Entry {
            good: None,
            error: None,
            is_good_untold: false,
            is_error_untold: false,
            is_known: false,
        };
        let entry = self.entries.entry(key.clone()).or_insert(new);
        entry.is_error_untold = parsed.is_err();
        match parsed {
            Ok(value) => {
                (entry.good, entry.error, entry.is_good_untold) = (Some(value.into()), None, true)
            }
            Err(error) => entry.error = Some(error),
        }
        self.untold.insert(key);
    }

    pub(super) fn remove(&mut self, key: &Key) {
        match self.entries.get_mut(key) {
            Some(entry) if entry.is_known => {
                (entry.good, entry.error) = (None, None);
                (entry.is_good_untold, entry.is_error_untold) = (true, false);
                self.untold.insert(key.clone());
            }
            _ => {
                self.entries.remove(key);
                self.untold.remove(key);
            }
        }
    }

    pub(super) fn next_event(&mut self) -> Option<LiveEvent<T>> {
        let key = self.untold.pop_first()?;
        let entry = self.entries.get_mut(&key).expect("an untold key has an entry");
        entry.is_known = true;
        if !std::mem::take(&mut entry.is_good_untold) {
            entry.is_error_untold = false;
            return Some(LiveEvent::Invalid {
                key,
                error: entry.error.clone().expect("it is untold"),
            });
        }
        if entry.is_error_untold {
            self.untold.insert(key.clone());
        }
        if let Some(value) = entry.good.clone() {
            return Some(LiveEvent::Set { key, value });
        }
        if entry.error.is_none() {
            self.entries.remove(&key);
        }
        Some(LiveEvent::Removed { key })
    }

    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Arc<T>>> {
        match self.entries.get(key) {
            Some(Entry { good: None, error: Some(error), .. }) => Err(error.clone()),
            entry => Ok(entry.and_then(|entry| entry.good.clone())),
        }
    }

    pub(super) fn values(&self) -> Vec<(Key, Arc<T>)> {
        self.entries
            .iter()
            .filter_map(|(key, entry)| Some((key.clone(), entry.good.clone()?)))
            .collect()
    }

    pub(super) fn errors(&self) -> impl Iterator<Item = Error> {
        self.entries.values().filter_map(|entry| entry.error.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(table: &mut Table<u32>) -> Vec<String> {
        let show = |event| match event {
            LiveEvent::Set { key, value } => format!("{key}={value}"),
            LiveEvent::Removed { key } => format!("-{key}"),
            LiveEvent::Invalid { key, .. } => format!("{key}!"),
        };
        std::iter::from_fn(|| table.next_event()).map(show).collect()
    }

    #[test]
    fn a_slow_reader_gets_each_keys_last_good_value_and_then_its_error() {
        let bad = || Err(Error::invalid("no"));
        let first = [("a", Ok(1)), ("b", bad()), ("c", Ok(3))];
        let mut table = Table::new(first.into_iter().map(|(key, parsed)| (key.into(), parsed)));
        assert_eq!(events(&mut table), ["b!"]);
        for parsed in [Ok(2), Ok(3), bad()] {
            table.set("a".into(), parsed);
        }
        table.remove(&"c".into());
        table.set("c".into(), bad());
        table.set("brief".into(), Ok(1));
        table.remove(&"brief".into());
        table.remove(&"b".into());
        assert_eq!(events(&mut table), ["a=3", "a!", "-b", "-c", "c!"]);
        assert_eq!(table.get(b"a").unwrap(), Some(3.into()));
        assert!(table.get(b"c").is_err());
        assert_eq!(table.entries.len(), 2);
    }
}
