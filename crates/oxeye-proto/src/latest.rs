//! A channel of one latest value, as `tokio::sync::watch` is, with two differences.
//!
//! It wakes its receivers in the order in which they began to wait. tokio's draws that order from a
//! generator that a stable build cannot seed, so a simulation would not replay. And in the child of
//! a fork, where no sender is left, waits end.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use tokio::sync::Notify;

#[derive(Debug)]
struct Shared<T> {
    value: RwLock<T>,
    /// Rises under the write lock.
    version: AtomicU64,
    senders: AtomicUsize,
    changed: Notify,
    fork: forkguard::Guard,
}

impl<T> Shared<T> {
    fn read(&self) -> RwLockReadGuard<'_, T> {
        self.value.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The end that changes the value. The channel closes with its last clone.
#[derive(Debug)]
pub struct Sender<T>(Arc<Shared<T>>);

/// The end that awaits changes.
#[derive(Debug)]
pub struct Receiver<T> {
    shared: Arc<Shared<T>>,
    seen: u64,
}

/// Both ends of a new channel.
pub fn channel<T>(value: T) -> (Sender<T>, Receiver<T>) {
    let sender = Sender::new(value);
    let receiver = sender.subscribe();
    (sender, receiver)
}

impl<T> Sender<T> {
    /// A channel without receivers.
    pub fn new(value: T) -> Self {
        let (version, changed, fork) = Default::default();
        Self(Arc::new(Shared { value: value.into(), version, senders: 1.into(), changed, fork }))
    }

    /// A receiver that has seen the present value.
    pub fn subscribe(&self) -> Receiver<T> {
        Receiver { shared: self.0.clone(), seen: self.0.version.load(SeqCst) }
    }

    /// The value. Senders wait while it is borrowed.
    pub fn borrow(&self) -> RwLockReadGuard<'_, T> {
        self.0.read()
    }

    /// Whether there is a receiver.
    pub fn has_receivers(&self) -> bool {
        Arc::strong_count(&self.0) > self.0.senders.load(SeqCst)
    }

    /// Wakes the receivers if `modify` returns true, and returns that.
    pub fn send_if_modified(&self, modify: impl FnOnce(&mut T) -> bool) -> bool {
        let mut value = self.0.value.write().unwrap_or_else(PoisonError::into_inner);
        let is_modified = modify(&mut value);
        self.0.version.fetch_add(is_modified.into(), SeqCst);
        drop(value);
        is_modified.then(|| self.0.changed.notify_waiters()).is_some()
    }

    /// Changes the value, and wakes the receivers.
    pub fn send_modify(&self, modify: impl FnOnce(&mut T)) {
        self.send_if_modified(|value| (modify(value), true).1);
    }

    /// The old value is dropped after the lock.
    pub fn send_replace(&self, mut value: T) {
        self.send_modify(|held| std::mem::swap(held, &mut value));
    }
}

impl<T> Sender<Option<T>> {
    /// Sends `value` unless there is one.
    pub fn set(&self, value: T) {
        self.send_if_modified(|held| held.is_none() && held.replace(value).is_none());
    }
}

impl<T> Receiver<T> {
    /// The value. Senders wait while it is borrowed.
    pub fn borrow(&self) -> RwLockReadGuard<'_, T> {
        self.shared.read()
    }

    /// The value, which then counts as seen.
    pub fn borrow_and_update(&mut self) -> RwLockReadGuard<'_, T> {
        let value = self.shared.read();
        self.seen = self.shared.version.load(SeqCst);
        value
    }

    /// Whether this is the child of a fork, in which the value changes no more.
    pub fn is_forked(&self) -> bool {
        self.shared.fork.clone().detected_fork()
    }

    /// Whether there is a value that it has not seen.
    pub fn has_changed(&self) -> bool {
        self.seen != self.shared.version.load(SeqCst)
    }

    /// Waits for a value that it has not seen. It is `None` once none can come.
    pub async fn changed(&mut self) -> Option<()> {
        while !self.is_forked() {
            let changed = self.shared.changed.notified();
            let is_closed = self.shared.senders.load(SeqCst) == 0;
            let version = self.shared.version.load(SeqCst);
            if std::mem::replace(&mut self.seen, version) != version {
                return Some(());
            } else if is_closed {
                break;
            }
            changed.await;
        }
        None
    }

    /// Waits until `pick` finds something in the value, which is tried now and after each change.
    pub async fn find<U>(&mut self, mut pick: impl FnMut(&T) -> Option<U>) -> Option<U> {
        loop {
            if let Some(found) = pick(&self.borrow_and_update()) {
                return Some(found);
            }
            self.changed().await?;
        }
    }

    /// The same, until `holds` is true.
    pub async fn wait_for(&mut self, mut holds: impl FnMut(&T) -> bool) -> Option<()> {
        self.find(|value| holds(value).then_some(())).await
    }
}

impl<T: Default> Default for Sender<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.senders.fetch_add(1, SeqCst);
        Self(self.0.clone())
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), seen: self.seen }
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if self.0.senders.fetch_sub(1, SeqCst) == 1 {
            self.0.changed.notify_waiters();
        }
    }
}
