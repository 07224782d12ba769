//! What a shard does with a request, as functions of the store. Nothing here waits or tells time.

mod apply;
mod events;
mod index;
mod keys;
mod placed;
mod ranges;
mod read;
mod record;
mod repair;
mod validate;
mod view;

pub(crate) use apply::{Applied, Command, Editor, Effect};
pub(crate) use keys::Keyspace;
pub(crate) use read::{Chunk, Gets, RangeReader, Shape};
#[cfg(feature = "control")]
pub(crate) use record::{Head, Record};
pub(crate) use validate::{expansion, validate};
pub(crate) use view::View;
