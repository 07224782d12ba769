//! The task that sends one shard's writes, in order, on one stream.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use oxeye_proto::latest;
use oxeye_proto::method::{Method, NAMESPACE_HEADER, SHARD_HEADER};
use oxeye_proto::refusal::Reason;
use tokio::time::{Instant, sleep, sleep_until};

use super::batch::Batch;
use super::hazard::{self, Hazard, Verdict, Verdicts};
use super::job::{Operation, SessionChoice, WriteJob};
use super::response::Response;
use super::sequence_check::Checked;
use crate::cluster::{Place, Written, direct};
use crate::requests::batching::{Job, Queue, Wake};
use crate::runtime::{BoxFuture, SentBatch, or_pending};
use crate::session::Session;
use crate::transport::{Address, Call};
use crate::types::{Error, ErrorKind, Key, Result};

/// How long replies may still come from a node that no longer leads the shard.
const HANDOVER_GRACE: Duration = Duration::from_secs(1);
/// An unused stream is closed after one to two of these, before a proxy cuts it under a write.
const IDLE: Duration = Duration::from_secs(10);

struct Batcher {
    queue: Queue<WriteJob>,
    stream: Option<Stream>,
    /// The batches that were sent on the stream and are unanswered, oldest first.
    in_flight: VecDeque<(Batch, SentBatch)>,
    /// Whether the stream takes over from a full one, whose leader has answered.
    renewed: bool,
    /// The length of the last batch's request, as a guess at the next one's.
    last_request: usize,
    /// The limit on a batch's bytes. It falls when a proxy refuses a batch as too large.
    batch_bytes: usize,
    /// What has to be done before the front job can leave. Later jobs wait behind it.
    prerequisite: Option<BoxFuture<Done>>,
    session: Option<Session>,
    /// A session whose records are its proof.
    tracked: Option<Session>,
    sequences: Checked,
    /// They hold for the open stream.
    verdicts: Verdicts,
    written: latest::Sender<Written>,
}

struct Stream {
    call: Box<Call>,
    address: Address,
    answered: bool,
    used: bool,
    /// When the node was seen to have lost the shard.
    deposed: Option<Instant>,
    /// The session whose id was found to be ours after the stream opened. A server that is wiped
    /// gives the id to another client, but it also ends the stream.
    confirmed: Option<Session>,
}

enum Done {
    Opened(Address, Result<Box<Call>>),
    Moved,
    Examined(Hazard, Result<Verdict>),
    Session(Result<Session>),
    Confirmed(Address, Result<Session>),
    /// The keys that the check of a sequence has read.
    Highest(Key, Result<Vec<Option<Bytes>>>),
}

enum Need {
    Verdict(Hazard),
    Session,
    Confirmation(Session),
    SequenceCheck,
    Refusal(Error),
}

pub(super) async fn run(queue: Queue<WriteJob>) {
    let cluster = queue.cluster.clone();
    let mut batcher = Batcher {
        written: cluster.own_writes.of(queue.shard()),
        queue,
        stream: None,
        in_flight: VecDeque::new(),
        renewed: false,
        last_request: 0,
        batch_bytes: cluster.config.batch_bytes,
        prerequisite: None,
        session: None,
        tracked: None,
        sequences: Checked::default(),
        verdicts: Verdicts::default(),
    };
    let mut closing = std::pin::pin!(cluster.tasks.stop.cancelled());
    let mut idle = std::pin::pin!(sleep(IDLE));
    let mut close_by = None;
    while batcher.advance() {
        let stuck = batcher.queue.is_empty() || batcher.queue.is_resting();
        if close_by.is_some() && batcher.in_flight.is_empty() && stuck {
            return batcher.queue.close();
        }
        let (busy, open) = (!batcher.in_flight.is_empty(), batcher.stream.is_some());
        tokio::select! {
            biased;
            reply = or_pending(batcher.stream.as_mut().map(|s| s.call.message())) => batcher.on_reply(reply),
            done = or_pending(batcher.prerequisite.as_mut()) => batcher.on_done(done),
            wake = batcher.queue.wait(busy) => if let Wake::Tick = wake { batcher.on_tick() },
            () = &mut idle, if open => {
                idle.as_mut().reset(Instant::now() + IDLE);
                batcher.stream.take_if(|stream| !std::mem::take(&mut stream.used) && !busy);
            }
            () = &mut closing, if close_by.is_none() => {
                close_by = Some(Instant::now() + cluster.close_grace());
            }
            () = or_pending(close_by.map(sleep_until)) => {
                batcher.end_stream(cluster.tasks.closed_error(), false);
                return batcher.queue.close();
            }
        }
    }
}

