//! What the registrations of one key on one client share.
//!
//! Their records can be alike in value, identity and session, so only the client knows whose it is.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::recipes::turns::{Place, Turns};
use crate::runtime::lock;
use crate::types::{Key, Value};

/// Each key has the registration that has put its record last, or may have.
pub(in crate::recipes) type Slots = Turns<Mutex<Option<Owner>>>;

/// A registration's serial number, and the value that it has put.
type Owner = (u64, Value);

/// One registration's share of its key's slot.
pub(super) struct Share {
    place: Place<Mutex<Option<Owner>>>,
    serial: u64,
}

impl Share {
    pub(super) fn new(slots: &Slots, key: &Key) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self { place: slots.place(key), serial: SERIAL.fetch_add(1, Relaxed) }
    }

    /// It is held by whoever writes the key.
    pub(super) async fn turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.place.turn().await
    }

    /// Becomes the owner, and returns the one before.
    pub(super) fn take_over(&self, value: &Value) -> Option<Owner> {
        lock(self.place.shared()).replace((self.serial, value.clone()))
    }

    /// Undoes [`take_over`](Self::take_over), within the same turn.
    pub(super) fn hand_back(&self, owner: Option<Owner>) {
        *lock(self.place.shared()) = owner;
    }

    /// Whether a record of this client with `value` is another registration's.
    pub(super) fn is_anothers(&self, value: &Value) -> bool {
        let owner = lock(self.place.shared());
        owner.as_ref().is_some_and(|(serial, put)| *serial != self.serial && put == value)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        lock(self.place.shared()).take_if(|(serial, _)| *serial == self.serial);
    }
}
