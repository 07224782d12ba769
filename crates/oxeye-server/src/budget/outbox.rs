//! The replies that have not left yet, and which calls must give way for that.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Charge, time_to_move};
use crate::lock;

/// About what a reply takes besides its bytes, here and in the connection's queue.
const OVERHEAD: usize = 512;

/// All unsent replies, oldest first.
///
/// One without a charge never waits for memory. If those pass the limit, the calls with the oldest
/// give way instead.
pub(super) struct Unsent {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next: u64,
    /// Those without a charge, with their sizes, and the sum of these.
    counted: BTreeMap<u64, (usize, CancellationToken)>,
    bytes: usize,
    /// Those that keep memory of a share, with the time when their caller becomes a slow one.
    charged: BTreeMap<u64, (Instant, CancellationToken)>,
}

impl Unsent {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default() }
    }

    pub(super) fn evict_overdue(&self) {
        let (now, mut state) = (Instant::now(), lock(&self.state));
        let overdue: Vec<_> = state.charged.extract_if(.., |_, (due, _)| *due <= now).collect();
        drop(state);
        overdue.into_iter().for_each(|(_, (_, call))| call.cancel());
    }
}

/// One call's unsent replies.
pub(crate) struct Outbox {
    unsent: Arc<Unsent>,
    replies: TaskTracker,
    evicted: CancellationToken,
    holds_request: AtomicBool,
}

impl Outbox {
    pub(super) fn new(unsent: Arc<Unsent>) -> Self {
        let (replies, evicted, holds_request) = Default::default();
        Self { unsent, replies, evicted, holds_request }
    }

    /// Notes that the call keeps memory for its requests while its replies are not taken.
    pub(crate) fn holds_requests(&self) {
        self.holds_request.store(true, Relaxed);
    }

    /// `frames`, which count, and keep `charge`, until the connection has sent or dropped them.
    pub(crate) fn add(&self, frames: Bytes, charge: Charge) -> Bytes {
        let (mut state, mut evicted) = (lock(&self.unsent.state), Vec::new());
        let number = state.next;
        state.next += 1;
        if !charge.is_empty() || self.holds_request.load(Relaxed) {
            let due = Instant::now() + time_to_move(frames.len());
            state.charged.insert(number, (due, self.evicted.clone()));
        }
        if charge.is_empty() {
            let size = frames.len() + OVERHEAD;
            while state.bytes + size > self.unsent.limit
                && let Some((_, (size, call))) = state.counted.pop_first()
            {
                state.bytes -= size;
                evicted.push(call);
            }
            state.bytes += size;
            state.counted.insert(number, (size, self.evicted.clone()));
        }
        drop(state);
        evicted.iter().for_each(CancellationToken::cancel);
        let (unsent, _held) = (self.unsent.clone(), (charge, self.replies.token()));
        Bytes::from_owner(Reply { frames, number, unsent, _held })
    }

    /// Completes when the call must give its replies up.
    pub(crate) async fn evicted(&self) {
        self.evicted.cancelled().await;
    }

    /// Completes when no reply is left.
    pub(crate) async fn emptied(&self) {
        self.replies.close();
        self.replies.wait().await;
    }
}

struct Reply {
    frames: Bytes,
    number: u64,
    unsent: Arc<Unsent>,
    _held: (Charge, TaskTrackerToken),
}

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        &self.frames
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let state = &mut *lock(&self.unsent.state);
        state.bytes -= state.counted.remove(&self.number).map_or(0, |(size, _)| size);
        state.charged.remove(&self.number);
    }
}
