//! Candidates whose jobs append to one record, with fenced writes, for as long as they lead.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join, join_all};
use oxeye::{Client, ErrorKind, Fence, Leadership, Record};

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::{Change, World};

#[test]
fn one_job_runs_at_a_time_and_no_fenced_write_lands_on_a_successors() {
    explore(50, Fault::ALL, workload);
}

struct Race<'a> {
    world: &'a World,
    /// The candidates whose jobs run, with when each began to campaign.
    running: RefCell<BTreeMap<usize, Duration>>,
    /// By their number.
    writes: RefCell<Vec<Write>>,
}

#[derive(Debug)]
struct Write {
    token: u64,
    /// When its candidate began to campaign.
    asked: Duration,
    /// Whether it was applied, if that is known.
    outcome: Option<bool>,
}

/// A job that runs. Dropping it is the cancellation.
struct Running<'a>(&'a Race<'a>, usize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.world.note(format_args!("the job of {} ends", self.1));
        self.0.running.borrow_mut().remove(&self.1);
    }
}

async fn workload(world: &World) {
    let race = Race { world, running: RefCell::default(), writes: RefCell::default() };
    let mut clients = Vec::new();
    for _ in 0..3 {
        let timeout = Duration::from_secs(world.rng().choice([3, 15]).unwrap());
        clients.push(world.connect(world.builder().session_timeout(timeout)).await);
    }
    join_all(clients.iter().enumerate().map(|(number, client)| race.stand(number, client))).await;
    race.audit(world.inspector().await.get("/log").await.unwrap());
}

impl Race<'_> {
    async fn stand(&self, number: usize, client: &Client) {
        let (world, election) = (self.world, client.election("e"));
        let (done, is_done) = tokio::sync::oneshot::channel();
        let asked = std::cell::Cell::new(world.now());
        let past = RefCell::new(None);
        let job = async |lead: std::sync::Arc<Leadership>| {
            // The next campaign begins when this job ends or is dropped.
            let _again = Finally(|| {
                asked.set(world.now());
                past.replace(Some(lead.fence()));
            });
            let (_running, mut rng) = (self.admit(number, &lead, asked.get()), world.rng());
            while world.pause(&mut rng, 6000).await {
                assert!(!lead.is_lost(), "a job runs on after its lead");
                match rng.u8(..8) {
                    0 => return false,
                    1 => drop(
                        lead.set_value("busy")
                            .await
                            .inspect_err(|error| world.check_failure(error)),
                    ),
                    _ => drop(self.append(client, &lead, asked.get()).await),
                }
            }
            self.append(client, &lead, asked.get()).await
        };
        let run = async {
            while !election.lead("candidate", &job).await.unwrap() {}
            done.send(()).unwrap();
        };
        let haunt = async {
            let mut rng = world.rng();
            while world.pause(&mut rng, 10_000).await {
                let Some(fence) = past.borrow().clone() else { continue };
                tokio::select! {
                    biased;
                    () = world.calm() => {}
                    () = self.write_late(client, fence) => {}
                }
            }
        };
        let recovery = world.recover_requests("a write of every candidate", is_done);
        join(join(run, haunt), recovery).await.1.unwrap();
        self.write_late(client, past.take().unwrap()).await;
    }

    /// Starts a write under the fence of a term that is over. No fault excuses one that is sent.
    async fn write_late(&self, client: &Client, fence: Fence) {
        let number = self.writes.borrow().len();
        let write = Write { token: 0, asked: self.world.now(), outcome: Some(false) };
        self.writes.borrow_mut().push(write);
        let outcome = client.update("/log", |old| appended(old, number)).fenced(fence).await;
        let error = outcome.expect_err("a write is applied after its term");
        assert!(!error.may_have_applied(), "a write is sent after its term: {error:?}");
        match error.kind() {
            ErrorKind::LockLost => self.world.count("writes refused after their term"),
            _ => self.world.check_failure(&error),
        }
    }

    fn has_been(&self, since: Duration, is_it: impl Fn(Change) -> bool) -> bool {
        self.world.upheavals().iter().any(|it| it.at >= since && is_it(it.kind))
    }

    /// As with locks, only a lead that spans an erasure or an early expiry may overlap another.
    fn admit(&self, number: usize, lead: &Leadership, asked: Duration) -> Running<'_> {
        self.world.note(format_args!("candidate {number} has {lead:?}"));
        self.world.count("leads");
        let mut running = self.running.borrow_mut();
        for (other, since) in &*running {
            let is_loss = |kind| matches!(kind, Change::Erase { .. } | Change::EarlyExpiry);
            assert!(self.has_been(asked.min(*since), is_loss), "{number} runs beside {other}");
            self.world.count("overlaps after an early expiry or an erasure");
        }
        assert!(running.insert(number, asked).is_none(), "the last job of {number} still runs");
        Running(self, number)
    }

    async fn append(&self, client: &Client, lead: &Leadership, asked: Duration) -> bool {
        let number = self.writes.borrow().len();
        self.writes.borrow_mut().push(Write { token: lead.token(), asked, outcome: None });
        let outcome = client.update("/log", |old| appended(old, number)).fenced(lead.fence()).await;
        self.world.note(format_args!("write {number}: {:?}", outcome.as_ref().map(|it| &it.value)));
        self.world.count(if outcome.is_ok() { "fenced writes" } else { "failed writes" });
        self.writes.borrow_mut()[number].outcome = match &outcome {
            Ok(_) => Some(true),
            Err(error) => {
                self.world.check_failure(error);
                (!error.may_have_applied()).then_some(false)
            }
        };
        outcome.is_ok()
    }

    /// An early expiry excuses nothing here. An erasure takes tokens and writes back.
    fn audit(&self, log: Option<Record>) {
        let (log, writes) = (log.unwrap().value.to_string(), self.writes.borrow());
        let log: Vec<usize> = log.split(' ').map(|number| number.parse().unwrap()).collect();
        let is_erased =
            |write: &Write| self.has_been(write.asked, |it| matches!(it, Change::Erase { .. }));
        let kept = log.iter().map(|&number| &writes[number]).filter(|write| !is_erased(write));
        assert!(kept.map(|write| write.token).is_sorted(), "{log:?} of {writes:?}");
        for (number, write) in writes.iter().enumerate() {
            let allowed = match write.outcome {
                Some(true) if !is_erased(write) => 1..=1,
                Some(false) => 0..=0,
                _ => 0..=1,
            };
            let copies = log.iter().filter(|&&it| it == number).count();
            assert!(allowed.contains(&copies), "{copies} of {number}, {write:?}, in {log:?}");
        }
    }
}

fn appended(old: Option<&Record>, number: usize) -> String {
    match old {
        Some(old) => format!("{} {number}", old.value),
        None => number.to_string(),
    }
}

struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}