impl Batcher {
    /// Sends what can be sent. It returns false when the batcher has handed its shard over.
    fn advance(&mut self) -> bool {
        self.queue.collect();
        let place = self.queue.resolver.place();
        if let Some(stream) = self.stream.as_mut().filter(|s| place.leader() != Some(&s.address)) {
            if !self.in_flight.is_empty() {
                stream.deposed.get_or_insert_with(Instant::now);
                return true;
            }
            (self.stream, self.renewed) = (None, false);
        }
        match place {
            _ if self.queue.is_empty() => {}
            Place::Leader(leader) => self.send_to(leader),
            Place::Unknown if self.queue.cluster.is_closing() && self.queue.shard() >= 0 => {
                self.queue.fail_all(&self.queue.cluster.tasks.closed_error());
            }
            Place::Unknown => {}
            Place::Failed(error) => self.queue.fail_all(&error),
            Place::Replaced => {
                self.queue.hand_over();
                return false;
            }
        }
        true
    }

    fn send_to(&mut self, leader: Address) {
        while self.prerequisite.is_none() && !self.queue.is_resting() && self.make_room() {
            match self.need() {
                None if self.queue.is_empty() => return,
                None if self.stream.is_none() => {
                    self.prerequisite = Some(self.open(leader.clone()))
                }
                None => self.send_batch(),
                Some(Need::Refusal(error)) => self.queue.fail_front(error),
                Some(Need::Verdict(hazard)) => self.prerequisite = Some(self.examine(hazard)),
                Some(Need::Session) => self.prerequisite = Some(self.start_session()),
                Some(Need::Confirmation(session)) => {
                    self.prerequisite = Some(self.confirm(session, leader.clone()))
                }
                // The read must see what the batches in flight write.
                Some(Need::SequenceCheck) if !self.in_flight.is_empty() => return,
                Some(Need::SequenceCheck) => self.prerequisite = self.read_highest(),
            }
        }
    }

    /// Whether another batch may leave. Until a leader has answered it gets one, so that a refusal
    /// proves what it refused. A full stream is replaced after its last reply, which keeps the order.
    fn make_room(&mut self) -> bool {
        let Some(stream) = &self.stream else { return true };
        if !stream.call.has_room(self.last_request) {
            if self.in_flight.is_empty() {
                (self.stream, self.renewed) = (None, true);
            }
            return self.stream.is_none();
        }
        let proved = stream.answered || self.renewed;
        self.in_flight.len() < if proved { self.queue.cluster.config.write_window } else { 1 }
    }

    /// What the front job still needs. An ephemeral one gets its session here.
    #[inline]
    fn need(&mut self) -> Option<Need> {
        let job = self.queue.front()?;
        if !job.hazards.is_empty() {
            self.stream.as_ref()?;
            match self.verdicts.apply(job) {
                Ok(None) => {}
                Ok(Some(hazard)) => return Some(Need::Verdict(hazard)),
                Err(error) => return Some(Need::Refusal(error)),
            }
        }
        match job.operation {
            Operation::Put { .. } | Operation::Puts(_) => {}
            Operation::Delete { .. } => self.sequences.note_delete(&job.key),
            Operation::DeleteRange { .. } => self.sequences.note_range_delete(),
        }
        job.put_options()?;
        let (cluster, shard) = (self.queue.cluster.clone(), self.queue.resolver.shard);
        let WriteJob { key, operation: Operation::Put { options: Some(options), .. }, .. } =
            self.queue.found()?
        else {
            return None;
        };
        let session = match &mut options.owner {
            SessionChoice::Nobody => None,
            SessionChoice::Given(session) => match session.check_usable(&cluster, shard) {
                Ok(()) => Some(&*session),
                Err(error) => return Some(Need::Refusal(error)),
            },
            SessionChoice::Current(used) => {
                match self.session.as_ref().filter(|session| !session.is_lost()) {
                    Some(session) => Some(&*used.insert(session.clone())),
                    None => return Some(Need::Session),
                }
            }
        };
        if let Some((session, stream)) = session.zip(self.stream.as_ref())
            && !stream.confirmed.as_ref().is_some_and(|confirmed| confirmed.is(session))
        {
            return Some(Need::Confirmation(session.clone()));
        }
        options.request.session_id = session.map(Session::id);
        options.request.client_identity = session.map(|_| cluster.identity.clone());
        let unchecked = options.sequence && !self.sequences.covers(key, options.deltas().len());
        unchecked.then_some(Need::SequenceCheck)
    }

