//! The test kit's raw client, with each call's end as the whole status that the server sent.

use std::fmt::Debug;
use std::sync::Arc;

use oxeye_proto::frame;
use oxeye_proto::messages::Empty;
use oxeye_proto::method::Method;
use oxeye_testkit::internal::{RawCall, RawClient};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tonic::{Code, Status};

#[derive(Clone)]
pub(crate) struct Wire(Arc<RawClient>);

pub(crate) struct Call {
    pub(crate) raw: RawCall<Empty>,
    _connection: Wire,
}

pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Io for T {}

fn broken(cause: impl Debug) -> Status {
    Status::unavailable(format!("{cause:?}"))
}

impl Wire {
    pub(crate) async fn over(io: impl Io) -> Result<Self, Status> {
        Self::with_window(io, 1 << 20).await
    }

    pub(crate) async fn with_window(io: impl Io, window: u32) -> Result<Self, Status> {
        Ok(Self(RawClient::over(io, window).await.map_err(broken)?.into()))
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
        let raw = self.0.open_path(method.path(), headers).await.map_err(broken)?;
        Ok(Call { raw, _connection: self.clone() })
    }

    /// Starts a call that has one request.
    pub(crate) async fn start(
        &self,
        method: Method,
        request: &impl Message,
    ) -> Result<Call, Status> {
        let mut call = self.open(method, &[]).await?;
        call.raw.send_bytes(frame::encode(request), true);
        Ok(call)
    }
}

impl Call {
    /// If the call has ended, [`Self::next`] tells how.
    pub(crate) fn send(&mut self, request: &impl Message) {
        self.raw.send_bytes(frame::encode(request), false);
    }

    /// The next message, or none if the call has ended with OK.
    pub(crate) async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        self.raw.next_as().await.map(Some).or_else(|end| {
            let status = self.raw.trailers.as_ref().and_then(Status::from_header_map);
            assert!(status.is_some() || end.status().is_none(), "{end:?}");
            let status = status.ok_or_else(|| broken(end))?;
            if status.code() == Code::Ok { Ok(None) } else { Err(status) }
        })
    }
}
