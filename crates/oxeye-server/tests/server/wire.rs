//! A bare gRPC client that sends exactly what it is given. The benchmark uses it too.

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use oxeye_proto::frame::{self, Deframer};
use oxeye_proto::messages::{GetRequest, GetResponse, ReadRequest, ReadResponse};
use oxeye_proto::method::Method;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tonic::{Code, Status};

#[derive(Clone)]
pub(crate) struct Wire(SendRequest<Bytes>);

pub(crate) struct Call {
    pub(crate) requests: SendStream<Bytes>,
    response: ResponseFuture,
    body: Option<RecvStream>,
    deframer: Deframer,
}

fn broken(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

impl Wire {
    pub(crate) async fn over(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Self, Status> {
        Self::with_window(io, 1 << 20).await
    }

    pub(crate) async fn with_window(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        window: u32,
    ) -> Result<Self, Status> {
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(window).initial_connection_window_size(64 << 20);
        let (sender, connection) = builder.handshake(io).await.map_err(broken)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub(crate) async fn dial(address: &str) -> Result<Self, Status> {
        let socket = TcpStream::connect(address).await.map_err(broken)?;
        socket.set_nodelay(true).map_err(broken)?;
        Self::over(socket).await
    }

    pub(crate) async fn open(
        &self,
        method: Method,
        headers: &[(&str, &str)],
    ) -> Result<Call, Status> {
        let request = http::Request::post(format!("http://127.0.0.1:6648{}", method.path()));
        let headers =
            headers.iter().chain(&[("content-type", "application/grpc"), ("te", "trailers")]);
        let request = headers.fold(request, |request, &(name, value)| request.header(name, value));
        let mut sender = self.0.clone().ready().await.map_err(broken)?;
        let (response, requests) =
            sender.send_request(request.body(()).unwrap(), false).map_err(broken)?;
        Ok(Call { requests, response, body: None, deframer: Deframer::default() })
    }

    pub(crate) async fn write_stream(&self, shard: i64) -> Result<Call, Status> {
        let headers = [("shard-id", &*shard.to_string()), ("namespace", "default")];
        self.open(Method::WriteStream, &headers).await
    }

    /// Starts a call that has one request.
    pub(crate) async fn start(
        &self,
        method: Method,
        request: &impl Message,
    ) -> Result<Call, Status> {
        let mut call = self.open(method, &[]).await?;
        // An early refusal fails this, and is then read as the call's status.
        let _ = call.requests.send_data(frame::encode(request), true);
        Ok(call)
    }

    pub(crate) async fn read(
        &self,
        shard: i64,
        gets: Vec<GetRequest>,
    ) -> Result<Vec<GetResponse>, Status> {
        let mut call = self.start(Method::Read, &ReadRequest { shard: Some(shard), gets }).await?;
        Ok(call.rest::<ReadResponse>().await?.into_iter().flat_map(|chunk| chunk.gets).collect())
    }
}

impl Call {
    /// If the call has ended, [`Self::next`] tells how.
    pub(crate) fn send(&mut self, request: &impl Message) {
        let _ = self.requests.send_data(frame::encode(request), false);
    }

    /// The next message, or none if the call has ended with OK.
    pub(crate) async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        let ended = |status: Status| if status.code() == Code::Ok { Ok(None) } else { Err(status) };
        if self.body.is_none() {
            let response = (&mut self.response).await.map_err(broken)?;
            if let Some(status) = Status::from_header_map(response.headers()) {
                return ended(status);
            }
            self.body = Some(response.into_body());
        }
        let body = self.body.as_mut().unwrap();
        loop {
            if let Some(message) = self.deframer.next(usize::MAX).unwrap() {
                return Ok(Some(M::decode(message).unwrap()));
            }
            let Some(data) = body.data().await.transpose().map_err(broken)? else {
                let trailers = body.trailers().await.map_err(broken)?.unwrap_or_default();
                return ended(
                    Status::from_header_map(&trailers).ok_or_else(|| broken("no status"))?,
                );
            };
            body.flow_control().release_capacity(data.len()).map_err(broken)?;
            self.deframer.push(data);
        }
    }

    /// Every message up to the end of the call.
    pub(crate) async fn rest<M: Message + Default>(&mut self) -> Result<Vec<M>, Status> {
        let mut messages = Vec::new();
        while let Some(message) = self.next().await? {
            messages.push(message);
        }
        Ok(messages)
    }
}
