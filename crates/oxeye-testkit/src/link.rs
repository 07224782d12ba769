//! Connections that a test can freeze, slow down, forget or close from outside.

use std::io;
use std::num::NonZeroU32;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::{Connection, lock};

/// The accepted connections of one listener. Clones are the same set.
#[derive(Clone, Default)]
pub(crate) struct Links(Arc<Mutex<Set>>);

#[derive(Default)]
struct Set {
    valves: Vec<Weak<Mutex<Valve>>>,
    frozen: bool,
    rate: Option<NonZeroU32>,
}

/// A connection that belongs to a [`Links`].
pub(crate) struct Link(Arc<Mutex<Valve>>);

struct Valve {
    /// `None` once closed from outside.
    connection: Option<Connection>,
    frozen: bool,
    forgotten: bool,
    /// The limits on reading and on writing.
    throttles: [Option<Throttle>; 2],
    /// The last reader and the last writer.
    wakers: [Option<Waker>; 2],
}

const READER: usize = 0;
const WRITER: usize = 1;
/// The most bytes in one read or write. A reader's buffer is cleared that far.
const MOST_AT_ONCE: usize = 256 << 10;

/// Lets bytes pass in one direction at a steady rate.
struct Throttle {
    bytes_per_second: NonZeroU32,
    /// When the bytes that have passed are paid for.
    paid: Instant,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Throttle {
    /// The bytes of this much time pass at once.
    const SLICE: Duration = Duration::from_millis(20);

    fn pair(rate: Option<NonZeroU32>) -> [Option<Self>; 2] {
        let new = |bytes_per_second| Self { bytes_per_second, paid: Instant::now(), timer: None };
        [rate.map(new), rate.map(new)]
    }

    /// Waits until bytes may pass, and says how many.
    fn poll_allowance(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        if self.paid > Instant::now() + Self::SLICE {
            let until = self.paid - Self::SLICE / 2;
            ready!(
                self.timer.get_or_insert_with(|| Box::pin(sleep_until(until))).as_mut().poll(cx)
            );
        }
        self.timer = None;
        let slice = (Self::SLICE * self.bytes_per_second.get()).as_secs();
        Poll::Ready(slice.max(1) as usize)
    }

    fn charge(&mut self, bytes: usize) {
        let cost = Duration::from_secs(bytes as u64) / self.bytes_per_second.get();
        self.paid = self.paid.max(Instant::now()) + cost;
    }
}

impl Links {
    pub(crate) fn add(&self, connection: Connection) -> Link {
        let mut set = lock(&self.0);
        let valve = Arc::new(Mutex::new(Valve {
            connection: Some(connection),
            frozen: set.frozen,
            forgotten: false,
            throttles: Throttle::pair(set.rate),
            wakers: [None, None],
        }));
        set.valves.retain(|valve| valve.strong_count() > 0);
        set.valves.push(Arc::downgrade(&valve));
        Link(valve)
    }

    /// Holds back the bytes of all connections, later ones included, or lets them flow again.
    pub(crate) fn freeze(&self, frozen: bool) {
        lock(&self.0).frozen = frozen;
        self.change(|valve| valve.frozen = frozen);
    }

    /// Limits each direction of each connection, later ones included, to `rate` bytes a second.
    pub(crate) fn throttle(&self, rate: Option<NonZeroU32>) {
        lock(&self.0).rate = rate;
        self.change(|valve| valve.throttles = Throttle::pair(rate));
    }

    /// Keeps the present connections open and drops their bytes from now on.
    pub(crate) fn forget(&self) {
        self.change(|valve| valve.forgotten = true);
    }

    /// Closes the present connections.
    pub(crate) fn close(&self) {
        self.change(|valve| valve.connection = None);
    }

    fn change(&self, change: impl Fn(&mut Valve)) {
        let mut wakers = Vec::new();
        for valve in lock(&self.0).valves.iter().filter_map(Weak::upgrade) {
            let mut valve = lock(&valve);
            change(&mut valve);
            wakers.extend(valve.wakers.iter_mut().filter_map(Option::take));
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Link {
    /// Runs `operation` with the connection and whether it is forgotten, unless it is frozen.
    fn poll<T>(
        &self,
        side: usize,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut Connection>, bool, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let valve = &mut *lock(&self.0);
        valve.wakers[side] = Some(cx.waker().clone());
        match &mut valve.connection {
            None => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            Some(_) if valve.frozen => Poll::Pending,
            Some(connection) => operation(Pin::new(connection), valve.forgotten, cx),
        }
    }

    /// The same for an operation that moves bytes. It is told how many it may move.
    fn transfer(
        &self,
        side: usize,
        cx: &mut Context<'_>,
        operation: impl FnOnce(
            Pin<&mut Connection>,
            bool,
            usize,
            &mut Context<'_>,
        ) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let most = {
            let valve = &mut *lock(&self.0);
            valve.wakers[side] = Some(cx.waker().clone());
            match valve.throttles[side].as_mut().filter(|_| valve.connection.is_some()) {
                Some(throttle) => ready!(throttle.poll_allowance(cx)),
                None => MOST_AT_ONCE,
            }
        };
        let moved =
            ready!(self.poll(side, cx, |it, forgotten, cx| operation(it, forgotten, most, cx)))?;
        lock(&self.0).throttles[side].iter_mut().for_each(|throttle| throttle.charge(moved));
        Poll::Ready(Ok(moved))
    }
}

impl AsyncRead for Link {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = self.transfer(READER, cx, |mut connection, forgotten, most, cx| {
            loop {
                let mut part =
                    ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(most)));
                ready!(connection.as_mut().poll_read(cx, &mut part))?;
                if !forgotten || part.filled().is_empty() {
                    return Poll::Ready(Ok(part.filled().len()));
                }
            }
        });
        read.map_ok(|bytes| buffer.advance(bytes))
    }
}

impl AsyncWrite for Link {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.transfer(WRITER, cx, |connection, forgotten, most, cx| match forgotten {
            true => Poll::Ready(Ok(bytes.len())),
            false => connection.poll_write(cx, &bytes[..bytes.len().min(most)]),
        })
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(WRITER, cx, |connection, _, cx| connection.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(WRITER, cx, |connection, _, cx| connection.poll_shutdown(cx))
    }
}
