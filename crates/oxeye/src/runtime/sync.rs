//! Small helpers for locks, wakers and futures.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::types::{Error, Result};

/// A future that is kept in a field or handed to users.
pub(crate) type BoxFuture<T> = futures_util::future::BoxFuture<'static, T>;

/// Locks `mutex`. No user code runs under our locks, so a poisoned one guards whole data.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Awaits `future`, or waits for ever if there is none.
pub(crate) async fn or_pending<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

/// Puts `waker` into `place`, and returns the one that it replaces. That may run any code as it is
/// dropped, so it has to outlive the lock on `place`.
#[inline]
pub(crate) fn register(place: &mut Option<Waker>, waker: &Waker) -> Option<Waker> {
    match place {
        Some(known) if known.will_wake(waker) => None,
        _ => place.replace(waker.clone()),
    }
}

/// Fails with a timeout unless `attempt` ends within `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    attempt: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, attempt).await.unwrap_or_else(|_| Err(Error::timeout(limit, None)))
}
