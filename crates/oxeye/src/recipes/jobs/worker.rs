//! What all of a client's takes and jobs of one queue share: a claim that shows it alive, and a
//! subscription that keeps its index current.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::format::Phase;
use super::index::Index;
use super::search::Search;
use super::store::{Store, Stored};
use crate::recipes::hints::ChangeHints;
use crate::recipes::queue::{Member, ROOT};
use crate::runtime::{KeepAlive, lock};
use crate::types::{Error, Event, Key, Result};
use crate::watch::Subscribe;

/// A worker that nobody uses leaves after one to two of these.
const LINGER: Duration = Duration::from_secs(5);

/// A client's workers, by the prefix of their queue's jobs.
#[derive(Default)]
pub(in crate::recipes) struct Workers(Mutex<BTreeMap<Key, Weak<Worker>>>);

pub(super) struct Worker {
    pub(super) store: Store,
    pub(super) member: Member,
    pub(super) index: Mutex<Index>,
    /// Held by the one take that is choosing a job.
    pub(super) search: tokio::sync::Mutex<Search>,
    /// Signalled when the index has changed.
    pub(super) changes: latest::Sender<()>,
    /// When two takes last raced, and among how many candidates a take chooses since.
    pub(super) contention: Mutex<(Instant, f64)>,
    /// The jobs that it holds or is taking, by number and version, with what has them read again.
    own: Mutex<BTreeMap<(u64, i64), Arc<Notify>>>,
    /// A time that the server's clock had reached at an instant.
    clock: Mutex<(u64, Instant)>,
    /// A finished job that had the highest number, and its version.
    last_done: Mutex<Option<(u64, i64)>>,
    was_used: AtomicBool,
    /// Why it has ended, if not with its claim.
    failure: latest::Sender<Option<Error>>,
}

impl Worker {
    /// The client's worker for this queue, started if there is none.
    pub(super) async fn of(store: &Store) -> Result<Arc<Self>> {
        let (recipes, name) = (store.recipes(), &store.jobs.prefix);
        let place = recipes.turns.place(name);
        let _turn = place.turn().await;
        let known = lock(&recipes.workers.0).get(name).and_then(Weak::upgrade);
        if let Some(worker) = known.filter(|worker| !worker.is_lost()) {
            worker.was_used.store(true, Relaxed);
            return Ok(worker);
        }
        let member = store.holders.join().await?;
        let now = Instant::now();
        let request = Subscribe {
            prefix: ROOT.into(),
            target: store.holders.target(),
            ..Subscribe::default()
        };
        let events = recipes.watches.clone().notifications(request, KeepAlive::default()).await?;
        let worker = Arc::new(Self {
            store: store.clone(),
            clock: Mutex::new((member.joined_ms, now)),
            member,
            index: Mutex::default(),
            search: Search::new().into(),
            changes: latest::Sender::default(),
            contention: Mutex::new((now, 0.0)),
            own: Mutex::default(),
            last_done: Mutex::default(),
            was_used: true.into(),
            failure: latest::Sender::default(),
        });
        lock(&recipes.workers.0).insert(name.clone(), Arc::downgrade(&worker));
        recipes.cluster.tasks.spawn_abortable(worker.clone().run(ChangeHints::new(events)));
        Ok(worker)
    }

    async fn run(self: Arc<Self>, mut hints: ChangeHints) {
        let follow = async {
            loop {
                match hints.next().await {
                    Ok(hint) => self.take_in(hint),
                    Err(error) => return self.failure.set(error),
                }
            }
        };
        let linger = async {
            while !self
                .leave_if(|| !self.was_used.swap(false, Relaxed) && Arc::strong_count(&self) == 1)
            {
                sleep(LINGER).await;
            }
        };
        tokio::select! {
            biased;
            _ = self.member.hold.lost() => {}
            () = follow => {}
            () = linger => {}
        }
        self.leave_if(|| true);
        self.withdraw_if_done();
    }

    /// A worker can be lost while its claim stands. That frees its jobs only by going, which must
    /// not wait for handles of finished jobs.
    fn withdraw_if_done(&self) {
        if self.is_lost() && lock(&self.own).is_empty() {
            self.member.hold.begin_release();
        }
    }

