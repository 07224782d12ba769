//! One task of a client at a time for each key, where several would only undo each other's work.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::runtime::lock;
use crate::types::Key;

/// Only the keys that somebody has a place for are kept.
#[derive(Default)]
pub(super) struct Turns(Mutex<BTreeMap<Key, Arc<tokio::sync::Mutex<()>>>>);

/// A place in one key's line.
pub(super) struct Place<'a> {
    turns: &'a Turns,
    key: Key,
    /// It is only taken in `drop`.
    line: Option<Arc<tokio::sync::Mutex<()>>>,
}

impl Turns {
    pub(super) fn place(&self, key: &Key) -> Place<'_> {
        let line = lock(&self.0).entry(key.clone()).or_default().clone();
        Place { turns: self, key: key.clone(), line: Some(line) }
    }
}

impl Place<'_> {
    pub(super) async fn turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.line.as_ref().expect("it is there until the drop").lock().await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = lock(&self.turns.0);
        self.line = None;
        if lines.get(&self.key).is_some_and(|line| Arc::strong_count(line) == 1) {
            lines.remove(&self.key);
        }
    }
}
