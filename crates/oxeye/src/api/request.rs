//! Requests as plain data, for programs that keep, copy or assemble them, such as a binding for
//! another language. [`Client::execute`] takes them.
//!
//! ```
//! use oxeye::request;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let server = oxeye_server::Server::in_memory().await?;
//! # let client = oxeye::Client::connect(server.address()).await?;
//! let mut put = request::Put::new("/config/limit", "10");
//! put.if_version = Some(request::Put::ABSENT);
//! client.execute(put.clone()).await?;
//! assert!(client.execute(put).await.is_err());
//! # Ok(()) }
//! ```

use std::marker::PhantomData;

use crate::api::Client;
use crate::types::{Key, Record};

pub use crate::cluster::Target;
pub use crate::requests::request::{Comparison, Delete, DeleteRange, Ephemeral, Get, Put, Scan};
pub use crate::watch::Subscribe;

/// A list of the keys that a scan selects.
#[derive(Clone, Debug, Default)]
pub struct List(pub Scan);

/// What [`Client::execute`] takes.
pub trait Request: sealed::Sealed {
    /// What the client's own method for it returns.
    type Builder;

    #[doc(hidden)]
    fn bind(self, client: Client) -> Self::Builder;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! requests {
    ($($request:ty => $builder:ty, $bind:expr;)*) => {$(
        impl sealed::Sealed for $request {}

        impl Request for $request {
            type Builder = $builder;

            #[inline]
            fn bind(self, client: Client) -> $builder {
                $bind(client, self)
            }
        }
    )*};
}

requests! {
    Put => super::Put, |client, request| super::Put { client, request };
    Delete => super::Delete, |client, request| super::Delete { client, request };
    DeleteRange => super::DeleteRange, |client, request| super::DeleteRange { client, request };
    Get => super::Get, |client, request| super::Get { client, request };
    Scan => super::Scan<Record>, |client, request| super::Scan { client, request, row: PhantomData };
    List => super::Scan<Key>, |client, List(request)| super::Scan { client, request, row: PhantomData };
    Subscribe => super::NotificationsBuilder, |client, request| super::NotificationsBuilder { client, request };
}
