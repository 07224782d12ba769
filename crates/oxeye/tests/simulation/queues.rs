//! Producers and workers of one queue, who finish, fail, dawdle and die.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use oxeye::{Client, ClientBuilder, ErrorKind, Job, JobId, Queue, Value};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::{Change, World};

const MAX_ATTEMPTS: u32 = 4;
/// The longest of the clients' session timeouts.
const SESSION_TIMEOUT: Duration = Duration::from_secs(15);

#[test]
fn no_job_is_lost_stored_twice_held_twice_or_taken_after_its_ack() {
    explore(50, Fault::ALL, workload);
}

/// All that has happened to the job with one value.
#[derive(Debug, Default)]
struct History {
    began: Duration,
    /// When the push ended, and how.
    pushed: Option<(Duration, Result<JobId, ErrorKind>)>,
    takes: Vec<Take>,
}

#[derive(Debug)]
struct Take {
    id: JobId,
    attempt: u32,
    asked: Duration,
    job: Weak<Job>,
    /// It was acknowledged for sure, or perhaps.
    is_acked: Option<bool>,
    not_before: Duration,
}

struct Ledger<'a> {
    world: &'a World,
    jobs: RefCell<BTreeMap<Value, History>>,
}

async fn workload(world: &World) {
    let ledger = Ledger { world, jobs: RefCell::default() };
    let clients = [world.connect(builder(world)).await, world.connect(builder(world)).await];
    let [first, second] = clients.each_ref().map(queue_of);
    let producers = join_all([&first, &second].map(|queue| ledger.produce(queue)));
    let workers = join_all([&first, &first, &second].map(|queue| ledger.work(queue)));
    let (done, is_done) = tokio::sync::oneshot::channel();
    let run = async {
        join(producers, join(workers, ledger.work_and_die())).await;
        join_all([&first, &second].map(|queue| ledger.drain(queue))).await;
        done.send(()).unwrap();
    };
    join(run, world.recover_requests("an empty queue", is_done)).await.1.unwrap();
    ledger.audit(&queue_of(&world.inspector().await)).await;
}

fn builder(world: &World) -> ClientBuilder {
    let timeout = world.rng().choice([Duration::from_secs(3), SESSION_TIMEOUT]).unwrap();
    world.builder().session_timeout(timeout)
}

fn queue_of(client: &Client) -> Queue {
    client.queue("q").max_attempts(MAX_ATTEMPTS)
}

