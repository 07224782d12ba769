//! Asking the processor for memory ahead of its use.
//!
//! With thousands of operations outstanding, a caller's task has left the cache by the time that it
//! is woken, and again by the time that it runs. Fetching it a few operations early lets the misses
//! overlap. None of this has any effect but on speed.

use std::task::Waker;

/// How many callers ahead a batcher fetches. It spends a fraction of a miss's time on each.
const LEAD: usize = 16;
/// How many places later the caller runs for whom a caller fetches: its follower.
const FOLLOWER: usize = 4;
const LINE: usize = 64;
const TASK_BYTES: usize = 4 * LINE;

/// Where the task of `waker` is, in most runtimes.
#[inline]
pub(crate) fn task_address(waker: &Waker) -> usize {
    waker.data().addr()
}

/// Fetches the follower among the `tasks` that run from now on, and its answer if those in between
/// are as long as `answer`.
#[inline]
pub(crate) fn prefetch_follower(tasks: &[usize], answer: &[u8]) {
    tasks.get(FOLLOWER).inspect(|task| prefetch(**task, TASK_BYTES));
    let length = answer.len() + 2;
    prefetch(answer.as_ptr().addr().wrapping_add(FOLLOWER * length), length.min(2 * LINE));
}

/// Fetches the memory into which `items` will grow. It was last used thousands of operations ago,
/// and the next atomic instruction would wait for a store to it.
#[inline]
pub(crate) fn prefetch_after<T>(items: &[T]) {
    prefetch(items.as_ptr_range().end.addr() + LINE, 2 * LINE);
}

pub(crate) fn wake_all(callers: Vec<Waker>) {
    let fetch = |caller| prefetch(task_address(caller), TASK_BYTES);
    callers.iter().take(LEAD).for_each(fetch);
    let mut callers = callers.into_iter();
    while let Some(caller) = callers.next() {
        callers.as_slice().get(LEAD - 1).inspect(|later| prefetch(task_address(later), TASK_BYTES));
        caller.wake();
    }
}

#[inline]
fn prefetch(address: usize, length: usize) {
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
