//! One direction of a call: what has been read and waits to be passed on.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::wire::{Item, Reader};

/// How far a buffer reads ahead. Beyond that, flow control holds the sender back.
const READ_AHEAD_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct StreamBuffer {
    /// `None` before the stream starts and after it ends.
    pub(super) reader: Option<Reader>,
    /// How many messages were read.
    pub(super) messages: usize,
    queue: VecDeque<(Instant, Item)>,
    bytes: usize,
    timer: Option<Pin<Box<Sleep>>>,
}

impl StreamBuffer {
    /// Reads the next item, if there is room to queue it.
    pub(super) fn read(&mut self, cx: &mut Context<'_>) -> Option<Item> {
        let reader = self.reader.as_mut().filter(|_| self.bytes < READ_AHEAD_BYTES)?;
        let Poll::Ready(item) = reader.poll_next(cx) else { return None };
        match item {
            Item::Message(_) => self.messages += 1,
            Item::End(_) | Item::Reset(_) => self.reader = None,
        }
        Some(item)
    }

    pub(super) fn push(&mut self, item: Item) {
        self.bytes += weight(&item);
        self.queue.push_back((Instant::now(), item));
    }

    /// Queues all that can be read.
    pub(super) fn fill(&mut self, cx: &mut Context<'_>) {
        while let Some(item) = self.read(cx) {
            self.push(item);
        }
    }

    pub(super) fn front(&self) -> Option<&Item> {
        self.queue.front().map(|(_, item)| item)
    }

    /// Takes the oldest item, once it has waited for `delay`. An empty buffer wakes nobody.
    pub(super) fn poll_pop(&mut self, delay: Duration, cx: &mut Context<'_>) -> Poll<Item> {
        let Some(&(arrived, _)) = self.queue.front() else { return Poll::Pending };
        ready!(self.poll_until(arrived + delay, cx));
        let Some((_, item)) = self.queue.pop_front() else { return Poll::Pending };
        self.bytes -= weight(&item);
        Poll::Ready(item)
    }

    pub(super) fn poll_until(&mut self, due: Instant, cx: &mut Context<'_>) -> Poll<()> {
        if due > Instant::now() {
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(due)));
            if timer.deadline() != due {
                timer.as_mut().reset(due);
            }
            ready!(timer.as_mut().poll(cx));
        }
        self.timer = None;
        Poll::Ready(())
    }
}

fn weight(item: &Item) -> usize {
    size_of::<(Instant, Item)>() + if let Item::Message(message) = item { message.len() } else { 0 }
}
