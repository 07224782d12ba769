//! gRPC over HTTP/2: connections, calls, and the methods.
//!
//! It sits directly on `h2`, because Oxia sends response headers only with the first message and
//! ends streaming calls at their deadline, and tonic's server does neither.

mod admission;
mod call;
mod connection;
mod methods;
mod reads;
mod replies;
mod requests;
mod sockets;
mod subscriptions;

pub(crate) use connection::Acceptor;
pub use sockets::listen;
