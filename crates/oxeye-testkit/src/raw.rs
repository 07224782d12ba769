//! A client that sends any message and checks nothing.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::marker::PhantomData;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::{ResponseFuture, SendRequest};
use http::HeaderMap;
use oxeye_proto::frame;
use oxeye_proto::messages::{
    GetRequest, GetResponse, ListResponse, NotificationBatch, NotificationsRequest, PutRequest,
    PutResponse, RangeRequest, ReadRequest, ReadResponse, ShardAssignment, ShardAssignments,
    ShardAssignmentsRequest, WriteRequest, WriteResponse,
};
use oxeye_proto::method::{NAMESPACE_HEADER, SHARD_HEADER};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::tasks::Tasks;
use crate::wire::{self, Item, Reader, Writer};
use crate::{Code, End, Method, Network, Status};

/// One connection, without routing or retries. Dropping it closes the connection.
#[derive(Debug)]
pub struct RawClient {
    authority: String,
    sender: SendRequest<Bytes>,
    _tasks: Tasks,
}

/// An open call whose replies are of type `R`. Dropping it cancels it.
pub struct RawCall<R> {
    writer: Writer,
    response: ResponseFuture,
    reader: Option<Reader>,
    /// What the call has ended with, which [`next`](Self::next) finds out.
    pub trailers: Option<HeaderMap>,
    reply: PhantomData<R>,
}

impl RawClient {
    /// Connects to `address`.
    pub async fn connect(network: &Network, address: &str) -> io::Result<Self> {
        let tasks = Tasks::default();
        let sender = wire::dial(network, address, &tasks).await?;
        Ok(Self { authority: address.to_owned(), sender, _tasks: tasks })
    }

    /// Speaks over `io`. A call takes in `window` bytes before it is read.
    pub async fn over(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        window: u32,
    ) -> io::Result<Self> {
        let tasks = Tasks::default();
        let sender = wire::handshake(io, window, &tasks).await?;
        Ok(Self { authority: "127.0.0.1:6648".into(), sender, _tasks: tasks })
    }

    /// Sends the headers of a call, with `metadata` among them.
    pub async fn open<R>(
        &self,
        method: Method,
        metadata: &[(&str, &str)],
    ) -> Result<RawCall<R>, End> {
        self.open_path(method.path(), metadata).await
    }

    /// The same for the method with this `path`.
    pub async fn open_path<R>(
        &self,
        path: &str,
        metadata: &[(&str, &str)],
    ) -> Result<RawCall<R>, End> {
        let mut request = http::Request::post(format!("http://{}{path}", self.authority))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        for (name, value) in metadata {
            request = request.header(*name, *value);
        }
        let request = request.body(()).expect("the address and the metadata fit in headers");
        let mut sender = self.sender.clone().ready().await.map_err(|_| End::Disconnected)?;
        let (response, stream) =
            sender.send_request(request, false).map_err(|_| End::Disconnected)?;
        let writer = Writer::new(stream);
        Ok(RawCall { writer, response, reader: None, trailers: None, reply: PhantomData })
    }

    /// Starts a call with its one request.
    pub async fn call<R>(&self, method: Method, request: &impl Message) -> Result<RawCall<R>, End> {
        let mut call = self.open(method, &[]).await?;
        call.send(request).await;
        call.finish();
        Ok(call)
    }

    /// Makes a call and waits for its first reply.
    pub async fn unary<R: Message + Default>(
        &self,
        method: Method,
        request: &impl Message,
    ) -> Result<R, End> {
        let replies = self.call(method, request).await?.collect().await?;
        replies.into_iter().next().ok_or(End::NoStatus)
    }

    /// Applies one batch, on the shard that it names.
    pub async fn write(&self, request: &WriteRequest) -> Result<WriteResponse, End> {
        self.unary(Method::Write, request).await
    }

    /// Opens a write stream to `shard`.
    pub async fn write_stream(&self, shard: i64) -> Result<RawCall<WriteResponse>, End> {
        let metadata = [(SHARD_HEADER, &*shard.to_string()), (NAMESPACE_HEADER, "default")];
        self.open(Method::WriteStream, &metadata).await
    }

