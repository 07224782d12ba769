//! One task of a client at a time for each key, where several would only undo each other's work.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::runtime::lock;
use crate::types::Key;

/// Only the keys that somebody has a place for are kept.
#[derive(Default)]
pub(super) struct Turns<T>(Arc<Mutex<BTreeMap<Key, Arc<Line<T>>>>>);

/// The turn, and what the places of one key share.
type Line<T> = (tokio::sync::Mutex<()>, T);

/// A place in one key's line.
pub(super) struct Place<T> {
    turns: Turns<T>,
    key: Key,
    /// It is only taken in `drop`.
    line: Option<Arc<Line<T>>>,
}

impl<T: Default> Turns<T> {
    pub(super) fn place(&self, key: &Key) -> Place<T> {
        let line = lock(&self.0).entry(key.clone()).or_default().clone();
        Place { turns: Self(self.0.clone()), key: key.clone(), line: Some(line) }
    }
}

impl<T> Place<T> {
    fn line(&self) -> &Line<T> {
        self.line.as_ref().expect("it is there until the drop")
    }

    pub(super) async fn turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.line().0.lock().await
    }

    pub(super) fn shared(&self) -> &T {
        &self.line().1
    }
}

impl<T> Drop for Place<T> {
    fn drop(&mut self) {
        let mut lines = lock(&self.turns.0);
        self.line = None;
        if lines.get(&self.key).is_some_and(|line| Arc::strong_count(line) == 1) {
            lines.remove(&self.key);
        }
    }
}
