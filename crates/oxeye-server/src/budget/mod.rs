//! The memory for the requests and replies in progress.
//!
//! It has several shares, so that replies which nobody reads hold up no write, and large messages no
//! small one. A call waits for them in the order of their fields, so no two wait for each other.

mod outbox;
mod room;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use oxeye_proto::latest;
use oxeye_proto::method::UNPROCESSED_TRAILER;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tonic::Status;

pub(crate) use self::outbox::Outbox;
use self::outbox::Unsent;
pub(crate) use self::room::Room;

use crate::{limits, lock};

/// About what a frame that is set aside takes besides its bytes.
const FRAME_OVERHEAD: usize = 128;

/// Reads keep their requests until their replies are taken, so they have shares of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Write,
    Read,
}

pub(crate) struct Budget {
    /// For requests as they were sent, by their [`Use`].
    requests: [Shares; 2],
    /// For what a request takes on top once it is decoded.
    decoded: [Shares; 2],
    /// For replies to reads, by the size of their first item. Tiny ones only count as `unsent`.
    replies: Shares,
    unsent: [Arc<Unsent>; 2],
    /// For what arrives on a call while it waits. Nobody waits for these.
    early: Shares,
    /// For changes that have gone to a table, and stay in memory for a scan that is not read.
    snapshots: Share,
    /// What is taken of that for each generation of changes.
    generations: Mutex<HashMap<u64, Weak<Mutex<OwnedSemaphorePermit>>>>,
    /// How many calls have waited for [`limits::MEMORY_PRESSURE`] and still do.
    pressed: latest::Sender<usize>,
}

/// One share each for messages up to `limit`, in rising order, and one for all larger ones.
struct Shares {
    limited: Vec<(usize, Share)>,
    large: Share,
}

impl Shares {
    fn of(&self, bytes: usize) -> &Share {
        self.limited.iter().find(|(limit, _)| bytes <= *limit).map_or(&self.large, |(_, it)| it)
    }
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
}

/// The room of one generation of changes, until its last holder drops it.
pub(crate) struct Generation(
    #[expect(dead_code, reason = "it is held")] Arc<Mutex<OwnedSemaphorePermit>>,
);

impl Budget {
    pub(crate) fn new(bytes: usize) -> Self {
        use limits::{SMALL_MESSAGE_BYTES as SMALL, TINY_MESSAGE_BYTES as TINY};
        let size = |parts: usize| bytes / 128 * parts;
        let shares = |limited: &[(usize, usize)], large| Shares {
            limited: limited.iter().map(|&(limit, it)| (limit, Share::new(size(it)))).collect(),
            large: Share::new(size(large)),
        };
        Self {
            requests: [shares(&[(TINY, 2), (SMALL, 6)], 24), shares(&[(TINY, 1), (SMALL, 1)], 1)],
            decoded: [shares(&[(TINY, 1), (SMALL, 4)], 3), shares(&[(TINY, 1), (SMALL, 3)], 1)],
            replies: shares(&[(SMALL, 6)], 24),
            unsent: [6, 12].map(|parts| Arc::new(Unsent::new(size(parts)))),
            early: shares(&[(TINY, 2)], 16),
            snapshots: Share::new(size(14)),
            generations: Mutex::default(),
            pressed: Default::default(),
        }
    }

    /// Waits until a request of `bytes` may be read.
    pub(crate) async fn receive(&self, of: Use, bytes: usize) -> Result<Charge, Status> {
        self.add(Charge::default(), &self.requests[of as usize], bytes).await
    }

    /// Waits until a request may be decoded into `bytes` more.
    pub(crate) async fn decode(
        &self,
        of: Use,
        charge: Charge,
        bytes: usize,
    ) -> Result<Charge, Status> {
        self.add(charge, &self.decoded[of as usize], bytes).await
    }

    async fn add(&self, mut charge: Charge, to: &Shares, bytes: usize) -> Result<Charge, Status> {
        if bytes > limits::FREE_MESSAGE_BYTES {
            charge.0.push(self.take(to.of(bytes), bytes).await?);
        }
        Ok(charge)
    }

