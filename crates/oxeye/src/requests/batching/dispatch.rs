//! Admits jobs within the limit on pending bytes, and routes them to batchers.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use oxeye_proto::hash::HashRange;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use super::backlog::{Admission, Backlog};
use super::{Job, Queue, Share, Ticket};
use crate::cluster::{Cluster, ShardKey, ShardMap};
use crate::runtime::lock;
use crate::types::Result;

/// What an operation counts besides its key and value. It also bounds the number of operations.
const JOB_OVERHEAD: usize = 256;

pub(crate) struct Dispatcher<J: Job> {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) needs: J::Needs,
    /// Every hash with its batcher, by rising hash; empty until the first job.
    ///
    /// This lags behind the shard map on purpose. After a split, jobs keep going to the parent's
    /// batcher until that has handed its queue to the children, so none overtakes an earlier one.
    table: RwLock<Vec<Row<J>>>,
    room: Arc<Semaphore>,
    limit: usize,
    pub(super) backlog: Backlog<J>,
}

type Row<J> = (HashRange, Arc<Inbox<J>>);

/// Where callers leave jobs for a batcher.
pub(super) struct Inbox<J> {
    pub(super) shard: ShardKey,
    /// `None` once the batcher has ended.
    pub(super) jobs: Mutex<Option<VecDeque<J>>>,
    pub(super) arrived: Notify,
}

impl<J: Job> Dispatcher<J> {
    pub(crate) fn new(cluster: &Arc<Cluster>, needs: J::Needs) -> Arc<Self> {
        let (cluster, limit) = (cluster.clone(), cluster.config.pending_bytes);
        let room = Arc::new(Semaphore::new(limit));
        Arc::new(Self {
            cluster,
            needs,
            table: RwLock::default(),
            room,
            limit,
            backlog: Backlog::new(),
        })
    }

    /// Refuses further jobs, and those that are waiting for room.
    pub(crate) fn close(&self) {
        self.room.close();
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.room.available_permits() <= self.limit / 2
    }

    fn cost(&self, size: usize) -> u32 {
        (size + JOB_OVERHEAD).min(self.limit) as u32
    }

