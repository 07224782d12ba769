//! Applying a command to a shard.

use std::io;

use bytes::Bytes;
use oxeye_proto::messages::{CreateSessionRequest, CreateSessionResponse, Empty, Status};
use oxeye_proto::messages::{DeleteRangeRequest, DeleteRangeResponse, DeleteRequest};
use oxeye_proto::messages::{DeleteResponse, NotificationBatch, PutRequest, PutResponse};
use oxeye_proto::messages::{WriteRequest, WriteResponse};

use oxeye_proto::refusal::{Reason, Refusal};
use oxeye_proto::sequence::Malformed;
use oxeye_proto::{frame, internal, sequence};
use prost::Message;

use super::events::Events;
use super::record::{Head, NO_VERSION, Record, Session};
use super::validate::Screen;
use super::{Keyspace, View};
use crate::features::Features;
use crate::limits;
use crate::store::{Direction, Transaction};

/// One atomic change of a shard.
pub(crate) enum Command {
    Write(WriteRequest),
    CreateSession(CreateSessionRequest),
    /// Ends those of the sessions that exist, and is refused if none does.
    EndSessions(Vec<i64>),
    /// Deletes the notification batches up to this offset.
    Trim(i64),
    /// Marks a start of the server.
    BeginTerm,
}

/// What the rest of the server must learn once a command is durable.
pub(crate) enum Effect {
    SequenceAdvanced { prefix: Bytes, key: Bytes },
    SessionBegan { id: i64, timeout_ms: u32 },
    SessionEnded { id: i64 },
}

/// The result of a command.
pub(crate) struct Applied {
    /// The response as a gRPC frame.
    pub(crate) reply: Result<Bytes, tonic::Status>,
    pub(crate) effects: Vec<Effect>,
}

enum Failure {
    /// The whole request is void, for this reason.
    Rejected(String),
    Storage(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Storage(error)
    }
}

/// Changes one shard by one command.
pub(crate) struct Editor<'a> {
    pub(super) transaction: &'a mut Transaction,
    pub(super) keys: Keyspace,
    stores_notifications: bool,
    features: Features,
    pub(crate) head: Head,
    /// The memory that its range deletes have taken for single index entries.
    pub(super) unlinked_bytes: usize,
    events: Events,
    effects: Vec<Effect>,
}

impl<'a> Editor<'a> {
    pub(crate) fn new(
        transaction: &'a mut Transaction,
        keys: Keyspace,
        stores_notifications: bool,
        features: Features,
        now: u64,
    ) -> io::Result<Self> {
        let mut head = View { store: transaction.state(), keys }.head()?;
        head.timestamp = head.timestamp.max(now);
        let (unlinked_bytes, events, effects) = Default::default();
        Ok(Self {
            transaction,
            keys,
            stores_notifications,
            features,
            head,
            unlinked_bytes,
            events,
            effects,
        })
    }

    /// After an error the transaction holds part of the command and must be dropped.
    pub(crate) fn apply(mut self, command: Command) -> io::Result<Applied> {
        let reply = match command {
            Command::Write(request) => self.write(request)?,
            Command::CreateSession(request) => Ok(self.create_session(request)?),
            Command::EndSessions(ids) => self.end_sessions(&ids)?,
            Command::Trim(through) => {
                self.trim(through);
                Ok(Bytes::new())
            }
            Command::BeginTerm => self.begin_term().map(|()| Ok(Bytes::new()))?,
        };
        Ok(Applied { reply, effects: self.effects })
    }

