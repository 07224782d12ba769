//! The task behind one sequence subscription.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use oxeye_proto::hash::HashRange;
use oxeye_proto::messages::{
    GetRequest, GetResponse, GetSequenceUpdatesRequest, GetSequenceUpdatesResponse,
    KeyComparisonType,
};
use oxeye_proto::method::Method;
use oxeye_proto::{frame, sequence};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::SequenceUpdate;
use super::cues::{Cues, Reading};
use super::progress::{Entry, Progress};
use crate::context::Context;
use crate::routing::{Pursuit, ShardKey};
use crate::subscription::driver::{Opening, Source, drive, is_final, next_message, successors};
use crate::subscription::health::Signal;
use crate::subscription::liveness::{Due, Liveness, PATIENCE};
use crate::subscription::renewal::Ending;
use crate::subscription::updates::Outbox;
use crate::sync::or_pending;
use crate::transport::{Address, Call, decode};
use crate::write::Written;
use crate::{Error, ErrorKind, Key, Result, Version};

const MAX_WAITING: usize = 1024;

struct Follower {
    context: Arc<Context>,
    shard: ShardKey,
    prefix: Key,
    outbox: Outbox<SequenceUpdate>,
    progress: Progress,
    liveness: Liveness,
    written: watch::Receiver<Written>,
    was_live: bool,
    troubled: bool,
}

pub(super) async fn run(
    context: Arc<Context>,
    shard: ShardKey,
    hash: HashRange,
    prefix: Key,
    outbox: Outbox<SequenceUpdate>,
) -> Error {
    let Context { router, config, own_writes, .. } = &*context;
    let mut follower = Follower {
        context: context.clone(),
        shard,
        prefix,
        outbox,
        progress: Progress::default(),
        liveness: Liveness::new(context.beat),
        written: own_writes.of(shard.id).subscribe(),
        was_live: false,
        troubled: false,
    };
    loop {
        let mut pursuit = Pursuit::new(router.clone(), follower.shard);
        let error = drive(router, config, &mut pursuit, &mut follower).await;
        if error.kind() != ErrorKind::ShardNotFound {
            return error;
        }
        // The sequence's records move with their partition key.
        let child = match successors(router, hash, |signal| follower.report(signal)).await {
            Ok(shards) => shards[0],
            Err(error) => return error,
        };
        follower.outbox.board.replace(Some(follower.shard.id), [child.id].into_iter());
        follower.outbox.board.announce();
        (follower.shard, follower.written) = (child, own_writes.of(child.id).subscribe());
    }
}

impl Follower {
    /// Reads the sequence, and delivers what is new. Returns whether anything was.
    async fn read(&mut self, address: &Address) -> Result<bool> {
        let get = |key: Bytes, comparison: KeyComparisonType| GetRequest {
            key,
            comparison_type: comparison.into(),
            ..GetRequest::default()
        };
        let highest = get(sequence::upper_bound(&self.prefix).into(), KeyComparisonType::Lower);
        let floor =
            self.progress.last().map(|last| get(last.clone().into(), KeyComparisonType::Floor));
        let read = self.context.pool.read(
            address,
            self.shard.id,
            [highest].into_iter().chain(floor).collect(),
        );
        let replies =
            timeout(PATIENCE, read).await.map_err(|_| Error::timeout(PATIENCE, None))??;
        let mut entries = replies.into_iter().map(|reply| self.entry(reply));
        let (highest, floor) = (entries.next().flatten(), entries.next().flatten());
        let step = self.progress.advance(highest, floor);
        if let Some(step) = &step {
            self.outbox.push(|waiting| {
                let mut restarted = step.restarted;
                if waiting.len() >= MAX_WAITING {
                    restarted |= waiting.contains(&SequenceUpdate::Restarted);
                    waiting.clear();
                }
                waiting.extend(restarted.then_some(SequenceUpdate::Restarted));
                waiting.push_back(SequenceUpdate::Key(step.key.clone()));
            });
        }
        Ok(step.is_some())
    }

    fn entry(&self, reply: GetResponse) -> Option<Entry> {
        let key = reply.key.filter(|key| sequence::is_member(&self.prefix, key))?;
        let version = Version::from_wire(reply.version?);
        Some(Entry { key: Key::from_wire(&key), version, shard: self.shard.id })
    }

    async fn converse(&mut self, address: &Address, call: &mut Call) -> Result<Ending> {
        self.liveness.opened(Instant::now(), self.troubled);
        let mut own_sequences = self.written.borrow_and_update().sequences;
        let mut cues = Cues::default();
        loop {
            let timer = self.liveness.next();
            let is_check = tokio::select! {
                biased;
                message = next_message(call) => {
                    self.take_messages(Some(message?), call, &mut cues)?;
                    false
                }
                _ = self.written.changed() => {
                    let sequences = self.written.borrow().sequences;
                    if std::mem::replace(&mut own_sequences, sequences) != sequences {
                        self.liveness.wrote(Instant::now());
                    }
                    continue;
                }
                () = or_pending(cues.read_at().map(sleep_until)) => false,
                () = or_pending(timer.map(|(at, _)| sleep_until(at))) => {
                    if matches!(timer, Some((_, Due::Silent))) {
                        return Err(Error::unavailable("the call is silent although the sequence has a new key"));
                    }
                    self.liveness.checking();
                    true
                }
            };
            let advanced = self.read(address).await?;
            let (reading, now) = (Reading { last: self.progress.last(), advanced }, Instant::now());
            if !is_check {
                cues.followed(reading, now);
            } else if cues.is_behind(reading) {
                self.liveness.behind(now);
            } else {
                self.liveness.caught_up(now);
            }
            // A read confirms nothing if the call was refused meanwhile.
            self.take_messages(None, call, &mut cues)?;
            self.report(Signal::Confirmed { offset: None });
        }
    }

    /// Takes the messages that have come after `newest`. One read serves them all.
    fn take_messages(
        &mut self,
        mut newest: Option<Bytes>,
        call: &mut Call,
        cues: &mut Cues,
    ) -> Result<()> {
        while let Some(message) = next_message(call).now_or_never() {
            newest = Some(message?);
        }
        if let Some(message) = newest {
            let key = decode::<GetSequenceUpdatesResponse>(message)?.highest_sequence_key;
            cues.announced(key, Instant::now());
            self.liveness.heard(Instant::now(), false);
        }
        Ok(())
    }
}

impl Source for Follower {
    const METHOD: Method = Method::GetSequenceUpdates;

    fn shard(&self) -> Option<i64> {
        Some(self.shard.id)
    }

    /// The server sends nothing for a sequence that has no key, so no answer is awaited.
    async fn prepare(&mut self, _: &Address) -> Result<Opening> {
        let request =
            GetSequenceUpdatesRequest { shard: self.shard.id, key: self.prefix.clone().into() };
        Ok(Opening { request: frame::encode(&request), prompt: false })
    }

    async fn follow(&mut self, address: &Address, mut call: Call, _: Option<Bytes>) -> Ending {
        self.converse(address, &mut call).await.unwrap_or_else(Ending::Failed)
    }

    fn report(&mut self, signal: Signal) {
        match signal {
            Signal::Confirmed { .. } => (self.was_live, self.troubled) = (true, false),
            Signal::Trouble(_) => self.troubled = true,
            _ => {}
        }
        self.outbox.board.report(self.shard.id, &signal, Instant::now());
    }

    fn gives_up(&self, error: &Error, rejected_for: Duration) -> bool {
        is_final(error, self.was_live, rejected_for, &self.context.config)
    }
}
