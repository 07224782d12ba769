//! Asking the processor for memory ahead of its use.
//!
//! With thousands of operations outstanding, a caller's task has left the cache by the time that it
//! is woken, and again by the time that it runs. Fetching it a few operations early lets the misses
//! overlap. None of this has any effect but on speed.

use std::task::Waker;

/// How many operations ahead a batcher fetches. It spends a fraction of a miss's time on each.
pub(crate) const LEAD: usize = 16;
/// How many places later the caller runs for whom a caller fetches: its follower.
pub(crate) const FOLLOWER: usize = 4;
const LINE: usize = 64;

#[inline]
pub(crate) fn prefetch<T>(value: &T) {
    prefetch_beyond(value, 0);
}

/// Fetches the item that lies `places` after `item` in its array.
#[inline]
pub(crate) fn prefetch_beyond<T>(item: &T, places: usize) {
    prefetch_bytes(std::ptr::from_ref(item).addr() + places * size_of::<T>(), size_of::<T>());
}

/// Where the task of `waker` is, in most runtimes.
#[inline]
pub(crate) fn task_address(waker: &Waker) -> usize {
    waker.data().addr()
}

#[inline]
pub(crate) fn prefetch_task(address: usize) {
    prefetch_bytes(address, 4 * LINE);
}

/// Fetches the follower's task, and its answer if those in between are as long as `answer`.
#[inline]
pub(crate) fn prefetch_follower(task: usize, answer: &[u8]) {
    prefetch_task(task);
    let length = answer.len() + 2;
    prefetch_bytes(answer.as_ptr().addr().wrapping_add(FOLLOWER * length), length.min(2 * LINE));
}

pub(crate) fn wake_all(callers: Vec<Waker>) {
    callers.iter().take(LEAD).map(task_address).for_each(prefetch_task);
    let mut callers = callers.into_iter();
    while let Some(caller) = callers.next() {
        if let Some(later) = callers.as_slice().get(LEAD - 1) {
            prefetch_task(task_address(later));
        }
        caller.wake();
    }
}

#[inline]
pub(crate) fn prefetch_bytes(address: usize, length: usize) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    for offset in (0..length).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let line = std::ptr::without_provenance(address.wrapping_add(offset));
        #[allow(unsafe_code, reason = "there is no safe way to prefetch")]
        // SAFETY: SSE is enabled. A prefetch is only a hint, and is harmless at any address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(line);
        }
    }
    let _ = (address, length);
}
