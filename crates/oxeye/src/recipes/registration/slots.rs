//! What the registrations of one key on one client share.
//!
//! Their records can be alike in value, identity and session, so only the client knows whose it is.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::recipes::Recipes;
use crate::runtime::lock;
use crate::types::{Key, Value};

#[derive(Default)]
pub(in crate::recipes) struct Slots {
    by_key: Mutex<BTreeMap<Key, Arc<Slot>>>,
    serial: AtomicU64,
}

#[derive(Default)]
struct Slot {
    /// Held by whoever writes the key.
    turn: tokio::sync::Mutex<()>,
    /// The registration that has put the record last, or may have.
    owner: Mutex<Option<Owner>>,
}

pub(super) type Owner = (u64, Value);

/// One registration's share of its key's slot.
pub(super) struct Share {
    recipes: Arc<Recipes>,
    key: Key,
    serial: u64,
    /// It is only taken in `drop`.
    slot: Option<Arc<Slot>>,
}

impl Share {
    pub(super) fn new(recipes: &Arc<Recipes>, key: &Key) -> Self {
        let slots = &recipes.registered;
        let slot = lock(&slots.by_key).entry(key.clone()).or_default().clone();
        let serial = slots.serial.fetch_add(1, Relaxed);
        Self { recipes: recipes.clone(), key: key.clone(), serial, slot: Some(slot) }
    }

    fn slot(&self) -> &Slot {
        self.slot.as_ref().expect("it is there until the drop")
    }

    pub(super) async fn turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.slot().turn.lock().await
    }

    /// Becomes the owner, and returns the one before.
    pub(super) fn take_over(&self, value: &Value) -> Option<Owner> {
        lock(&self.slot().owner).replace((self.serial, value.clone()))
    }

    /// Undoes [`take_over`](Self::take_over), within the same turn.
    pub(super) fn hand_back(&self, owner: Option<Owner>) {
        *lock(&self.slot().owner) = owner;
    }

    /// Whether a record of this client with `value` is another registration's.
    pub(super) fn is_anothers(&self, value: &Value) -> bool {
        let owner = lock(&self.slot().owner);
        owner.as_ref().is_some_and(|(serial, put)| *serial != self.serial && put == value)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        lock(&self.slot().owner).take_if(|(serial, _)| *serial == self.serial);
        let mut by_key = lock(&self.recipes.registered.by_key);
        self.slot = None;
        if by_key.get(&self.key).is_some_and(|slot| Arc::strong_count(slot) == 1) {
            by_key.remove(&self.key);
        }
    }
}
