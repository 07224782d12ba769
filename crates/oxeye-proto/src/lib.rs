//! Oxia's wire format and the rules that client and server must agree on, and one channel that
//! both use.
//!
//! This crate is internal to oxeye. Any release may change any of it.

pub mod fields;
pub mod frame;
pub mod hash;
pub mod internal;
pub mod latest;
pub mod messages;
pub mod method;
pub mod order;
pub mod refusal;
pub mod sequence;
