//! The memory for the requests and replies in progress.
//!
//! It has several shares, so that replies which nobody reads hold up no write, and large messages no
//! small one. A call takes from them in the order of their fields, so no two wait for each other.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::{limits, lock};

/// A reply of several items grows by at least this much at a time.
const STEP: usize = 256 << 10;

pub(crate) struct Budget {
    /// For requests as they were sent: up to [`limits::SMALL_MESSAGE_BYTES`], and above.
    small_requests: Share,
    requests: Share,
    /// For what a request takes on top once it is decoded.
    decoded: Share,
    /// For replies that start with a small item, or with a large one.
    small_replies: Share,
    replies: Share,
    /// For changes that have gone to a table, and stay in memory for a scan that is not read.
    snapshots: Share,
    /// What is taken of that for each generation of changes.
    generations: Mutex<HashMap<u64, Weak<Mutex<OwnedSemaphorePermit>>>>,
    /// The places for calls that wait with their request unread.
    queue: Semaphore,
    /// How many calls have waited for [`limits::MEMORY_PRESSURE`] and still do.
    pressed: watch::Sender<usize>,
}

struct Share {
    free: Arc<Semaphore>,
    size: usize,
}

impl Share {
    fn new(size: usize) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS);
        Self { free: Arc::new(Semaphore::new(size)), size }
    }

    /// A message that is larger than the share takes all of it.
    fn permits(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.min(self.size)).unwrap_or(u32::MAX)
    }

    fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_many_owned(self.permits(bytes)).ok()
    }
}

/// Memory that goes back when this is dropped.
#[derive(Default)]
pub(crate) struct Charge(Vec<OwnedSemaphorePermit>);

impl Charge {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `frames`, which keep this charge until the connection has sent or dropped them. The
    /// receiver completes then.
    pub(crate) fn attach(self, frames: Bytes) -> (Bytes, oneshot::Receiver<()>) {
        struct Charged(
            Bytes,
            #[expect(dead_code, reason = "it is held")] (Charge, oneshot::Sender<()>),
        );
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let (held, released) = oneshot::channel();
        (Bytes::from_owner(Charged(frames, (self, held))), released)
    }
}

impl Budget {
    pub(crate) fn new(bytes: usize) -> Self {
        let share = |sixteenths: usize| Share::new(bytes / 16 * sixteenths);
        Self {
            small_requests: share(2),
            requests: share(4),
            decoded: share(1),
            small_replies: share(1),
            replies: share(4),
            snapshots: share(4),
            generations: Mutex::default(),
            queue: Semaphore::new(limits::WAITING_REQUESTS),
            pressed: Default::default(),
        }
    }

    /// Waits until a request of `bytes` may be read.
    pub(crate) async fn receive(&self, bytes: usize) -> Result<Charge, Status> {
        if bytes <= limits::FREE_MESSAGE_BYTES {
            return Ok(Charge::default());
        }
        let is_small = bytes <= limits::SMALL_MESSAGE_BYTES;
        let share = if is_small { &self.small_requests } else { &self.requests };
        if let Some(permit) = share.try_take(bytes) {
            return Ok(Charge(vec![permit]));
        }
        let _place = self.queue.try_acquire().map_err(|_| exhausted())?;
        Ok(Charge(vec![self.take(share, bytes).await?]))
    }

    /// Waits until a request may be decoded into `bytes` more.
    pub(crate) async fn decode(&self, charge: &mut Charge, bytes: usize) -> Result<(), Status> {
        if bytes > limits::SMALL_MESSAGE_BYTES {
            charge.0.push(self.take(&self.decoded, bytes).await?);
        }
        Ok(())
    }

    /// Makes room for `bytes` of one `generation` of changes until the result is dropped, if there
    /// is any. Those who hold the same generation share that room.
    pub(crate) fn hold(&self, generation: u64, bytes: usize) -> Option<impl Sized + use<>> {
        let (share, mut generations) = (&self.snapshots, lock(&self.generations));
        generations.retain(|_, held| held.strong_count() > 0);
        let held = generations.get(&generation).and_then(Weak::upgrade);
        let held = held.or_else(|| Some(Arc::new(Mutex::new(share.try_take(0)?))))?;
        let lacking = bytes.min(share.size).saturating_sub(lock(&held).num_permits());
        lock(&held).merge(share.try_take(lacking)?);
        generations.insert(generation, Arc::downgrade(&held));
        Some(held)
    }