    /// No take can come upon it between the test and the removal.
    fn leave_if(&self, is_over: impl FnOnce() -> bool) -> bool {
        let (mut workers, name) = (lock(&self.store.recipes().workers.0), &self.store.jobs.prefix);
        let is_over = is_over();
        if is_over && workers.get(name).is_some_and(|known| std::ptr::eq(known.as_ptr(), self)) {
            workers.remove(name);
        }
        is_over
    }

    fn take_in(&self, hint: Option<Event>) {
        let Some((event, key)) = hint.as_ref().and_then(|event| Some((event, event.key()?))) else {
            *lock(&self.index) = Index::default();
            self.doubt_own(|_, _| true);
            return self.changes.send_replace(());
        };
        if let Some(number) = self.store.jobs.number(key) {
            let version = event.version_id();
            lock(&self.index).note(number, version.map(Phase::of));
            self.doubt_own(|own, held| own == number && version != Some(held));
        } else if key.starts_with(&self.store.holders.layout.prefix)
            && !matches!(event, Event::Created { .. })
        {
            lock(&self.index).doubt_holders();
        } else {
            return;
        }
        self.changes.send_replace(());
    }

    fn doubt_own(&self, is_in_doubt: impl Fn(u64, i64) -> bool) {
        let own = lock(&self.own);
        let doubted = own.iter().filter(|((number, version), _)| is_in_doubt(*number, *version));
        let doubted: Vec<_> = doubted.map(|(_, doubt)| doubt.clone()).collect();
        drop(own);
        doubted.iter().for_each(|doubt| doubt.notify_one());
    }

    pub(super) fn is_lost(&self) -> bool {
        self.member.hold.is_lost() || self.failure.borrow().is_some()
    }

    pub(super) async fn lost(&self) -> Error {
        let mut failure = self.failure.subscribe();
        tokio::select! {
            biased;
            Some(error) = failure.find(Option::clone) => error,
            error = self.member.hold.lost() => error,
        }
    }

    /// Counts this version of a job as its own, until the result is dropped.
    pub(super) fn own(self: &Arc<Self>, job: &Stored) -> Ownership {
        let (place, doubt) = ((job.number, job.version), Arc::<Notify>::default());
        lock(&self.own).insert(place, doubt.clone());
        Ownership { worker: self.clone(), place, doubt }
    }

    pub(super) fn owns(&self, job: &Stored) -> bool {
        lock(&self.own).contains_key(&(job.number, job.version))
    }

    /// The server's time, or a little less. The clocks of the workers' machines do not matter.
    pub(super) fn now_ms(&self) -> u64 {
        let (time, at) = *lock(&self.clock);
        time.saturating_add(at.elapsed().as_millis() as u64)
    }

    /// Takes in the time of an own write, or of a record if that is later than it thought.
    pub(super) fn set_clock(&self, job: &Stored, is_fresh: bool) {
        if is_fresh || job.written_ms > self.now_ms() {
            *lock(&self.clock) = (job.written_ms, Instant::now());
        }
    }

    /// Deletes the record of a finished job, unless it may be the last. That one keeps the numbers
    /// rising: a busy split can undo a delete, and would then replay pushes under other numbers.
    pub(super) async fn sweep(&self, done: &Stored) {
        let (highest, done) = (lock(&self.index).highest, (done.number, done.version));
        let spent = match done.0 < highest {
            true => Some(done),
            false => lock(&self.last_done).replace(done).filter(|last| last.0 < done.0),
        };
        if let Some((number, version)) = spent {
            let delete = self.store.delete(self.store.jobs.key(number), Some(version));
            // If this fails, the next worker that reads past the record does it.
            drop(self.store.recipes().requests.send(delete).await);
        }
    }
}

pub(super) struct Ownership {
    worker: Arc<Worker>,
    place: (u64, i64),
    /// Rung when the job's record may have changed.
    pub(super) doubt: Arc<Notify>,
}

impl Drop for Ownership {
    fn drop(&mut self) {
        lock(&self.worker.own).remove(&self.place);
        self.worker.withdraw_if_done();
    }
}
