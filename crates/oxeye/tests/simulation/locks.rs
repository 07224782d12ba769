//! Rivals for one lock, who wait, try, give up and hold it for a while.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use oxeye::{Client, ErrorKind, LockGuard};
use tokio::time::{sleep, timeout};

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::{Change, World};

const NAME: &str = "lock";

#[test]
fn no_two_guards_hold_a_lock_tokens_rise_and_no_lock_sticks() {
    explore(50, Fault::ALL, workload);
}

/// The longest of the clients' session timeouts.
const SESSION_TIMEOUT: Duration = Duration::from_secs(15);

struct Rivalry<'a> {
    world: &'a World,
    holders: RefCell<Vec<Holder>>,
}

/// A guard that was handed out.
#[derive(Debug)]
struct Holder {
    token: u64,
    asked: Duration,
    granted: Duration,
    guard: Weak<LockGuard>,
}

pub(crate) async fn workload(world: &World) {
    let rivalry = Rivalry { world, holders: RefCell::default() };
    let mut clients = Vec::new();
    for _ in 0..3 {
        let timeout = world.rng().choice([Duration::from_secs(3), SESSION_TIMEOUT]).unwrap();
        clients.push(world.connect(world.builder().session_timeout(timeout)).await);
    }
    clients.push(clients[0].clone());
    let rivals = clients.iter().enumerate().map(|(number, client)| rivalry.contend(number, client));
    let healed = async {
        world.calm().await;
        sleep(Duration::from_secs(30)).await;
    };
    join(join_all(rivals), healed).await;
    rivalry.hold_in_peace(&clients).await;
}

impl Rivalry<'_> {
    async fn contend(&self, number: usize, client: &Client) {
        let (world, mut rng) = (self.world, self.world.rng());
        let (done, is_done) = tokio::sync::oneshot::channel();
        let run = async {
            while world.pause(&mut rng, 4000).await {
                let asked = world.now();
                let Some(guard) = self.ask(client, &mut rng).await else { continue };
                let guard = self.admit(number, guard, asked);
                let longest = rng.choice([100, 3000, 40_000]).unwrap();
                world.pause(&mut rng, longest).await;
                world.note(format_args!("rival {number} lets go; lost: {}", guard.is_lost()));
                if guard.is_lost() {
                    world.count("lost locks");
                    self.world.check_failure(&guard.lost().await);
                }
            }
            loop {
                let asked = world.now();
                let guard = self.admit(number, client.lock(NAME).await.unwrap(), asked);
                if timeout(Duration::from_millis(100), guard.lost()).await.is_err() {
                    break done.send(()).unwrap();
                }
            }
        };
        join(run, world.recover_requests("the lock", is_done)).await.1.unwrap();
    }

    /// Once all has healed, nothing is left in the way, nothing fails, and a lock stays held.
    async fn hold_in_peace(&self, clients: &[Client]) {
        let (number, asked) = (self.world.rng().usize(..clients.len()), self.world.now());
        let guard = clients[number].try_lock(NAME).await.unwrap().expect("a claim is left");
        let guard = self.admit(number, guard, asked);
        for client in clients {
            assert!(client.try_lock(NAME).await.unwrap().is_none());
        }
        timeout(SESSION_TIMEOUT, guard.lost()).await.expect_err("the lock is lost in the calm");
        Rc::into_inner(guard).unwrap().unlock().await.unwrap();
    }

    async fn ask(&self, client: &Client, rng: &mut Rng) -> Option<LockGuard> {
        let patience = Duration::from_millis(rng.choice([3, 30, 300, 10_000]).unwrap());
        let tried = match rng.u8(..4) {
            0 => client.try_lock(NAME).await,
            1 => timeout(patience, client.try_lock(NAME)).await.ok()?,
            2 => match client.lock(NAME).timeout(patience).await {
                Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
                guard => Ok(Some(guard.unwrap())),
            },
            _ => Ok(Some(client.lock(NAME).await.unwrap())),
        };
        tried.inspect_err(|error| self.world.check_failure(error)).ok().flatten()
    }

    /// Checks a new guard against all others.
    ///
    /// No client can know in time that a server has ended a session early or lost its data. That
    /// excuses a guard which was asked for before, and none that came after.
    fn admit(&self, number: usize, guard: LockGuard, asked: Duration) -> Rc<LockGuard> {
        let (world, guard) = (self.world, Rc::new(guard));
        world.note(format_args!("rival {number} has {guard:?}"));
        world.count("guards");
        assert!(!guard.is_lost(), "{guard:?} is born lost");
        let (token, granted) = (guard.token(), world.now());
        let new = Holder { token, asked, granted, guard: Rc::downgrade(&guard) };
        let upheavals = world.upheavals();
        let after = |asked: Duration| upheavals.iter().filter(move |it| it.at >= asked);
        let spans_a_loss = |holder: &Holder| {
            after(holder.asked)
                .any(|it| matches!(it.kind, Change::Erase { .. } | Change::EarlyExpiry))
        };
        let mut holders = self.holders.borrow_mut();
        for old in &*holders {
            if old.guard.upgrade().is_some_and(|guard| !guard.is_lost()) {
                assert!(spans_a_loss(old) || spans_a_loss(&new), "{new:?} overlaps {old:?}");
                world.count("overlaps after an early expiry or an erasure");
            }
            let is_erased = after(old.asked)
                .any(|it| matches!(it.kind, Change::Erase { since } if since <= old.granted));
            assert!(token > old.token || is_erased || spans_a_loss(&new), "{new:?} after {old:?}");
        }
        holders.push(new);
        guard
    }
}