    /// Completes when a peer that is slow to send or take a message of `bytes` must give way: it
    /// has had its time, and some other call has waited long for memory.
    pub(crate) async fn eviction(&self, bytes: usize) -> Status {
        sleep(limits::SLOW_PEER + Duration::from_millis((bytes / limits::SLOW_PEER_RATE) as u64))
            .await;
        let _ = self.pressed.subscribe().wait_for(|&calls| calls > 0).await;
        Status::resource_exhausted("the message took too long, and other calls need its memory")
    }

    async fn take(&self, share: &Share, bytes: usize) -> Result<OwnedSemaphorePermit, Status> {
        struct Pressing<'a>(&'a watch::Sender<usize>);
        impl Drop for Pressing<'_> {
            fn drop(&mut self) {
                self.0.send_modify(|calls| *calls -= 1);
            }
        }
        let mut taking =
            std::pin::pin!(share.free.clone().acquire_many_owned(share.permits(bytes)));
        let mut taken = timeout(limits::MEMORY_PRESSURE, &mut taking).await;
        if taken.is_err() {
            self.pressed.send_modify(|calls| *calls += 1);
            let _pressing = Pressing(&self.pressed);
            taken = timeout(limits::MEMORY_PATIENCE - limits::MEMORY_PRESSURE, taking).await;
        }
        taken.ok().and_then(Result::ok).ok_or_else(exhausted)
    }

    fn for_reply(&self, bytes: usize) -> &Share {
        if bytes <= limits::SMALL_MESSAGE_BYTES { &self.small_replies } else { &self.replies }
    }
}

fn exhausted() -> Status {
    Status::resource_exhausted("the server's memory for requests and replies is in use")
}

/// The memory of one reply, which is asked for an item at a time and never waited for meanwhile.
pub(crate) struct Room {
    budget: Arc<Budget>,
    charge: Charge,
    granted: usize,
    /// The size of a first item that did not fit.
    wanted: Option<usize>,
}

impl Room {
    pub(crate) fn new(budget: Arc<Budget>) -> Self {
        Self {
            budget,
            charge: Charge::default(),
            granted: limits::FREE_MESSAGE_BYTES,
            wanted: None,
        }
    }

    /// Whether the reply may grow to `bytes`. A reply that has an item can be sent as it is, so it
    /// grows only while memory is plentiful.
    #[inline]
    pub(crate) fn admits(&mut self, bytes: usize, has_item: bool) -> bool {
        bytes <= self.granted || self.grow(bytes, has_item)
    }

    fn grow(&mut self, bytes: usize, has_item: bool) -> bool {
        let (share, more) = match has_item {
            true => (&self.budget.replies, (bytes - self.granted).max(STEP)),
            false => (self.budget.for_reply(bytes), bytes),
        };
        let is_plentiful = || share.free.available_permits() >= share.size / 2 + more;
        let Some(permit) = (!has_item || is_plentiful()).then(|| share.try_take(more)).flatten()
        else {
            self.wanted = (!has_item).then_some(bytes);
            return false;
        };
        self.charge.0.push(permit);
        self.granted = if has_item { self.granted + more } else { more };
        true
    }

    /// Whether the reply is empty for lack of room.
    pub(crate) fn is_short(&self) -> bool {
        self.wanted.is_some()
    }

    /// Waits for the room that the first item lacked.
    pub(crate) async fn wait(&mut self) -> Result<(), Status> {
        if let Some(bytes) = self.wanted.take() {
            self.charge.0.clear();
            self.charge.0.push(self.budget.take(self.budget.for_reply(bytes), bytes).await?);
            self.granted = bytes;
        }
        Ok(())
    }

    pub(crate) fn into_charge(self) -> Charge {
        self.charge
    }
}
