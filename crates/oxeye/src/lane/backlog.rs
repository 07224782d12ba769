//! Jobs that wait for room, in the order in which they were submitted.
//!
//! A task admits them, and not their callers: those may poll late or in any order.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, SemaphorePermit, oneshot};
use tokio::time::Instant;

use super::{Job, Ticket};
use crate::context::Context;
use crate::sync::lock;
use crate::{Error, Result};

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
    context: Arc<Context>,
    place: u64,
    admitted: oneshot::Receiver<Result<()>>,
    job: PhantomData<fn() -> J>,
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
    pub(super) fn push(&self, context: &Arc<Context>, job: J, size: usize) -> Admission<J> {
        let (sender, admitted) = oneshot::channel();
        let entry = Entry { job, size, since: Instant::now(), admitted: sender };
        let mut waiting = lock(&self.waiting);
        waiting.submitted += 1;
        let place = waiting.submitted;
        if context.is_closing() {
            drop(waiting);
            entry.refuse(context.tasks.closed_error());
        } else {
            waiting.entries.insert(place, entry);
            let was_active = self.is_active.swap(true, Release);
            drop(waiting);
            if !was_active {
                let admitter = Admitter::<J> { context: Some(context.clone()), job: PhantomData };
                context.tasks.spawn(admitter.run());
            }
        }
        Admission { context: context.clone(), place, admitted, job: PhantomData }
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

fn backlog<J: Job>(context: &Context) -> &Backlog<J> {
    &J::dispatch(context).backlog
}

impl<J: Job> Entry<J> {
    fn refuse(mut self, error: Error) {
        self.job.fail(error.clone());
        let _ = self.admitted.send(Err(error));
    }
}

/// The task. If it is dropped before its end, as with its runtime, the jobs fail.
struct Admitter<J: Job> {
    /// `None` once it has ended.
    context: Option<Arc<Context>>,
    job: PhantomData<J>,
}

impl<J: Job> Admitter<J> {
    async fn run(mut self) {
        let Some(context) = &self.context else { return };
        let dispatch = J::dispatch(context);
        while let Some((place, mut ticket, size, since)) = dispatch.backlog.first() {
            let room = tokio::select! {
                biased;
                room = admit::<J>(context, &mut ticket, size, since) => room,
                () = dispatch.backlog.first_left.notified() => continue,
            };
            match (dispatch.backlog.remove(place), room) {
                (None, _) => {}
                (Some(entry), Err(error)) => entry.refuse(error),
                (Some(Entry { mut job, admitted, .. }), Ok(room)) => {
                    dispatch.charge(&mut ticket, room);
                    *job.ticket_mut() = ticket;
                    dispatch.enqueue(context, job);
                    let _ = admitted.send(Ok(()));
                }
            }
        }
        self.context = None;
    }
}

async fn admit<'a, J: Job>(
    context: &'a Context,
    ticket: &mut Ticket,
    size: usize,
    since: Instant,
) -> Result<SemaphorePermit<'a>> {
    // The time behind other jobs counts, or each would add a whole timeout for those after it.
    if ticket.named.is_some() {
        let left = context.config.request_timeout.saturating_sub(since.elapsed());
        context.while_open(context.router.map(left)).await?;
    }
    J::dispatch(context).admit(context, ticket, size).await
}

impl<J: Job> Drop for Admitter<J> {
    fn drop(&mut self) {
        let Some(context) = &self.context else { return };
        let (backlog, error) = (backlog::<J>(context), context.tasks.closed_error());
        while let Some((place, ..)) = backlog.first() {
            backlog.remove(place).into_iter().for_each(|entry| entry.refuse(error.clone()));
        }
    }
}

impl<J: Job> Admission<J> {
    /// Returns once the job is with its lane. After an error it has been failed.
    pub(crate) async fn wait(mut self) -> Result<()> {
        (&mut self.admitted).await.unwrap_or_else(|_| Err(self.context.tasks.closed_error()))
    }
}

impl<J: Job> Drop for Admission<J> {
    fn drop(&mut self) {
        let backlog = backlog::<J>(&self.context);
        let mut waiting = lock(&backlog.waiting);
        let was_first = waiting.entries.keys().next() == Some(&self.place);
        let _withdrawn = waiting.entries.remove(&self.place);
        drop(waiting);
        if was_first {
            backlog.first_left.notify_one();
        }
    }
}