    fn view(&self) -> View<'_> {
        View { store: self.transaction.state(), keys: self.keys }
    }

    fn write(&mut self, request: WriteRequest) -> io::Result<Result<Bytes, tonic::Status>> {
        // Only a sequence put can be rejected, and a savepoint makes the changes after it dearer.
        let can_be_rejected = request.puts.iter().any(|put| !put.sequence_key_delta.is_empty());
        let savepoint = can_be_rejected.then(|| (self.transaction.savepoint(), self.head));
        match self.operations(request) {
            Ok(response) => {
                self.end_batch();
                Ok(Ok(frame::encode(&response)))
            }
            Err(Failure::Storage(error)) => Err(error),
            Err(Failure::Rejected(reason)) => {
                let (savepoint, head) = savepoint.expect("only sequence puts are rejected");
                self.transaction.roll_back(savepoint);
                self.effects.clear();
                // As in Oxia, it leaves a hole in the offsets.
                self.head = Head { next_offset: head.next_offset + 1, ..head };
                self.save_head();
                Ok(Err(tonic::Status::unknown(format!("the batch was rejected: {reason}"))))
            }
        }
    }

    fn operations(&mut self, request: WriteRequest) -> Result<WriteResponse, Failure> {
        let mut response = WriteResponse::default();
        response.puts.reserve_exact(request.puts.len());
        let mut screen = Screen::default();
        let mut puts = request.puts.into_iter().peekable();
        let mut deletes = request.deletes.into_iter().peekable();
        let mut ranges = request.delete_ranges.into_iter().peekable();
        // The three lists are merged. Of equal places, a put goes first and a range last.
        let is_ordered = self.features.newer_fields;
        let place = |op_index: u32| if is_ordered { op_index } else { 0 };
        loop {
            let next = [
                puts.peek().map(|put| place(put.op_index)),
                deletes.peek().map(|delete| place(delete.op_index)),
                ranges.peek().map(|range| place(range.op_index)),
            ];
            let Some(first) = next.into_iter().flatten().min() else { break };
            if let Some(put) = puts.next_if(|put| place(put.op_index) == first) {
                let status = Status::InvalidArgument.into();
                response.puts.push(match screen.put(&put) {
                    Ok(()) => self.put(put)?,
                    Err(_) => PutResponse { status, ..Default::default() },
                });
            } else if let Some(delete) = deletes.next_if(|it| place(it.op_index) == first) {
                let status = match Screen::delete(&delete) {
                    Ok(()) => self.delete(delete)?,
                    Err(_) => Status::InvalidArgument,
                };
                response.deletes.push(DeleteResponse { status: status.into() });
            } else if let Some(range) = ranges.next() {
                let status = self.delete_range(range)?.into();
                response.delete_ranges.push(DeleteRangeResponse { status });
            }
        }
        Ok(response)
    }

    fn put(&mut self, put: PutRequest) -> Result<PutResponse, Failure> {
        let refuse =
            |status: Status| Ok(PutResponse { status: status.into(), ..Default::default() });
        let mut generated = None;
        if !put.sequence_key_delta.is_empty() {
            if put.partition_key.is_none() {
                let reason = "sequential key operation requires partition key";
                return Err(Failure::Rejected(reason.into()));
            }
            if put.expected_version_id.is_some() {
                return refuse(Status::UnexpectedVersionId);
            }
            generated = Some(self.next_in_sequence(&put.key, &put.sequence_key_delta)?);
        }
        let key = generated.as_ref().unwrap_or(&put.key);
        let old = self.view().record(key)?;
        if !holds(put.expected_version_id, old.as_ref()) {
            return refuse(Status::UnexpectedVersionId);
        }
        if let Some(id) = put.session_id
            && !self.has_session(id)?
        {
            return refuse(Status::SessionDoesNotExist);
        }
        if let Some(old) = &old {
            self.unlink(key, old);
        }
        let old = old.filter(|_| generated.is_none());
        let modifications = old.as_ref().map_or(0, |old| old.modifications.wrapping_add(1));
        let record = Record {
            version_id: put.override_version_id.unwrap_or_else(|| self.take_version_id()),
            modifications: put.override_modifications_count.unwrap_or(modifications),
            created: old.map_or(self.head.timestamp, |old| old.created),
            modified: self.head.timestamp,
            session: put.session_id,
            client_identity: put.client_identity,
            partition_key: put.partition_key,
            indexes: put.secondary_indexes,
        };
        self.insert(key, &record, &put.value);
        self.events.put(key.clone(), &record);
        if let Some(key) = generated.clone() {
            self.effects.push(Effect::SequenceAdvanced { prefix: put.key, key });
        }
        let version = Some(record.into_version());
        Ok(PutResponse { status: Status::Ok.into(), version, key: generated })
    }

    fn next_in_sequence(&self, prefix: &[u8], deltas: &[u64]) -> Result<Bytes, Failure> {
        let below = self.keys.records().start..self.keys.before(&sequence::upper_bound(prefix));
        let highest = self.view().last_key(below)?;
        let key = match sequence::next(prefix, highest.as_deref(), deltas) {
            Err(Malformed::MissingDeltas(count)) if self.features.pads_deltas => {
                let mut padded = deltas.to_vec();
                padded.resize(count, 0);
                sequence::next(prefix, highest.as_deref(), &padded)
            }
            key => key,
        };
        key.map(Bytes::from).map_err(|malformed| Failure::Rejected(malformed.to_string()))
    }

    fn delete(&mut self, delete: DeleteRequest) -> io::Result<Status> {
        let old = self.view().record(&delete.key)?;
        if !holds(delete.expected_version_id, old.as_ref()) {
            return Ok(Status::UnexpectedVersionId);
        }
        let Some(old) = old else { return Ok(Status::KeyNotFound) };
        self.remove(&delete.key, &old);
        self.events.deleted(delete.key);
        Ok(Status::Ok)
    }

    fn delete_range(&mut self, range: DeleteRangeRequest) -> io::Result<Status> {
        let DeleteRangeRequest { start_inclusive: start, end_exclusive: end, .. } = range;
        let mut span = self.keys.before(&start)..self.keys.before(&end);
        if self.features.newer_fields {
            if internal::is_internal(&end) && !span.is_empty() {
                return Ok(Status::InvalidArgument);
            }
            if end.is_empty() {
                span.end = self.keys.records().end;
            }
        }
        if !self.remove_range(&self.keys.records_in(span))? {
            let limit = limits::UNLINKED_BYTES >> 20;
            tracing::warn!(
                "refused a range delete with over {limit} MiB of scattered index entries"
            );
            return Ok(Status::InvalidArgument);
        }
        self.events.range_deleted(start, end);
        Ok(Status::Ok)
    }

    fn create_session(&mut self, request: CreateSessionRequest) -> io::Result<Bytes> {
        let (id, timeout_ms) = (self.head.next_offset, request.session_timeout_ms);
        let session = Session { timeout_ms, client_identity: request.client_identity };
        let key = internal::session_key(id);
        let mut record = Record::new(self.take_version_id(), self.head.timestamp);
        // The child of an idle split gives out the ids of inherited sessions. Oxia stores a session
        // by an ordinary put, so the modification count shows that.
        if let Some(old) = self.view().record(&key)? {
            (record.modifications, record.created) =
                (old.modifications.wrapping_add(1), old.created);
        }
        self.insert(&key, &record, &session.encode_to_vec());
        self.effects.push(Effect::SessionBegan { id, timeout_ms });
        self.end_batch();
        Ok(frame::encode(&CreateSessionResponse { session_id: id }))
    }

    fn end_sessions(&mut self, ids: &[i64]) -> io::Result<Result<Bytes, tonic::Status>> {
        let mut announced = 0;
        for &id in ids {
            if !self.has_session(id)? {
                continue;
            }
            let (before, prefix) = (self.transaction.state().clone(), session_link(id, b""));
            for link in before.scan(&self.keys.children(&prefix), Direction::Up) {
                let key = internal::unescape(&self.keys.original(link?.key())[prefix.len()..]);
                // A session can own more keys than a client takes in one message.
                if announced >= limits::EXPIRY_BATCH_BYTES {
                    self.end_batch();
                    announced = 0;
                }
                announced += key.len() + size_of::<u64>();
                self.delete(DeleteRequest { key: key.into(), ..Default::default() })?;
            }
            self.transaction.delete(&self.keys.stored(&internal::session_key(id)));
            self.effects.push(Effect::SessionEnded { id });
        }
        if self.effects.is_empty() {
            return Ok(Err(Refusal::from(Reason::SessionNotFound).into_status("no such session")));
        }
        self.end_batch();
        Ok(Ok(frame::encode(&Empty {})))
    }

    fn has_session(&self, id: i64) -> io::Result<bool> {
        Ok(self.view().record(&internal::session_key(id))?.is_some())
    }

    fn trim(&mut self, through: i64) {
        let [all, kept] = [-1, through].map(|offset| self.view().batches_after(offset));
        self.transaction.erase(&(all.start..kept.start));
    }

    fn begin_term(&mut self) -> io::Result<()> {
        let term = self.view().number(internal::TERM)? + 1;
        self.set_internal(internal::TERM, term);
        let enabled = self.stores_notifications;
        // Oxia leaves the key order unset here.
        let options = format!(r#"{{"NotificationsEnabled":{enabled},"KeySorting":0}}"#);
        self.set_internal(internal::TERM_OPTIONS, options);
        Ok(())
    }

    pub(crate) fn take_version_id(&mut self) -> i64 {
        self.head.next_version_id += 1;
        self.head.next_version_id - 1
    }

    /// Gives the changes so far an offset and a notification batch.
    pub(super) fn end_batch(&mut self) {
        let offset = self.take_offset();
        self.set_internal(internal::LAST_VERSION_ID, self.head.next_version_id - 1);
        if self.stores_notifications {
            let notifications = std::mem::take(&mut self.events)
                .into_entries(self.keys.order, self.features.newer_fields);
            let (shard, timestamp) = (self.keys.shard.into(), self.head.timestamp);
            self.store_batch(&NotificationBatch { shard, offset, timestamp, notifications });
        }
    }

    pub(crate) fn take_offset(&mut self) -> i64 {
        let offset = self.head.next_offset;
        self.head.next_offset += 1;
        self.save_head();
        self.set_internal(internal::COMMIT_OFFSET, offset);
        offset
    }

    pub(crate) fn store_batch(&mut self, batch: &NotificationBatch) {
        let key = internal::notification_key(batch.offset);
        self.insert(&key, &Record::default(), &batch.encode_to_vec());
    }

    pub(crate) fn save_head(&mut self) {
        let head =
            |stored: &mut Vec<u8>| self.head.encode(stored).expect("a vector grows as needed");
        self.transaction.put(&self.keys.head(), head, &[]);
    }

    fn set_internal(&mut self, key: &[u8], value: impl ToString) {
        let record = Record::new(NO_VERSION, self.head.timestamp);
        self.insert(key, &record, value.to_string().as_bytes());
    }

    /// Stores a record with its index entries and its session's link.
    pub(crate) fn insert(&mut self, key: &[u8], record: &Record, value: &[u8]) {
        let start = |stored: &mut Vec<u8>| {
            record.encode_length_delimited(stored).expect("a vector grows as needed");
        };
        self.transaction.put(&self.keys.stored(key), start, value);
        for link in links(key, record) {
            self.insert(&link, &Record::default(), &[]);
        }
    }

    fn remove(&mut self, key: &[u8], record: &Record) {
        self.transaction.delete(&self.keys.stored(key));
        self.unlink(key, record);
    }

    fn unlink(&mut self, key: &[u8], record: &Record) {
        for link in links(key, record) {
            self.transaction.delete(&self.keys.stored(&link));
        }
    }
}

fn holds(expected_version_id: Option<i64>, record: Option<&Record>) -> bool {
    let actual = record.map_or(NO_VERSION, |record| record.version_id);
    expected_version_id.is_none_or(|expected| expected == actual)
}

/// The internal keys that point to a record.
pub(super) fn links(key: &[u8], record: &Record) -> impl Iterator<Item = Vec<u8>> {
    let entries = (record.indexes.iter())
        .map(move |index| internal::index_entry(&index.index_name, &index.secondary_key, key));
    entries.chain(record.session.map(|id| session_link(id, key)))
}

fn session_link(id: i64, key: &[u8]) -> Vec<u8> {
    let mut link = internal::session_key(id);
    link.push(b'/');
    link.extend(internal::escape(key));
    link
}
