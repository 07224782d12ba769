//! What users hold: the client, its builders and its blocking face.
//!
//! A builder fills in a plain request, and hands it to the layer that does the work. `parts` builds
//! those layers for one client, and closes them in order.

pub mod blocking;
mod builder;
mod bulk;
mod client;
#[cfg(feature = "json")]
mod json;
mod parts;
mod reads;
mod recipes;
pub mod request;
mod shared;
mod subscriptions;
mod update;
mod writes;

pub use builder::ClientBuilder;
pub use bulk::{Bulk, Operation};
pub use client::Client;
pub use reads::{Get, Scan};
pub use recipes::{Lock, MirrorBuilder};
pub use shared::SharedResources;
pub use subscriptions::{NotificationsBuilder, SequenceUpdatesBuilder};
pub use update::Update;
pub use writes::{Delete, DeleteRange, Put};
