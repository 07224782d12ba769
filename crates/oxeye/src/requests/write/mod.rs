//! Puts and deletes.

mod batch;
mod batcher;
mod group;
mod hazard;
mod job;
mod prepare;
mod response;
mod sequence_check;
pub(super) mod stamp;
mod validate;

pub(crate) use job::WriteJob;

pub use validate::{MAX_KEY_BYTES, MAX_WRITE_BYTES};