    fn send_batch(&mut self) {
        let (mut batch, limits) =
            (Batch::default(), (self.queue.cluster.config.batch_operations, self.batch_bytes));
        while self.need().is_none()
            && let Some(job) = self.queue.found()
        {
            if job.len() > 1 && (job.withdrawn() > 0 || job.size() > limits.1) {
                self.queue.take_front_apart();
                continue;
            }
            let Some(job) = self.queue.pop_if(|job| batch.accepts(job, limits)) else { break };
            if job.flags.may_create {
                self.sequences.note_puts(job.keys());
            }
            batch.push(job);
        }
        if let Some(stream) = self.stream.as_mut().filter(|_| !batch.jobs.is_empty()) {
            let (shard, metrics) = (self.queue.shard(), &self.queue.cluster.metrics);
            let request = batch.encode(shard);
            self.last_request = request.len();
            if !stream.call.has_room(request.len()) {
                return self.queue.requeue(batch.jobs.into_iter());
            }
            let flight = metrics.batch("write", shard, batch.writes, request.len());
            stream.call.send(request, false);
            stream.used = true;
            stream.deposed = None;
            self.in_flight.push_back((batch, flight));
        }
    }

    fn open(&self, address: Address) -> BoxFuture<Done> {
        let (cluster, moved) = (self.queue.cluster.clone(), self.queue.resolver.moved());
        let mut headers = HeaderMap::new();
        headers.insert(SHARD_HEADER, self.queue.shard().into());
        let namespace = HeaderValue::from_str(&cluster.config.namespace);
        headers.insert(NAMESPACE_HEADER, namespace.expect("namespaces are checked"));
        Box::pin(async move {
            let open = cluster.pool.open(&address, Method::WriteStream, headers);
            let time_limit = cluster.config.request_timeout;
            let opened = tokio::select! {
                biased;
                () = moved => return Done::Moved,
                opened = open => opened,
                () = sleep(time_limit) => Err(Error::timeout(time_limit, None)),
            };
            Done::Opened(address, opened.map(Box::new))
        })
    }

    fn examine(&self, hazard: Hazard) -> BoxFuture<Done> {
        let (cluster, shard) = (self.queue.cluster.clone(), self.queue.resolver.shard);
        Box::pin(
            async move { Done::Examined(hazard, hazard::examine(&cluster, shard, hazard).await) },
        )
    }

    fn start_session(&self) -> BoxFuture<Done> {
        let (sessions, shard) = (self.queue.dispatcher.needs.clone(), self.queue.resolver.shard);
        Box::pin(async move { Done::Session(sessions.for_shard(shard).await) })
    }

    fn confirm(&self, session: Session, address: Address) -> BoxFuture<Done> {
        let (cluster, shard) = (self.queue.cluster.clone(), self.queue.resolver.shard);
        let moved = self.queue.resolver.moved();
        Box::pin(async move {
            let confirmed = tokio::select! {
                biased;
                () = moved => return Done::Moved,
                confirmed = session.confirm(&cluster, shard, &address) => confirmed,
            };
            Done::Confirmed(address, confirmed.map(|()| session))
        })
    }

