//! A client from before it connects until it is closed.

use oxeye::{Client, ClientBuilder, ErrorKind};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::bridge::{Close, Face};
use crate::convert::{Failure, Result};

pub(super) struct Connection {
    pub(super) address: String,
    builder: ClientBuilder,
    client: OnceCell<Client>,
    /// Cancelled by `close`, and when Python holds nothing of the client any more.
    closing: CancellationToken,
    /// Cancelled when nothing will ask for a token again.
    closed: CancellationToken,
}

impl Connection {
    pub(super) fn new(
        face: &Face,
        address: String,
        builder: ClientBuilder,
        closed: CancellationToken,
    ) -> Self {
        let (client, closing) = (OnceCell::new(), face.unused().child_token());
        Self { address, builder, client, closing, closed }
    }

    pub(super) async fn connect(&self, face: &Face) -> Result<()> {
        let connect = async || {
            let client = self.builder.clone().connect().await?;
            let (open, closed) = (client.clone(), self.closed.clone());
            face.runtime().close_after(self.closing.clone(), async move {
                open.close().await;
                closed.cancel();
            });
            Ok::<_, Failure>(client)
        };
        let connected = self.closing.run_until_cancelled(self.client.get_or_try_init(connect));
        connected.await.unwrap_or_else(|| Err(closed())).map(drop)
    }

    #[inline]
    pub(super) fn client(&self) -> Result<&Client> {
        self.client.get().ok_or_else(|| match self.is_closed() {
            true => closed(),
            false => Failure::new(
                ErrorKind::Closed,
                "the client is not connected yet: await it, or use it in `async with`",
            ),
        })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closing.is_cancelled() || self.client.get().is_some_and(Client::is_closed)
    }
}

impl Close for Connection {
    async fn close(&self) -> Result<()> {
        self.closing.cancel();
        if let Some(client) = self.client.get() {
            client.close().await;
        }
        self.closed.cancel();
        Ok(())
    }
}

fn closed() -> Failure {
    Failure::new(ErrorKind::Closed, "the client is closed")
}
