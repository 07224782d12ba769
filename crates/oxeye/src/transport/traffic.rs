//! What a connection's bytes say about its life.
//!
//! On a slow link a ping or a health check waits behind the data that went before it. Its answer is
//! then late although nothing is wrong.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep_until};

use super::Io;
use crate::runtime::lock;

/// More than pings and the frames of HTTP/2's own upkeep amount to between two health checks.
const BULK_BYTES: u64 = 1 << 10;
/// In bytes a second. A large request can sit whole in buffers on its way, where its progress does
/// not show. It is given the time that a link of this speed needs.
const SLOWEST_UNSEEN: u32 = 50_000;

pub(super) struct Traffic(Mutex<Counts>);

#[derive(Clone, Copy)]
pub(super) struct Counts {
    received: u64,
    last_received: Instant,
    /// When the peer last made room for a write that had to wait. One that does not have to wait
    /// proves nothing, since a buffer takes it.
    last_unblocked: Instant,
    /// The bytes of large requests that have no answer yet.
    uploading: usize,
}

impl Traffic {
    /// Returns `io` with a meter on it.
    pub(super) fn meter(io: Box<dyn Io>) -> (Box<dyn Io>, Arc<Self>) {
        let now = Instant::now();
        let counts = Counts { received: 0, last_received: now, last_unblocked: now, uploading: 0 };
        let traffic = Arc::new(Self(Mutex::new(counts)));
        (Box::new(Metered { io, traffic: traffic.clone(), blocked: false }), traffic)
    }

    pub(super) fn counts(&self) -> Counts {
        *lock(&self.0)
    }

    pub(super) fn upload_began(&self, bytes: usize) {
        lock(&self.0).uploading += bytes;
    }

    pub(super) fn upload_ended(&self, bytes: usize) {
        lock(&self.0).uploading -= bytes;
    }

    /// Returns once, from now on, there has been no sign of life for `time_limit`.
    pub(super) async fn silence(&self, time_limit: Duration) {
        let start = Instant::now();
        loop {
            let (counts, now) = (self.counts(), Instant::now());
            let alive = start.max(counts.last_received).max(counts.last_unblocked);
            let deadline = alive + time_limit + counts.upload_time();
            if now >= deadline {
                return;
            }
            sleep_until(deadline.min(now + time_limit)).await;
        }
    }
}

impl Counts {
    /// Whether data has moved since `earlier`. A proxy that answers nothing but pings moves none.
    pub(super) fn data_moved_since(&self, earlier: &Self) -> bool {
        self.received - earlier.received >= BULK_BYTES
            || self.last_unblocked > earlier.last_unblocked
    }

    /// How long the requests that are on their way may hold up a later one.
    pub(super) fn upload_time(&self) -> Duration {
        Duration::from_secs(self.uploading as u64) / SLOWEST_UNSEEN
    }
}

struct Metered {
    io: Box<dyn Io>,
    traffic: Arc<Traffic>,
    blocked: bool,
}

impl Metered {
    fn wrote(&mut self, outcome: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if std::mem::replace(&mut self.blocked, outcome.is_pending()) && outcome.is_ready() {
            lock(&self.traffic.0).last_unblocked = Instant::now();
        }
        outcome
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        let mut counts = lock(&self.traffic.0);
        counts.received += (buffer.filled().len() - before) as u64;
        counts.last_received = Instant::now();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.io).poll_write(cx, bytes);
        self.wrote(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.io).poll_write_vectored(cx, slices);
        self.wrote(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