    fn read_highest(&mut self) -> Option<BoxFuture<Done>> {
        let (cluster, shard) = (self.queue.cluster.clone(), self.queue.resolver.shard);
        let prefix = self.queue.found()?.key.clone();
        let gets = self.sequences.reads(&prefix);
        Some(Box::pin(async move {
            let replies = direct::read(&cluster, shard, gets).await;
            Done::Highest(prefix, replies.map(|all| all.into_iter().map(|it| it.key).collect()))
        }))
    }

    fn on_done(&mut self, done: Done) {
        self.prerequisite = None;
        match done {
            Done::Moved => {}
            Done::Opened(address, Ok(call)) => {
                self.verdicts = Verdicts::default();
                let (answered, used, deposed, confirmed) = (false, true, None, None);
                self.stream = Some(Stream { call, address, answered, used, deposed, confirmed });
            }
            Done::Confirmed(_, Ok(session)) => {
                self.tracked = session.needs_own_records().then(|| session.clone());
                if let Some(stream) = &mut self.stream {
                    stream.confirmed = Some(session);
                }
            }
            Done::Opened(address, Err(error)) | Done::Confirmed(address, Err(error))
                if error.is_transient() =>
            {
                self.queue.failed(address, error)
            }
            Done::Opened(_, Err(error)) => self.queue.fail_all(&error),
            Done::Examined(hazard, Ok(verdict)) => self.verdicts.insert(hazard, verdict),
            // The front job finds by itself that its session is lost.
            Done::Confirmed(_, Err(error)) if error.kind() == ErrorKind::SessionLost => {}
            Done::Confirmed(_, Err(error)) => self.queue.fail_all(&error),
            Done::Session(Ok(session)) => self.session = Some(session),
            Done::Highest(prefix, Ok(found)) => self.check_sequence(prefix, &found),
            Done::Session(Err(error))
            | Done::Highest(_, Err(error))
            | Done::Examined(_, Err(error)) => {
                if error.is_transient_or_split() {
                    // The jobs' own deadlines, or the handover, settle this.
                    self.queue.blame(error);
                } else if self.need().is_some() {
                    self.queue.fail_front(error);
                }
            }
        }
    }

    fn check_sequence(&mut self, prefix: Key, found: &[Option<Bytes>]) {
        let front = self.queue.front().filter(|job| job.key == prefix && job.is_sequence());
        let Some(deltas) = front.and_then(|job| job.put_options()).map(|o| o.deltas()) else {
            return;
        };
        if let Err(malformed) = self.sequences.check(prefix, deltas, found) {
            self.queue.fail_front(Error::invalid(malformed));
        }
    }

    fn on_reply(&mut self, reply: Result<Option<Bytes>>) {
        let ended = || Error::unavailable("the server ended the write stream");
        if let Err(error) = reply.and_then(|message| self.answer(&message.ok_or_else(ended)?)) {
            let answered = self.stream.as_ref().is_some_and(|stream| stream.answered);
            let responded = self.stream.as_ref().is_some_and(|stream| stream.call.has_response());
            if error.kind() == ErrorKind::TooLarge && !responded && self.in_flight.len() == 1 {
                return self.on_too_large(error);
            }
            let refused = proves_not_applied(&error, answered, self.in_flight.len());
            self.end_stream(error, refused);
        }
    }

    /// A proxy has not let the stream's only batch through. Only a write that it refuses alone fails.
    fn on_too_large(&mut self, error: Error) {
        let Batch { jobs, writes, .. } = &self.in_flight[0].0;
        if *writes == 1 {
            return self.end_stream(error, true);
        }
        self.batch_bytes = jobs.iter().map(WriteJob::size).sum::<usize>() / 2;
        self.end_stream(Error::unavailable(error.message()), true);
    }

    fn answer(&mut self, message: &Bytes) -> Result<()> {
        let (batch, _) =
            self.in_flight.front().ok_or_else(|| Error::protocol("it answers no write"))?;
        let response = Response::to(&batch.jobs, message)?;
        let (batch, flight) = self.in_flight.pop_front().expect("it was just looked at");
        let stream = self.stream.as_mut().expect("the reply came on it");
        (stream.answered, self.renewed) = (true, false);
        self.queue.succeeded();
        self.written.send_modify(|written| response.note(written));
        let mut jobs = batch.jobs;
        if self.tracked.is_some() || response.refuses_a_member {
            std::mem::take(&mut jobs).into_iter().for_each(|job| job.ungroup(|it| jobs.push(it)));
        }
        if let Some(session) = &self.tracked {
            response.note_records(session, &jobs);
        }
        flight.finish(None);
        response.answer(jobs, self.queue.shard(), &stream.address);
        Ok(())
    }