    /// Stores `value` under `key` on `shard`, wherever the key belongs.
    pub async fn put(
        &self,
        shard: i64,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<PutResponse, End> {
        let put = PutRequest { key: bytes(key), value: bytes(value), ..Default::default() };
        let request = WriteRequest { shard: Some(shard), puts: vec![put], ..Default::default() };
        self.write(&request).await?.puts.pop().ok_or(End::NoStatus)
    }

    /// The results of one batch of gets.
    pub async fn read(&self, request: &ReadRequest) -> Result<Vec<GetResponse>, End> {
        let replies = self.call::<ReadResponse>(Method::Read, request).await?.collect().await?;
        Ok(replies.into_iter().flat_map(|reply| reply.gets).collect())
    }

    /// The value of `key` on `shard`. Internal keys can be read too.
    pub async fn get(&self, shard: i64, key: impl AsRef<[u8]>) -> Result<Option<Bytes>, End> {
        let gets = vec![GetRequest { key: bytes(key), include_value: true, ..Default::default() }];
        let found = self.read(&ReadRequest { shard: Some(shard), gets }).await?.pop();
        Ok(found.filter(|get| get.version.is_some()).map(|get| get.value.unwrap_or_default()))
    }

    /// The keys of a range.
    pub async fn list(&self, request: &RangeRequest) -> Result<Vec<Bytes>, End> {
        let replies = self.call::<ListResponse>(Method::List, request).await?.collect().await?;
        Ok(replies.into_iter().flat_map(|reply| reply.keys).collect())
    }

    /// Opens a notification call that resumes after `offset`, or a new one.
    pub async fn notifications(
        &self,
        shard: i64,
        offset: Option<i64>,
    ) -> Result<RawCall<NotificationBatch>, End> {
        let request = NotificationsRequest { shard, start_offset_exclusive: offset };
        self.call(Method::GetNotifications, &request).await
    }

    /// The shards of the namespace `default`, by id.
    pub async fn assignments(&self) -> Result<BTreeMap<i64, ShardAssignment>, End> {
        let request = ShardAssignmentsRequest::default();
        let mut call = self.call::<ShardAssignments>(Method::GetShardAssignments, &request).await?;
        let namespaces = call.next().await?.namespaces.into_values();
        Ok(namespaces.flat_map(|shards| shards.assignments).map(|s| (s.shard, s)).collect())
    }
}

impl<R> RawCall<R> {
    /// Sends one message.
    pub async fn send(&mut self, request: &impl Message) {
        self.writer.start(frame::encode(request));
        poll_fn(|cx| self.writer.poll_ready(cx)).await;
    }

    /// Queues any bytes at once, whatever the peer's window. If the call has ended, they are dropped.
    pub fn send_bytes(&mut self, bytes: Bytes, is_last: bool) {
        let _ = self.writer.stream.send_data(bytes, is_last);
    }

    /// Says that no more messages follow.
    pub fn finish(&mut self) {
        self.writer.finish();
    }

    /// Whether response headers have come, which [`next`](Self::next) finds out.
    pub fn has_headers(&self) -> bool {
        self.reader.is_some()
    }
}

impl<R: Message + Default> RawCall<R> {
    /// The next reply, or how the call ended. It is safe to drop this future.
    pub async fn next(&mut self) -> Result<R, End> {
        self.next_as().await
    }

    /// The same, for a reply of another type.
    pub async fn next_as<M: Message + Default>(&mut self) -> Result<M, End> {
        let item = match &mut self.reader {
            Some(reader) => poll_fn(|cx| reader.poll_next(cx)).await,
            None => match poll_fn(|cx| self.response.poll_unpin(cx)).await {
                Ok(response) if response.headers().contains_key("grpc-status") => {
                    Item::End(Some(response.into_parts().0.headers))
                }
                Ok(response) => {
                    let reader = self.reader.insert(Reader::new(response.into_body()));
                    poll_fn(|cx| reader.poll_next(cx)).await
                }
                Err(error) => error.into(),
            },
        };
        match item {
            Item::Message(reply) => wire::decode(&reply)
                .ok_or_else(|| End::Status(Status::new(Code::Internal, "undecodable reply"))),
            Item::End(trailers) => {
                self.trailers = trailers;
                Err(End::of(self.trailers.as_ref()))
            }
            Item::Reset(_) => Err(End::Reset),
        }
    }

    /// All replies, if the call ends with status OK.
    pub async fn collect(mut self) -> Result<Vec<R>, End> {
        let mut replies = Vec::new();
        loop {
            match self.next().await {
                Ok(reply) => replies.push(reply),
                Err(End::Status(status)) if status.code == Code::Ok => return Ok(replies),
                Err(end) => return Err(end),
            }
        }
    }
}

/// What the node at `address` tells clients now. Empty if it refuses or is slow to answer.
pub(crate) async fn assignments_at(
    network: &Network,
    address: &str,
) -> BTreeMap<i64, ShardAssignment> {
    let ask = async { RawClient::connect(network, address).await.ok()?.assignments().await.ok() };
    tokio::time::timeout(Duration::from_secs(2), ask).await.ok().flatten().unwrap_or_default()
}

fn bytes(source: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(source.as_ref())
}
