//! The storm: faults drawn at random, overlapping, for a while.
//!
//! None of them lies in a way that no server or proxy does. For one, a scan is never cut with
//! status OK, and a write that reached the store is never refused as not applied.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use oxeye_testkit::internal::RawClient;
use oxeye_testkit::internal::proto::internal::{notification_key, notification_offset};
use oxeye_testkit::internal::proto::messages::RangeRequest;
use oxeye_testkit::{Backup, Calls, Cluster, Code, Cut, Method, Proxy, Reason, Split, Status};
use tokio::time::sleep;

use crate::world::{Change, World};

macro_rules! faults {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Fault {
            $($name,)*
        }

        impl Fault {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

faults! {
    // Of calls.
    Mute NeverAnswer Cut CutLater Refuse Delay HoldReplies DropReply
    // Of connections.
    Forget MuteConnections Close GoAway RefuseConnections Freeze SlowLink
    // Of a gateway.
    DenyKeys HideKeys
    // Of nodes and leaders.
    Move Election Kill CutOff StaleView Uninitialize
    // Of the store.
    ControlEntry ExpireSessions Restart Trim BusySplit IdleSplit Wipe Restore
}

impl Fault {
    /// All faults but `spared`.
    pub(crate) fn all_but(spared: &[Self]) -> Vec<Self> {
        Self::ALL.iter().copied().filter(|fault| !spared.contains(fault)).collect()
    }

    /// Whether it can keep a shard's leader from answering a read.
    pub(crate) fn hides_leaders(self) -> bool {
        use Fault::{ControlEntry, CutOff, ExpireSessions, Move, Restore, StaleView, Trim, Wipe};
        !matches!(
            self,
            Move | CutOff | StaleView | ControlEntry | ExpireSessions | Trim | Wipe | Restore
        ) && !self.withholds_keys()
    }

    pub(crate) fn withholds_keys(self) -> bool {
        matches!(self, Self::DenyKeys | Self::HideKeys)
    }

    /// Whether it can neither fail a request nor end a session.
    pub(crate) fn is_harmless(self) -> bool {
        matches!(self, Self::ControlEntry | Self::Trim) || self.withholds_keys()
    }

    fn breaks_history(self) -> bool {
        matches!(self, Self::Trim | Self::BusySplit | Self::IdleSplit | Self::Wipe | Self::Restore)
    }

    fn leaves_calls_alone(self) -> bool {
        matches!(self, Self::ControlEntry | Self::ExpireSessions | Self::Trim)
            || self.withholds_keys()
    }
}

/// Draws one run's few of `faults`, which reaches deeper than all of them at once. Half of the runs
/// keep history whole, so that no gap can hide a loss, and some do nothing to calls but mute them.
pub(crate) fn draw(rng: &mut Rng, faults: &[Fault]) -> Vec<Fault> {
    let (share, keeps_history, mutes) = (rng.f64() * 0.6 + 0.1, rng.bool(), rng.u8(..16) == 0);
    let drawn = |fault: &Fault| match fault {
        Fault::Mute if mutes => true,
        _ if keeps_history && fault.breaks_history() => false,
        _ => rng.f64() < share && (!mutes || fault.leaves_calls_alone()),
    };
    faults.iter().copied().filter(drawn).collect()
}

pub(crate) fn only_mute(faults: &[Fault]) -> bool {
    faults.iter().all(|fault| *fault == Fault::Mute || fault.leaves_calls_alone())
}

const MOST_SHARDS: usize = 5;
/// How long after an erasure no split gives a lost shard's id to other keys. Servers do not check
/// a key's shard, so a client with the old assignments would write there without any sign.
const STALE_ASSIGNMENTS: Duration = Duration::from_secs(60);

/// The second half of a fault.
#[derive(Debug)]
enum Sequel {
    Lift(oxeye_testkit::Fault),
    Accept(usize),
    Thaw(usize),
    SpeedUp(usize),
    ShowKeys,
    Elect(i64),
    FailOver(usize),
    Recover(usize),
}

struct Storm<'a> {
    world: &'a World,
    rng: Rng,
    sequels: Vec<(Duration, Sequel)>,
    backup: Option<(Duration, Backup)>,
    /// The children of idle splits, which Oxia cannot split again.
    rewound: BTreeSet<i64>,
    can_hide_leaders: bool,
    cut_off: Option<usize>,
    /// What withholds internal keys on each node, while something does.
    gateway: Vec<oxeye_testkit::Fault>,
    /// How many shards there were at the start.
    first_shards: i64,
}

/// Rages for 5 to 60 s. Muted calls and dead connections stay as they are afterwards, for the
/// client to find, and a gateway may go on withholding internal keys.
pub(crate) async fn storm(world: &World) {
    let (mut rng, faults) = (world.rng(), &world.faults);
    let end = Duration::from_secs(rng.choice([5, 10, 10, 10, 20, 20, 20, 60]).unwrap());
    let longest_pause = rng.choice([2000, 5000, 12_000]).unwrap();
    world.note(format_args!("storm until {end:?}: {faults:?} on {:?}", world.protocol));

    let can_hide_leaders = world.given_addresses < 3 || faults.iter().any(|it| it.hides_leaders());
    let first_shards = world.cluster().await.shards().len() as i64;
    let mut storm = Storm {
        world,
        rng,
        sequels: Vec::new(),
        backup: None,
        rewound: BTreeSet::new(),
        first_shards,
        can_hide_leaders,
        cut_off: None,
        gateway: Vec::new(),
    };
    if let Some(&fault) = faults.iter().find(|it| it.withholds_keys()).filter(|_| storm.rng.bool())
    {
        storm.strike(&mut *world.cluster().await, fault).await;
    }
    world.record_shards(&*world.cluster().await);
    let mut next = storm.span(longest_pause);
    while world.now() < end {
        let due = storm.sequels.first().map_or(end, |(due, _)| *due).min(next).min(end);
        sleep(due.saturating_sub(world.now())).await;
        let mut cluster = world.cluster().await;
        storm.follow_up(&mut cluster, world.now());
        if world.now() >= next {
            next = world.now() + storm.span(longest_pause);
            if let Some(&fault) = storm.rng.choice(faults) {
                world.count("faults");
                storm.strike(&mut cluster, fault).await;
                world.record_shards(&cluster);
            }
        }
    }
    let mut cluster = world.cluster().await;
    storm.follow_up(&mut cluster, Duration::MAX);
    cluster.shards().into_iter().for_each(|shard| storm.sequel(&mut cluster, Sequel::Elect(shard)));
}

impl Storm<'_> {
    /// Up to `millis`, mostly much less.
    fn span(&mut self, millis: u64) -> Duration {
        let longest = self.rng.u64(..=millis);
        Duration::from_millis(self.rng.u64(..=longest))
    }

    fn after(&mut self, millis: u64, sequel: Sequel) {
        let due = self.world.now() + self.span(millis);
        self.sequels
            .insert(self.sequels.partition_point(|(other, _)| *other <= due), (due, sequel));
    }

    fn follow_up(&mut self, cluster: &mut Cluster, until: Duration) {
        while self.sequels.first().is_some_and(|(due, _)| *due <= until) {
            let (_, sequel) = self.sequels.remove(0);
            self.world.note(format_args!("! {sequel:?}"));
            self.sequel(cluster, sequel);
        }
    }

    fn sequel(&mut self, cluster: &mut Cluster, sequel: Sequel) {
        let before = leaders(cluster);
        match sequel {
            Sequel::Lift(fault) => fault.lift(),
            Sequel::Accept(node) => cluster.node(node).accept_connections().unwrap(),
            Sequel::Thaw(node) => cluster.node(node).thaw(),
            Sequel::SpeedUp(node) => cluster.node(node).limit_bandwidth(None),
            Sequel::ShowKeys => {
                self.gateway.drain(..).for_each(|fault| fault.lift());
                self.world.end(Change::KeysWithheld);
            }
            Sequel::Elect(shard) if before.contains(&(shard, None)) => self.elect(cluster, shard),
            Sequel::Elect(_) => {}
            Sequel::FailOver(node) => {
                cluster.fail_over(node);
                // With no other node up, it can win its own shards again.
                for (shard, _) in leaders(cluster).into_iter().filter(|it| it.1 == Some(node)) {
                    self.world.record(Change::Election, cluster.hashes(shard));
                }
            }
            Sequel::Recover(node) => {
                cluster.recover(node).unwrap();
                if self.cut_off.take_if(|cut_off| *cut_off == node).is_some() {
                    self.world.end(Change::HiddenSuccessor);
                }
            }
        }
        for (shard, leader) in leaders(cluster).into_iter().filter(|now| !before.contains(now)) {
            self.world.note(format_args!("! shard {shard} is led by {leader:?}"));
            self.world.record(Change::Election, cluster.hashes(shard));
        }
    }

    fn elect(&mut self, cluster: &mut Cluster, shard: i64) {
        if let Some(node) = self.rng.choice(cluster.healthy_nodes()) {
            cluster.move_shard(shard, node);
        }
    }

    async fn strike(&mut self, cluster: &mut Cluster, fault: Fault) {
        let shard = self.rng.choice(cluster.shards()).unwrap();
        let any = self.rng.usize(..cluster.nodes().len());
        let node = cluster.leader(shard).filter(|_| self.rng.u8(..4) > 0).unwrap_or(any);
        self.world.note(format_args!("! {fault:?}, shard {shard} or node {node}"));
        self.world.strikes.borrow_mut().push((self.world.now(), fault));
        let proxy = cluster.node(node);
        match fault {
            Fault::Mute
            | Fault::NeverAnswer
            | Fault::Cut
            | Fault::CutLater
            | Fault::Refuse
            | Fault::Delay
            | Fault::HoldReplies
            | Fault::DropReply => self.strike_calls(cluster, node, fault),
            Fault::Forget => proxy.forget_connections(),
            Fault::MuteConnections => drop(proxy.mute_connections()),
            Fault::Close => proxy.close_connections(),
            Fault::GoAway if self.rng.bool() => proxy.go_away(),
            Fault::GoAway => proxy.go_away_abruptly(),
            Fault::RefuseConnections => {
                proxy.refuse_connections();
                self.after(20_000, Sequel::Accept(node));
            }
            Fault::Freeze => {
                proxy.freeze();
                self.after(40_000, Sequel::Thaw(node));
            }
            Fault::SlowLink => {
                proxy.limit_bandwidth(self.rng.choice([100, 1000, 10_000]));
                self.after(40_000, Sequel::SpeedUp(node));
            }
            Fault::DenyKeys | Fault::HideKeys if !self.gateway.is_empty() => {}
            Fault::DenyKeys | Fault::HideKeys => {
                let withhold = match fault {
                    Fault::DenyKeys => Proxy::deny_internal_keys,
                    _ => Proxy::hide_internal_keys,
                };
                self.gateway = cluster.nodes().iter().map(withhold).collect();
                self.world.begin(Change::KeysWithheld, 0..=u32::MAX);
                if self.rng.bool() {
                    self.after(40_000, Sequel::ShowKeys);
                }
            }
            Fault::Move => {
                self.elect(cluster, shard);
                self.world
                    .note(format_args!("! shard {shard} is led by {:?}", cluster.leader(shard)));
                self.world.record(Change::Election, cluster.hashes(shard));
            }
            Fault::Election => {
                cluster.clear_leader(shard);
                self.after(5000, Sequel::Elect(shard));
            }
            // Of three nodes, only one can be in the minority.
            Fault::CutOff if cluster.healthy_nodes().len() < cluster.nodes().len() => {}
            Fault::Kill | Fault::CutOff | Fault::StaleView | Fault::Uninitialize => {
                match fault {
                    Fault::Kill => cluster.kill(node),
                    Fault::CutOff => {
                        let led = leaders(cluster).into_iter().filter(|it| it.1 == Some(node));
                        for (shard, _) in led.filter(|_| self.can_hide_leaders) {
                            self.world.begin(Change::HiddenSuccessor, cluster.hashes(shard));
                        }
                        self.cut_off = Some(node);
                        cluster.cut_off(node).unwrap();
                    }
                    Fault::StaleView => cluster.keep_stale_view(node),
                    _ => cluster.uninitialize(node),
                }
                self.after(
                    if fault == Fault::CutOff { 13_000 } else { 1000 },
                    Sequel::FailOver(node),
                );
                self.after(60_000, Sequel::Recover(node));
            }
            _ => self.strike_store(cluster, shard, fault).await,
        }
    }

    fn strike_calls(&mut self, cluster: &Cluster, node: usize, fault: Fault) {
        let groups = [Method::SUBSCRIPTIONS, Method::WRITES, Method::READS, Method::SESSIONS];
        let methods = match self.rng.u8(..4) {
            0 => Method::ALL,
            1 => Method::GetNotifications.as_ref(),
            _ => self.rng.choice(groups).unwrap(),
        };
        let proxy = cluster.node(node);
        let (open, new, all) =
            (proxy.open_calls(methods), proxy.new_calls(methods), proxy.calls(methods));
        let mut few = |calls: Calls| calls.times(self.rng.choice([1, 3, usize::MAX]).unwrap());
        let (new, some) = (few(new), few(all.clone()));
        let fault = match fault {
            Fault::Mute => return self.world.note(format_args!("! {:?}", open.mute())),
            Fault::NeverAnswer => new.mute(),
            Fault::Cut => open.cut(self.cut(methods)),
            Fault::CutLater => some.cut_after_messages(self.rng.usize(..3), self.cut(methods)),
            Fault::Refuse => some.refuse(self.refusal(cluster)),
            Fault::Delay if self.rng.bool() => all.delay(self.span(6000)),
            Fault::Delay => all.delay_requests(self.span(6000)),
            Fault::HoldReplies => some.hold_replies(),
            _ => some.drop_reply(),
        };
        self.world.note(format_args!("! {fault:?}"));
        self.after(30_000, Sequel::Lift(fault));
    }

    fn cut(&mut self, methods: &[Method]) -> Cut {
        let has_no_end = !methods.iter().any(|method| Method::READS.contains(method));
        let cut = match self.rng.u8(..6) {
            0 => Cut::NoStatus,
            1 => Code::Unavailable.into(),
            2 => Code::DeadlineExceeded.into(),
            3 => Reason::ResourceUnavailable.into(),
            4 if has_no_end && methods != Method::SESSIONS => Code::Ok.into(),
            _ => Cut::Reset,
        };
        self.world.note(format_args!("! {cut:?}"));
        cut
    }

    fn refusal(&mut self, cluster: &Cluster) -> Status {
        let status = match self.rng.u8(..4) {
            0 => Code::Unavailable.into(),
            1 => Reason::NotInitialized.into(),
            2 => Reason::NotLeader.into(),
            _ => Status::from(Reason::NotLeader)
                .with_leader(self.rng.choice(cluster.addresses()).unwrap()),
        };
        self.world.note(format_args!("! {status:?}"));
        if self.rng.u8(..4) == 0 { status.legacy() } else { status }
    }

    async fn strike_store(&mut self, cluster: &mut Cluster, shard: i64, fault: Fault) {
        let (world, hashes) = (self.world, cluster.hashes(shard));
        // A shard that is cut off from its peers takes no entry and cannot be split.
        let is_led =
            cluster.leader(shard).is_some_and(|node| cluster.healthy_nodes().contains(&node));
        let next_id = cluster.shards().into_iter().max().unwrap_or(0) + 1;
        let misroutes = world.was_anothers(next_id, *hashes.start(), STALE_ASSIGNMENTS);
        let can_split = !misroutes
            && is_led
            && !self.rewound.contains(&shard)
            && cluster.shards().len() < MOST_SHARDS;
        let restarts = matches!(fault, Fault::Restart | Fault::Wipe)
            || (fault == Fault::Restore && self.backup.is_some());
        if restarts && self.cut_off.take().is_some() {
            world.end(Change::HiddenSuccessor);
        }
        match fault {
            Fault::ControlEntry if is_led => {
                let offset = cluster.store().append_control_entry(shard);
                if stored_below(cluster, shard, offset).await.is_empty() {
                    world.record(Change::BareHole { through: offset }, hashes);
                }
            }
            Fault::ExpireSessions => {
                cluster.store().expire_sessions();
                world.record(Change::EarlyExpiry, 0..=u32::MAX);
            }
            Fault::Restart => {
                world.record(Change::Election, 0..=u32::MAX);
                cluster.restart().await.unwrap();
            }
            Fault::Trim => {
                let stored = stored_below(cluster, shard, i64::MAX).await;
                let kept = self.rng.choice([0, 0, 1, 5]).unwrap();
                if let Some(&through) = stored.iter().rev().nth(kept) {
                    cluster.store().trim_history_through(shard, through);
                    world.record(Change::Trim { through }, hashes);
                }
            }
            Fault::BusySplit if can_split => {
                // A replay cannot reach back into the history that a child has inherited.
                let replayed = self.rng.u32(..4) * u32::from(shard < self.first_shards);
                let children = cluster.split(shard, Split::Busy { replayed });
                world.note(format_args!("! children {children:?}"));
                world.record(Change::BusySplit, hashes);
            }
            Fault::IdleSplit if can_split => {
                let children = cluster.split(shard, Split::Idle);
                world.note(format_args!("! children {children:?}"));
                self.rewound.extend(children);
                world.record(Change::IdleSplit, hashes);
            }
            Fault::Wipe => {
                self.backup = None;
                world.record(Change::Erase { since: Duration::ZERO }, 0..=u32::MAX);
                world.record(Change::Election, 0..=u32::MAX);
                cluster.wipe().await.unwrap();
            }
            Fault::Restore => match self.backup.take() {
                None => self.backup = Some((world.now(), cluster.store().backup())),
                Some((since, backup)) => {
                    world.note(format_args!("! back to {since:?}"));
                    world.record(Change::Erase { since }, 0..=u32::MAX);
                    world.record(Change::Election, 0..=u32::MAX);
                    cluster.restore(&backup).await.unwrap();
                    // A child that had not been written to yet has its offsets fall once more.
                    for child in cluster.shards().into_iter().filter(|id| self.rewound.contains(id))
                    {
                        world.record(Change::IdleSplit, cluster.hashes(child));
                    }
                }
            },
            _ => {}
        }
    }
}

/// The offsets of the stored batches below `offset`.
async fn stored_below(cluster: &Cluster, shard: i64, offset: i64) -> Vec<i64> {
    let client = RawClient::connect(cluster.network(), cluster.store_address()).await.unwrap();
    let batches = RangeRequest {
        shard: Some(shard),
        start_inclusive: notification_key(0).into(),
        end_exclusive: notification_key(offset).into(),
        include_internal_keys: true,
        ..Default::default()
    };
    client.list(&batches).await.unwrap().iter().filter_map(|key| notification_offset(key)).collect()
}

fn leaders(cluster: &Cluster) -> Vec<(i64, Option<usize>)> {
    cluster.shards().into_iter().map(|shard| (shard, cluster.leader(shard))).collect()
}
