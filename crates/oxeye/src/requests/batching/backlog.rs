//! Jobs that wait for room, in the order in which they were submitted.
//!
//! A task admits them, and not their callers: those may poll late or in any order.

use std::collections::BTreeMap;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, SemaphorePermit, oneshot};
use tokio::time::Instant;

use super::{Dispatcher, Job, Ticket};
use crate::runtime::lock;
use crate::types::{Error, Result};

pub(super) struct Backlog<J> {
    /// Whether the task runs. Meanwhile every new job has to wait here too.
    is_active: AtomicBool,
    waiting: Mutex<Waiting<J>>,
    first_left: Notify,
}

struct Waiting<J> {
    /// Each has a caller who holds its [`Admission`], which bounds their number.
    entries: BTreeMap<u64, Entry<J>>,
    submitted: u64,
}

struct Entry<J> {
    job: J,
    size: usize,
    since: Instant,
    admitted: oneshot::Sender<Result<()>>,
}

/// A job's place among those that wait. Dropping it withdraws the job, if that still waits.
pub(crate) struct Admission<J: Job> {
    dispatcher: Arc<Dispatcher<J>>,
    place: u64,
    admitted: oneshot::Receiver<Result<()>>,
}

impl<J: Job> Backlog<J> {
    pub(super) fn new() -> Self {
        let waiting = Mutex::new(Waiting { entries: BTreeMap::new(), submitted: 0 });
        Self { is_active: AtomicBool::new(false), waiting, first_left: Notify::new() }
    }

    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.is_active.load(Acquire)
    }

    #[cold]
    pub(super) fn push(
        &self,
        dispatcher: &Arc<Dispatcher<J>>,
        job: J,
        size: usize,
    ) -> Admission<J> {
        let cluster = &dispatcher.cluster;
        let (sender, admitted) = oneshot::channel();
        let entry = Entry { job, size, since: Instant::now(), admitted: sender };
        let mut waiting = lock(&self.waiting);
        waiting.submitted += 1;
        let place = waiting.submitted;
        if cluster.is_closing() {
            drop(waiting);
            entry.refuse(cluster.tasks.closed_error());
        } else {
            waiting.entries.insert(place, entry);
            let was_active = self.is_active.swap(true, Release);
            drop(waiting);
            if !was_active {
                cluster.tasks.spawn(Admitter(Some(dispatcher.clone())).run());
            }
        }
        Admission { dispatcher: dispatcher.clone(), place, admitted }
    }

    fn remove(&self, place: u64) -> Option<Entry<J>> {
        lock(&self.waiting).entries.remove(&place)
    }

    /// What the first job needs. If there is none, the task has to end.
    fn first(&self) -> Option<(u64, Ticket, usize, Instant)> {
        let waiting = lock(&self.waiting);
        let first = waiting.entries.first_key_value();
        self.is_active.store(first.is_some(), Release);
        first.map(|(place, entry)| (*place, entry.job.ticket().fork(), entry.size, entry.since))
    }
}

impl<J: Job> Entry<J> {
    fn refuse(mut self, error: Error) {
        self.job.fail(error.clone());
        let _ = self.admitted.send(Err(error));
    }
}

/// The task. If it is dropped before its end, as with its runtime, the jobs fail.
struct Admitter<J: Job>(Option<Arc<Dispatcher<J>>>);

impl<J: Job> Admitter<J> {
    async fn run(mut self) {
        let Some(dispatcher) = &self.0 else { return };
        while let Some((place, mut ticket, size, since)) = dispatcher.backlog.first() {
            let room = tokio::select! {
                biased;
                room = admit(dispatcher, &mut ticket, size, since) => room,
                () = dispatcher.backlog.first_left.notified() => continue,
            };
            match (dispatcher.backlog.remove(place), room) {
                (None, _) => {}
                (Some(entry), Err(error)) => entry.refuse(error),
                (Some(Entry { mut job, admitted, .. }), Ok(room)) => {
                    dispatcher.charge(&mut ticket, room);
                    *job.ticket_mut() = ticket;
                    dispatcher.enqueue(job);
                    let _ = admitted.send(Ok(()));
                }
            }
        }
        self.0 = None;
    }
}

async fn admit<'a, J: Job>(
    dispatcher: &'a Dispatcher<J>,
    ticket: &mut Ticket,
    size: usize,
    since: Instant,
) -> Result<SemaphorePermit<'a>> {
    // The time behind other jobs counts, or each would add a whole timeout for those after it.
    if ticket.unplaced().is_some() {
        let cluster = &dispatcher.cluster;
        let left = cluster.config.request_timeout.saturating_sub(since.elapsed());
        cluster.while_open(cluster.router.map(left)).await?;
    }
    dispatcher.admit(ticket, size).await
}

impl<J: Job> Drop for Admitter<J> {
    fn drop(&mut self) {
        let Some(dispatcher) = &self.0 else { return };
        let (backlog, error) = (&dispatcher.backlog, dispatcher.cluster.tasks.closed_error());
        while let Some((place, ..)) = backlog.first() {
            backlog.remove(place).into_iter().for_each(|entry| entry.refuse(error.clone()));
        }
    }
}

impl<J: Job> Admission<J> {
    /// Returns once the job is with its batcher. After an error it has been failed.
    pub(crate) async fn wait(mut self) -> Result<()> {
        (&mut self.admitted)
            .await
            .unwrap_or_else(|_| Err(self.dispatcher.cluster.tasks.closed_error()))
    }
}

impl<J: Job> Drop for Admission<J> {
    fn drop(&mut self) {
        let backlog = &self.dispatcher.backlog;
        let mut waiting = lock(&backlog.waiting);
        let was_first = waiting.entries.keys().next() == Some(&self.place);
        let _withdrawn = waiting.entries.remove(&self.place);
        drop(waiting);
        if was_first {
            backlog.first_left.notify_one();
        }
    }
}
