//! Puts and deletes.

mod batch;
mod builders;
mod hazard;
mod job;
mod lane;
mod own_writes;
mod response;
mod sequence_check;
pub(crate) mod stamp;
mod submit;
mod validate;

pub use builders::{Delete, DeleteRange, Put};
pub(crate) use job::WriteJob;
pub(crate) use own_writes::{OwnWrites, Written};
pub use validate::{MAX_KEY_BYTES, MAX_WRITE_BYTES};
