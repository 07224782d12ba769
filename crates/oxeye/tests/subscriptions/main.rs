//! The guarantees of `docs/subscriptions.md`.
//!
//! Tests in `run` use simulated time, or the real Oxia in real time if `OXIA_BIN` is set. Those in
//! `simulate` need a scripted server. With `--nocapture` they print the times that they bound.

#[path = "../support/mod.rs"]
mod support;

mod load;
mod scene;
mod waits;

mod backoff;
mod closing;
mod connecting;
mod consuming;
mod cursors;
mod envoy;
mod events;
mod fallback;
mod gaps;
mod health;
mod memory;
mod moves;
mod proofs;
mod ranges;
mod real_cluster;
mod renewal;
mod sequences;
mod sharing;
mod silence;
mod splits;
mod timeouts;
mod transport;
