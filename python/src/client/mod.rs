//! The client, with its options and requests.

mod bulk;
mod connection;
mod faces;
mod operations;
mod requests;
mod security;
mod session;
mod settings;

pub(crate) use faces::{AsyncClient, Client, SharedResources};
pub(crate) use requests::{Delete, Put, indexes};
pub(crate) use security::{Tls, TokenRequests};
pub(crate) use session::{AsyncLease, AsyncSession, Lease, Session};
pub(crate) use settings::key_order;
