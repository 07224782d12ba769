//! A value whose changes can be awaited.

use std::sync::Mutex;

use tokio::sync::Notify;

use crate::lock;

/// Unlike tokio's `watch`, it wakes its waiters in their order, so that a simulation replays.
#[derive(Default)]
pub(crate) struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T: Clone + PartialEq> Watched<T> {
    pub(crate) fn get(&self) -> T {
        lock(&self.value).clone()
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut T)) {
        let mut value = lock(&self.value);
        let before = value.clone();
        change(&mut value);
        let has_changed = *value != before;
        drop(value);
        if has_changed {
            self.changed.notify_waiters();
        }
    }

    /// Waits for a value of which `holds` is true.
    pub(crate) async fn until(&self, holds: impl Fn(&T) -> bool) -> T {
        loop {
            let (changed, value) = (self.changed.notified(), self.get());
            if holds(&value) {
                return value;
            }
            changed.await;
        }
    }
}