    /// Takes room for an operation of `size` bytes and finds the shard that `ticket` names, if
    /// neither needs a wait.
    #[inline]
    pub(crate) fn try_admit(
        &self,
        ticket: &mut Ticket,
        size: usize,
    ) -> Option<SemaphorePermit<'_>> {
        if let Some(id) = ticket.unplaced() {
            ticket.hashes =
                HashRange::point(self.cluster.router.current()?.by_id(id).ok()?.hashes.min);
        }
        self.room.try_acquire_many(self.cost(size)).ok()
    }

    /// The same, with the waits.
    pub(crate) async fn admit(
        &self,
        ticket: &mut Ticket,
        size: usize,
    ) -> Result<SemaphorePermit<'_>> {
        if let Some(id) = ticket.unplaced() {
            ticket.hashes = HashRange::point(self.cluster.shard_map().await?.by_id(id)?.hashes.min);
        }
        self.room.acquire_many(self.cost(size)).await.map_err(|_| self.cluster.tasks.closed_error())
    }

    /// Makes the job with this `ticket` the holder of `room`.
    #[inline]
    pub(crate) fn charge(&self, ticket: &mut Ticket, room: SemaphorePermit<'_>) {
        let share = ticket.share.get_or_insert_with(|| Share { room: self.room.clone(), bytes: 0 });
        share.bytes += room.num_permits();
        room.forget();
    }

    /// Like [`try_admit`](Self::try_admit), for an operation that must overtake no waiting one.
    #[inline]
    pub(crate) fn try_admit_in_order(
        &self,
        ticket: &mut Ticket,
        size: usize,
    ) -> Option<SemaphorePermit<'_>> {
        if self.backlog.is_active() { None } else { self.try_admit(ticket, size) }
    }

    /// Gives `job` its place behind all that were submitted before. If it has to wait there for
    /// room or for the shards to be known, the result tells when that is over.
    #[inline]
    pub(crate) fn submit(self: &Arc<Self>, mut job: J, size: usize) -> Option<Admission<J>> {
        if let Some(room) = self.try_admit_in_order(job.ticket_mut(), size) {
            self.charge(job.ticket_mut(), room);
            self.enqueue(job);
            return None;
        }
        Some(self.backlog.push(self, job, size))
    }

    #[inline]
    pub(super) fn enqueue(self: &Arc<Self>, job: J) {
        let mut unwanted = Vec::new();
        route(&self.table(), job, &mut unwanted);
        fail_as_closed(&self.cluster, unwanted);
    }

    /// Lets `add` put an operation into the jobs that wait for the batcher of `hash`.
    #[inline]
    pub(crate) fn join<T>(
        self: &Arc<Self>,
        hash: u32,
        add: impl FnOnce(&mut VecDeque<J>) -> T,
    ) -> Result<T> {
        let table = self.table();
        let (_, inbox) = &table[table.partition_point(|(hashes, _)| hashes.max < hash)];
        inbox.change(|jobs| jobs.map(add).ok_or_else(|| self.cluster.tasks.closed_error()))
    }

    #[inline]
    fn table(self: &Arc<Self>) -> RwLockReadGuard<'_, Vec<Row<J>>> {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        if !table.is_empty() {
            return table;
        }
        drop(table);
        self.first_table()
    }

    #[cold]
    fn first_table(self: &Arc<Self>) -> RwLockReadGuard<'_, Vec<Row<J>>> {
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        if table.is_empty() {
            let known = self.cluster.router.current().map(|map| map.owners(HashRange::ALL));
            let shards = known.unwrap_or_else(|| vec![ShardKey::vacant(HashRange::ALL)]);
            table.extend(shards.into_iter().map(|it| (it.hashes, Queue::spawn(self, it))));
        }
        RwLockWriteGuard::downgrade(table)
    }

    /// Replaces the batcher of `old` by those of the shards that now own its hashes, and gives them
    /// `jobs` and then what else has come for it.
    pub(super) fn hand_over(
        self: &Arc<Self>,
        old: &Arc<Inbox<J>>,
        jobs: VecDeque<J>,
        map: &ShardMap,
    ) {
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        let (vacated, mut kept): (Vec<_>, Vec<_>) =
            table.drain(..).partition(|(_, inbox)| Arc::ptr_eq(inbox, old));
        for (hashes, _) in vacated {
            for shard in map.owners(hashes) {
                let running = kept.iter().find(|(_, inbox)| inbox.shard == shard);
                let inbox = running.map_or_else(|| Queue::spawn(self, shard), |(_, i)| i.clone());
                kept.extend(shard.hashes.intersection(hashes).map(|hashes| (hashes, inbox)));
            }
        }
        kept.sort_by_key(|(hashes, _)| *hashes);
        *table = kept;
        let late = lock(&old.jobs).take().unwrap_or_default();
        let mut unwanted = Vec::new();
        for job in jobs.into_iter().chain(late) {
            job.take_apart(|job| route(&table, job, &mut unwanted));
        }
        drop(table);
        fail_as_closed(&self.cluster, unwanted);
    }
}

/// This wakes callers, whose wakers may submit again. So no lock may be held.
#[inline]
fn fail_as_closed<J: Job>(cluster: &Cluster, jobs: Vec<J>) {
    jobs.into_iter().for_each(|mut job| job.fail(cluster.tasks.closed_error()));
}

/// What a batcher that has ended cannot take goes to `unwanted`.
#[inline]
fn route<J: Job>(table: &[Row<J>], mut job: J, unwanted: &mut Vec<J>) {
    let first = table.partition_point(|(hashes, _)| hashes.max < job.ticket().hashes.min);
    for (hashes, inbox) in &table[first..] {
        if hashes.max >= job.ticket().hashes.max {
            return inbox.push(job, unwanted);
        }
        if let Some(mut part) = job.fork() {
            part.ticket_mut().hashes.max = hashes.max;
            job.ticket_mut().hashes.min = hashes.max + 1;
            inbox.push(part, unwanted);
        }
    }
}

impl<J: Job> Inbox<J> {
    #[inline]
    fn push(&self, job: J, unwanted: &mut Vec<J>) {
        self.change(|jobs| match jobs {
            Some(jobs) => jobs.push_back(job),
            None => unwanted.push(job),
        });
    }

    /// Lets `add` add to the jobs, unless the batcher has ended, and wakes the batcher for the first.
    #[inline]
    fn change<T>(&self, add: impl FnOnce(Option<&mut VecDeque<J>>) -> T) -> T {
        let mut guard = lock(&self.jobs);
        let first = guard.as_ref().is_some_and(VecDeque::is_empty);
        let result = add(guard.as_mut());
        drop(guard);
        if first {
            self.arrived.notify_one();
        }
        result
    }
}
