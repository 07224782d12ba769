//! A queue, a counter and a leader's job on a real three-node cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use oxeye::{Client, Job, Record, Value};
use oxeye_testkit::internal::RealCluster;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::shared::soon;
use crate::support::{millis, seconds};

/// What the clients have been told.
#[derive(Default)]
struct Ledger {
    pushed: BTreeSet<Value>,
    /// Each job's last holder, with its attempt.
    taken: BTreeMap<Value, (u32, Weak<Job>)>,
    acked: BTreeSet<Value>,
    /// Those whose ack had an unknown outcome.
    perhaps_acked: BTreeSet<Value>,
    sums: BTreeSet<i64>,
    unknown_adds: usize,
    /// The fenced writes that were answered, as `TOKEN:NUMBER`.
    written: Vec<String>,
}

#[derive(Clone, Default)]
struct Trial {
    ledger: watch::Sender<Ledger>,
    /// The last job that a leader has started.
    last_job: Arc<Mutex<Weak<()>>>,
    stop: CancellationToken,
}

impl Trial {
    async fn produce(self, client: Client, name: usize) {
        for number in (0..).take_while(|_| !self.stop.is_cancelled()) {
            let value = Value::from(format!("{name}-{number}"));
            if client.queue("q").push(value.clone()).await.is_ok() {
                self.ledger.send_modify(|it| _ = it.pushed.insert(value));
            }
            sleep(millis(20)).await;
        }
    }

    async fn work(self, client: Client) {
        while let Some(job) = self.stop.run_until_cancelled(client.queue("q").take()).await {
            self.finish(job.unwrap()).await;
        }
    }

    async fn finish(&self, job: Job) {
        let (value, job) = (job.value().clone(), Arc::new(job));
        self.ledger.send_modify(|it| {
            assert!(!it.acked.contains(&value), "{value} is taken after its ack");
            if let Some((attempt, old)) =
                it.taken.insert(value.clone(), (job.attempt(), Arc::downgrade(&job)))
            {
                assert!(attempt < job.attempt(), "{value} is stored twice");
                assert!(old.upgrade().is_none_or(|old| old.is_lost()), "{value} has two holders");
            }
        });
        if job.attempt() == 1 && value.ends_with(b"7") {
            return drop(job.give_back(millis(100)).await);
        }
        match job.ack().await {
            Ok(()) => self.ledger.send_modify(|it| _ = it.acked.insert(value)),
            Err(error) if error.may_have_applied() => {
                self.ledger.send_modify(|it| _ = it.perhaps_acked.insert(value))
            }
            Err(_) => {}
        }
    }

    async fn add(self, client: Client) {
        while !self.stop.is_cancelled() {
            match client.counter("/n").add(1).await {
                Ok(sum) => self
                    .ledger
                    .send_modify(|it| assert!(it.sums.insert(sum), "{sum} is made twice")),
                Err(error) => self
                    .ledger
                    .send_modify(|it| it.unknown_adds += usize::from(error.may_have_applied())),
            }
            sleep(millis(300)).await;
        }
    }

    async fn lead(self, client: Client) {
        let (trial, client) = (&self, &client);
        while !self.stop.is_cancelled() {
            let job = |lead: Arc<oxeye::Leadership>| async move {
                let running = Arc::new(());
                let former = std::mem::replace(
                    &mut *trial.last_job.lock().unwrap(),
                    Arc::downgrade(&running),
                );
                assert!(former.upgrade().is_none(), "two jobs run");
                for number in 0..5 {
                    let entry = format!("{}:{number}", lead.token());
                    let append = |old: Option<&Record>| {
                        [old.map_or(&[][..], |old| &old.value), entry.as_bytes(), b" "].concat()
                    };
                    if client.update("/log", append).fenced(lead.fence()).await.is_ok() {
                        trial.ledger.send_modify(|it| it.written.push(entry));
                    }
                    sleep(millis(20)).await;
                }
            };
            client.election("e").lead("candidate", job).await.unwrap();
        }
    }

    async fn await_progress(&self) {
        let progress = |it: &Ledger| [it.acked.len(), it.sums.len(), it.written.len()];
        let (mut ledger, before) = (self.ledger.subscribe(), progress(&self.ledger.borrow()));
        let is_ahead =
            |it: &Ledger| progress(it).iter().zip(before).all(|(now, then)| *now >= then + 50);
        soon(ledger.wait_for(is_ahead)).await.unwrap();
    }

    async fn audit(&self, client: &Client) {
        while let Some(job) = soon(client.queue("q").take_unless_empty()).await.unwrap() {
            self.finish(job).await;
        }
        let sum = client.counter("/n").get().await.unwrap() as usize;
        let log = client.get("/log").await.unwrap().unwrap().value.to_string();
        let Ledger { pushed, acked, perhaps_acked, sums, unknown_adds, written, .. } =
            &*self.ledger.borrow();
        let lost: Vec<_> =
            pushed.difference(acked).filter(|it| !perhaps_acked.contains(*it)).collect();
        assert!(lost.is_empty(), "{lost:?} are lost");
        assert!((sums.len()..=sums.len() + unknown_adds).contains(&sum), "{sum} of {}", sums.len());
        let tokens =
            log.split_whitespace().map(|it| it.split_once(':').unwrap().0.parse::<u64>().unwrap());
        assert!(tokens.is_sorted(), "{log}");
        assert!(
            written.iter().all(|it| log.split(' ').filter(|entry| entry == it).count() == 1),
            "{log}"
        );
        let (jobs, adds, writes) = (pushed.len(), sums.len(), written.len());
        println!(
            "{jobs} jobs; {sum} from {adds} adds and {unknown_adds} unknown; {writes} fenced writes"
        );
    }
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn through_a_killed_leader_and_a_busy_split_no_job_add_or_fenced_write_is_lost_or_doubled() {
    let mut cluster = RealCluster::builder().shards(1).start().await.unwrap();
    let (trial, mut tasks, addresses) =
        (Trial::default(), JoinSet::new(), cluster.addresses().join(","));
    let connect = || {
        Client::builder(&addresses)
            .session_timeout(seconds(5))
            .request_timeout(seconds(10))
            .connect()
    };
    let mut clients = Vec::new();
    for number in 0..50 {
        let client = connect().await.unwrap();
        tasks.spawn(trial.clone().add(client.clone()));
        match number {
            0..2 => drop(tasks.spawn(trial.clone().produce(client.clone(), number))),
            2..5 => drop(tasks.spawn(trial.clone().work(client.clone()))),
            5..8 => drop(tasks.spawn(trial.clone().lead(client.clone()))),
            _ => {}
        }
        clients.push(client);
    }
    trial.await_progress().await;

    let shard = clients[0].shards()[0].id;
    let killed = cluster.leader(shard).await.unwrap();
    cluster.kill(killed);
    trial.await_progress().await;
    cluster.restart(killed).await.unwrap();
    trial.await_progress().await;
    cluster.split(shard).await.unwrap();
    trial.await_progress().await;

    trial.stop.cancel();
    soon(tasks.join_all()).await;
    trial.audit(&clients[0]).await;
}