    fn on_tick(&mut self) {
        let now = Instant::now();
        let is_due = |job: &WriteJob| job.ticket().is_due(now);
        if self.in_flight.front().and_then(|(batch, _)| batch.jobs.first()).is_some_and(is_due) {
            let timeout = self.queue.timeout();
            // Replies are matched by their order, so a stream that owes one is of no more use. But
            // a batch that spent most of its time in the queue says nothing against the stream.
            let (oldest, flight) = &self.in_flight[0];
            let silent = now - flight.sent >= self.queue.cluster.config.request_timeout / 2;
            if silent && oldest.jobs.iter().all(is_due) {
                return self.end_stream(timeout, false);
            }
            let jobs = self.in_flight.iter_mut().flat_map(|(batch, _)| &mut batch.jobs);
            for job in jobs.take_while(|job| is_due(job)).filter(|job| job.replies.is_some()) {
                job.fail(Error::outcome_unknown(timeout.clone()));
            }
        }
        let deposed = self.stream.as_ref().and_then(|stream| stream.deposed);
        if deposed.is_some_and(|since| now - since >= HANDOVER_GRACE) {
            self.end_stream(Error::unavailable("the shard moved before the reply came"), false);
        }
    }

    /// Drops the stream and settles its unanswered writes.
    fn end_stream(&mut self, error: Error, not_applied: bool) {
        self.renewed = false;
        let Some(Stream { address, answered, .. }) = self.stream.take() else { return };
        let error = error.on_shard(self.queue.shard()).at(&address.target);
        // It was refused while its first batch waited for a session to be confirmed.
        if !answered && self.in_flight.is_empty() && error.is_rejection() {
            return self.queue.fail_all(&error);
        }
        if self.in_flight.is_empty() && self.queue.is_empty() {
            return;
        }
        // The failure may have been a rejected batch, or the shard may be another by now.
        self.sequences.clear();
        let now = Instant::now();
        let mut jobs = Vec::new();
        for (batch, flight) in self.in_flight.drain(..) {
            flight.finish(Some(&error));
            jobs.extend(batch.jobs);
        }
        jobs.retain_mut(|job| {
            job.flags.maybe_applied |= !not_applied;
            let again = error.is_transient() && (not_applied || job.flags.repeatable);
            if !again || job.ticket().is_due(now) {
                job.fail(error.clone());
            }
            job.replies.is_some()
        });
        self.queue.requeue(jobs.into_iter());
        self.queue.failed(address, error);
    }
}

/// Whether the status that ended a stream shows that none of its unanswered batches was applied.
/// It describes one request, and those sent behind a failed one still apply.
fn proves_not_applied(error: &Error, answered: bool, unanswered: usize) -> bool {
    let about_one =
        error.refused_as() == Some(Reason::NotLeader) || error.kind() == ErrorKind::InvalidArgument;
    error.was_unprocessed()
        || (error.was_turned_away() && !answered)
        || (about_one && unanswered == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_of_the_stream_or_of_a_lone_batch_allows_a_resend() {
        let refusal = |reason: Reason| Error::unavailable("no").with_refusal(Some(reason.into()));
        assert!(proves_not_applied(&refusal(Reason::NotLeader), true, 1));
        assert!(!proves_not_applied(&refusal(Reason::NotLeader), true, 2));
        assert!(!proves_not_applied(&refusal(Reason::ResourceUnavailable), false, 1));
        assert!(!proves_not_applied(&Error::unavailable("reset"), false, 1));
        let at_open = refusal(Reason::NotInitialized).turned_away(true);
        assert!(proves_not_applied(&at_open, false, 1) && !proves_not_applied(&at_open, true, 1));
    }
}
