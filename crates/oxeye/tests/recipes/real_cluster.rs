//! A mirror and a lock on a real three-node cluster.

use std::sync::{Arc, Mutex};

use oxeye::{Client, LockGuard, Mirror};
use oxeye_proto::messages::{Empty, SessionRequest};
use oxeye_testkit::internal::{RawClient, RealCluster};
use oxeye_testkit::{Method, Network};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::shared::{assert_converges, claims, queue_of, soon};
use crate::support::{millis, seconds};

const LOCK: &str = "l";

/// A cluster with a mirror, and what is known of its lock's holders.
struct Trial {
    cluster: RealCluster,
    client: Client,
    mirror: Mirror,
    holders: Arc<Holders>,
}

#[derive(Default)]
struct Holders {
    guard: Mutex<Option<Arc<LockGuard>>>,
    tokens: watch::Sender<Vec<u64>>,
}

/// Writers and rivals for the lock.
struct Load(JoinSet<()>, CancellationToken);

impl Trial {
    async fn start(shards: usize) -> Self {
        let cluster = RealCluster::builder().shards(shards).start().await.unwrap();
        let client = Client::connect(cluster.addresses().join(",")).await.unwrap();
        let mirror = client.mirror("/m/").await.unwrap();
        Self { cluster, client, mirror, holders: Arc::default() }
    }

    async fn connect(&self) -> Client {
        let builder = Client::builder(self.cluster.addresses().join(","));
        builder.session_timeout(seconds(5)).request_timeout(seconds(10)).connect().await.unwrap()
    }

    fn lock_shard(&self) -> i64 {
        self.client.shards().into_iter().find(|shard| shard.owns(queue_of(LOCK))).unwrap().id
    }

    async fn load(&self) -> Load {
        let (mut tasks, stop) = (JoinSet::new(), CancellationToken::new());
        for seed in 0..3 {
            tasks.spawn(write(self.connect().await, seed, stop.clone()));
            tasks.spawn(contend(self.connect().await, self.holders.clone(), stop.clone()));
        }
        self.await_hand_overs().await;
        Load(tasks, stop)
    }

    async fn await_hand_overs(&self) {
        let mut tokens = self.holders.tokens.subscribe();
        let enough = tokens.borrow().len() + 10;
        soon(tokens.wait_for(|tokens| tokens.len() >= enough)).await.unwrap();
    }

    async fn check(&self, Load(tasks, stop): Load) {
        self.await_hand_overs().await;
        stop.cancel();
        soon(tasks.join_all()).await;
        assert_converges(&self.mirror, &self.client, "/m/").await;
        assert!(!self.mirror.snapshot().unwrap().is_empty());
        let tokens = self.holders.tokens.borrow();
        assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    }
}

async fn write(client: Client, seed: u64, stop: CancellationToken) {
    let mut rng = fastrand::Rng::with_seed(seed);
    while !stop.is_cancelled() {
        let number = rng.u32(..200);
        let key = format!("/m/{number:03}");
        let partition = if number.is_multiple_of(2) { key.clone() } else { format!("p{number}") };
        // A write may fail in a fault. The mirror must equal the store either way.
        let _ = match rng.u8(..20) {
            0 => client.delete_range(&key, format!("/m/{:03}", number + 3)).await,
            1..5 => client.delete(key).partition_key(partition).await.map(drop),
            _ => client.put(key, rng.u64(..).to_string()).partition_key(partition).await.map(drop),
        };
        sleep(millis(1)).await;
    }
    client.close().await;
}

async fn contend(client: Client, holders: Arc<Holders>, stop: CancellationToken) {
    while let Some(guard) = stop.run_until_cancelled(client.lock(LOCK).into_future()).await {
        let guard = Arc::new(guard.unwrap());
        let former = holders.guard.lock().unwrap().replace(guard.clone());
        assert!(former.is_none_or(|former| former.is_lost()), "two guards hold the lock");
        holders.tokens.send_modify(|tokens| tokens.push(guard.token()));
        sleep(millis(30)).await;
        holders.guard.lock().unwrap().take_if(|held| Arc::ptr_eq(held, &guard));
    }
    client.close().await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn through_a_killed_and_a_frozen_leader_the_mirror_is_exact_and_tokens_rise() {
    let mut trial = Trial::start(2).await;
    let (load, shard) = (trial.load().await, trial.lock_shard());
    let frozen = trial.cluster.leader(shard).await.unwrap();
    trial.cluster.pause(frozen).unwrap();
    trial.cluster.leader(shard).await.unwrap();
    trial.await_hand_overs().await;
    trial.cluster.resume(frozen).unwrap();
    trial.cluster.restart(frozen).await.unwrap();
    trial.await_hand_overs().await;
    let killed = trial.cluster.leader(shard).await.unwrap();
    trial.cluster.kill(killed);
    trial.check(load).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn through_a_busy_split_the_mirror_is_exact_and_tokens_rise() {
    let mut trial = Trial::start(1).await;
    let load = trial.load().await;
    trial.cluster.split(trial.lock_shard()).await.unwrap();
    trial.check(load).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn through_an_idle_split_the_mirror_is_exact_and_tokens_rise() {
    let mut trial = Trial::start(1).await;
    trial.check(trial.load().await).await;
    trial.cluster.split(trial.lock_shard()).await.unwrap();
    trial.check(trial.load().await).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn claims_that_a_split_has_parted_from_their_session_are_cleared() {
    let mut trial = Trial::start(1).await;
    let (closer, expirer, mut guards) = (trial.connect().await, trial.connect().await, Vec::new());
    for name in 0..32 {
        guards.push([&closer, &expirer][name % 2].lock(name.to_string()).await.unwrap());
    }
    let session_id = expirer.session("").await.unwrap().id();
    trial.cluster.split(trial.lock_shard()).await.unwrap();
    sleep(seconds(2)).await;
    closer.close().await;
    assert_eq!(claims(&trial.client).await.len(), 16);

    // Its session ends behind its back, so only a waiter can clear what is left.
    for shard in trial.client.shards() {
        let raw = RawClient::connect(&Network::loopback(), &shard.leader.unwrap()).await.unwrap();
        let request = SessionRequest { shard: shard.id, session_id };
        let _ = raw.unary::<Empty>(Method::CloseSession, &request).await;
    }
    assert!(!claims(&trial.client).await.is_empty(), "the server has left no claim behind");
    for (name, old) in guards.iter().enumerate() {
        assert!(soon(trial.client.lock(name.to_string())).await.unwrap().token() > old.token());
    }
}
