//! Connections, and the gRPC calls on them. Each call goes to one address and is made once.
//!
//! Calls sit directly on `h2`, with tonic decoding their statuses. tonic's `Channel`
//! would hide what the guarantees need: whether a request left, which connection to replace, and
//! how many calls a peer allows. It would also put the two halves of a write stream in different
//! tasks, so that dropping one did not cancel the other.

mod address;
mod call;
mod connection;
mod dial;
mod failure;
mod file;
mod options;
mod pool;
mod rpc;
#[cfg(feature = "tls")]
mod tls;
mod token;
mod traffic;
#[cfg(feature = "tls")]
mod trust;

pub(crate) use address::Address;
pub(crate) use call::{Call, decode};
pub(crate) use file::without_bom;
pub(crate) use options::{Io, Options};
pub(crate) use pool::Pool;
pub(crate) use rpc::{exact, is_found, unknown_status};
#[cfg(feature = "tls")]
pub use tls::Tls;
pub use token::Token;