    /// Counts `bytes` that have come on a waiting call, which then has `total` unread.
    pub(crate) fn set_aside(&self, bytes: usize, total: usize) -> Result<Charge, Status> {
        let permit = self.early.of(total).try_take(bytes + FRAME_OVERHEAD).ok_or_else(|| {
            self.unsent[Use::Write as usize].evict_overdue();
            exhausted()
        })?;
        Ok(Charge(vec![permit]))
    }

    /// Where one call's replies are counted until they have left.
    pub(crate) fn outbox(&self, of: Use) -> Outbox {
        Outbox::new(self.unsent[of as usize].clone())
    }

    /// Makes room for `bytes` of one `generation` of changes, if there is any. Those who hold the
    /// same generation share that room.
    pub(crate) fn hold(&self, generation: u64, bytes: usize) -> Option<Generation> {
        let (share, mut generations) = (&self.snapshots, lock(&self.generations));
        generations.retain(|_, held| held.strong_count() > 0);
        let held = generations.get(&generation).and_then(Weak::upgrade);
        let held = held.or_else(|| Some(Arc::new(Mutex::new(share.try_take(0)?))))?;
        let lacking = bytes.min(share.size).saturating_sub(lock(&held).num_permits());
        lock(&held).merge(share.try_take(lacking)?);
        generations.insert(generation, Arc::downgrade(&held));
        Some(Generation(held))
    }

    /// Completes when a peer that is slow to send a request of `bytes` must give way: it has had
    /// its time, and some other call has waited long for memory.
    pub(crate) async fn eviction(&self, bytes: usize) -> Status {
        sleep(time_to_move(bytes)).await;
        self.pressure().await;
        unprocessed("the request took too long to come, and other calls need its memory")
    }

    /// Does the same to peers that are slow to take their replies, for ever.
    pub(crate) async fn evict_slow_readers(&self) {
        loop {
            self.pressure().await;
            self.unsent.iter().for_each(|unsent| unsent.evict_overdue());
            sleep(limits::MEMORY_PRESSURE / 10).await;
        }
    }

    async fn pressure(&self) {
        self.pressed.subscribe().wait_for(|&calls| calls > 0).await;
    }

    async fn take(&self, share: &Share, bytes: usize) -> Result<OwnedSemaphorePermit, Status> {
        struct Pressing<'a>(&'a latest::Sender<usize>);
        impl Drop for Pressing<'_> {
            fn drop(&mut self) {
                self.0.send_modify(|calls| *calls -= 1);
            }
        }
        if let Some(permit) = share.try_take(bytes) {
            return Ok(permit);
        }
        // Boxed, since every call would carry the timers, and few wait.
        Box::pin(async {
            let mut taking =
                std::pin::pin!(share.free.clone().acquire_many_owned(share.permits(bytes)));
            let mut taken = timeout(limits::MEMORY_PRESSURE, &mut taking).await;
            if taken.is_err() {
                self.pressed.send_modify(|calls| *calls += 1);
                let _pressing = Pressing(&self.pressed);
                taken = timeout(limits::MEMORY_TIMEOUT - limits::MEMORY_PRESSURE, taking).await;
            }
            taken.ok().and_then(Result::ok).ok_or_else(exhausted)
        })
        .await
    }
}

/// How long a peer may take over a message before it counts as slow.
fn time_to_move(bytes: usize) -> Duration {
    limits::SLOW_PEER + Duration::from_millis((bytes / limits::SLOW_PEER_RATE) as u64)
}

fn exhausted() -> Status {
    unprocessed("the server's memory for requests and replies is in use")
}

/// A refusal after which the caller may send again all that has no answer.
fn unprocessed(message: &str) -> Status {
    let mut status = Status::resource_exhausted(message);
    status.metadata_mut().insert(UNPROCESSED_TRAILER, 1.into());
    status
}