impl Ledger<'_> {
    async fn produce(&self, queue: &Queue) {
        let (world, mut rng) = (self.world, self.world.rng());
        while world.pause(&mut rng, 10_000).await {
            join_all((0..rng.usize(1..=2)).map(|_| self.push(queue))).await;
        }
    }

    async fn push(&self, queue: &Queue) {
        let (world, value) = (self.world, Value::from(self.jobs.borrow().len().to_string()));
        self.jobs.borrow_mut().entry(value.clone()).or_default().began = world.now();
        let outcome = queue.push(value.clone()).await;
        world.note(format_args!("push {value}: {outcome:?}"));
        world.count(match &outcome {
            Ok(_) => "pushes",
            Err(error) if error.may_have_applied() => "pushes with an unknown outcome",
            Err(_) => "failed pushes",
        });
        let outcome =
            outcome.inspect_err(|error| world.check_failure(error)).map_err(|it| it.kind());
        self.jobs.borrow_mut().get_mut(&value).unwrap().pushed = Some((world.now(), outcome));
    }

    async fn work(&self, queue: &Queue) {
        let (world, mut rng) = (self.world, self.world.rng());
        while world.pause(&mut rng, 2000).await {
            let Some((job, place)) = self.take_in_storm(queue, &mut rng).await else { continue };
            let longest = rng.choice([10, 3000, 30_000]).unwrap();
            world.pause(&mut rng, longest).await;
            match rng.u8(..8) {
                0 => drop(job),
                1 | 2 => {
                    self.give_back(
                        &job,
                        place,
                        Duration::from_millis(rng.choice([0, 50, 4000]).unwrap()),
                    )
                    .await
                }
                _ => self.ack(&job, place).await,
            }
        }
    }

    /// The servers hear no more of this worker, so only its session's timeout frees its job.
    async fn work_and_die(&self) {
        let (world, mut rng) = (self.world, self.world.rng());
        if world.pause(&mut rng, 20_000).await {
            let cut = CancellationToken::new();
            let client = world.connect(world.over_link(builder(world), &cut)).await;
            let held = self.take_in_storm(&queue_of(&client), &mut rng).await;
            world.note("a worker is cut off");
            cut.cancel();
            if let Some((job, _)) = held {
                world.count("workers that were cut off with a job");
                job.lost().await;
            }
            client.close().await;
        }
    }

    async fn take_in_storm(&self, queue: &Queue, rng: &mut Rng) -> Option<(Rc<Job>, usize)> {
        let (asked, patience) = (self.world.now(), rng.choice([10, 100, 60_000, 60_000]).unwrap());
        tokio::select! {
            biased;
            () = self.world.calm() => None,
            job = timeout(Duration::from_millis(patience), queue.take()) => Some(self.admit(job.ok()?.unwrap(), asked)),
        }
    }

    async fn drain(&self, queue: &Queue) {
        loop {
            let asked = self.world.now();
            let Some(job) = queue.take_unless_empty().await.unwrap() else { return };
            let (job, place) = self.admit(job, asked);
            self.ack(&job, place).await;
        }
    }

    async fn ack(&self, job: &Job, place: usize) {
        let was_lost = job.is_lost();
        self.change(job, place, |take| take.is_acked = (!was_lost).then_some(false));
        let outcome = job.ack().await;
        self.world.note(format_args!("ack {}: {outcome:?}", job.value()));
        assert!(!(was_lost && outcome.is_ok()), "a lost job is acknowledged");
        let is_acked = match outcome.inspect_err(|error| self.world.check_failure(error)) {
            Ok(()) => Some(true),
            Err(error) => error.may_have_applied().then_some(false),
        };
        self.world.count(if is_acked == Some(true) { "acks" } else { "failed acks" });
        self.change(job, place, |take| take.is_acked = is_acked);
    }

    async fn give_back(&self, job: &Job, place: usize, delay: Duration) {
        let due = self.world.now() + delay;
        let outcome = job.give_back(delay).await;
        self.world.note(format_args!("give back {} for {delay:?}: {outcome:?}", job.value()));
        match outcome {
            Ok(()) => self.change(job, place, |take| take.not_before = due),
            Err(error) => self.world.check_failure(&error),
        }
    }

    fn change(&self, job: &Job, place: usize, change: impl FnOnce(&mut Take)) {
        change(&mut self.jobs.borrow_mut().get_mut(job.value()).unwrap().takes[place]);
    }

    fn has_been(&self, since: Duration, is_it: impl Fn(Change) -> bool) -> bool {
        self.world.upheavals().iter().any(|it| it.at >= since && is_it(it.kind))
    }

    /// Checks a new holder against the job's earlier ones.
    fn admit(&self, job: Job, asked: Duration) -> (Rc<Job>, usize) {
        let (world, job, mut jobs) = (self.world, Rc::new(job), self.jobs.borrow_mut());
        world.note(format_args!("took {} as {job:?}", job.value()));
        assert!(!job.is_lost() && job.attempt() <= MAX_ATTEMPTS, "{job:?} is handed out");
        let takes = &mut jobs.get_mut(job.value()).expect("nobody has pushed it").takes;
        for old in &*takes {
            assert_eq!(old.id, job.id());
            // No client can know in time that a server has ended its session or lost its claim.
            let unaware = old.asked.min(asked).saturating_sub(SESSION_TIMEOUT);
            if old.job.upgrade().is_some_and(|old| !old.is_lost()) {
                let is_loss = |kind| matches!(kind, Change::Erase { .. } | Change::EarlyExpiry);
                assert!(self.has_been(unaware, is_loss), "{job:?} overlaps {old:?}");
                world.count("overlaps after an early expiry or an erasure");
            }
            if !self.has_been(old.asked.min(asked), |kind| matches!(kind, Change::Erase { .. })) {
                assert!(old.is_acked != Some(true), "{job:?} comes after the ack of {old:?}");
                assert!(job.attempt() > old.attempt, "{job:?} comes after {old:?}");
                assert!(world.now() >= old.not_before, "{job:?} is early after {old:?}");
            }
        }
        let (id, attempt, not_before) = (job.id(), job.attempt(), Duration::ZERO);
        takes.push(Take {
            id,
            attempt,
            asked,
            job: Rc::downgrade(&job),
            is_acked: None,
            not_before,
        });
        (job, takes.len() - 1)
    }

    /// Accounts for every job, and then has a lone worker take new ones in their order.
    async fn audit(&self, queue: &Queue) {
        // A push or an ack that had no answer may have been applied after the last worker left.
        self.drain(queue).await;
        let letters = queue.dead_letters(usize::MAX).await.unwrap();
        for (value, history @ History { began, pushed, takes }) in &*self.jobs.borrow() {
            let letters: Vec<_> = letters.iter().filter(|it| it.value == *value).collect();
            letters.iter().for_each(|_| self.world.count("dead letters"));
            assert!(letters.len() <= 1 && letters.iter().all(|it| it.attempts == MAX_ATTEMPTS));
            let (ended, outcome) = pushed.unwrap();
            let is_erased =
                self.has_been(*began, |it| matches!(it, Change::Erase { since } if since <= ended));
            let is_acked = takes.iter().any(|take| take.is_acked == Some(true));
            let is_undone = self.has_been(*began, |it| matches!(it, Change::Erase { .. }));
            assert!(!is_acked || letters.is_empty() || is_undone, "{value} is done and dead");
            let is_done = takes.iter().any(|take| take.is_acked.is_some()) || !letters.is_empty();
            match outcome {
                Ok(id) => {
                    assert!(takes.iter().all(|take| take.id == id));
                    assert!(is_done || is_erased, "the job {value} is lost: {history:?}");
                }
                Err(ErrorKind::OutcomeUnknown) => {}
                Err(_) => {
                    assert!(takes.is_empty() && !is_done, "the job {value} is stored: {history:?}")
                }
            }
        }
        let ids = join_all(["a", "b", "c"].map(|value| queue.push(value))).await;
        for id in ids {
            let job = queue.take().await.unwrap();
            assert_eq!((job.id(), job.attempt()), (id.unwrap(), 1));
            job.ack().await.unwrap();
        }
        assert_eq!(queue.len().await.unwrap(), 0);
    }
}
