//! Writes, reads and sessions.

#[path = "../support/mod.rs"]
mod support;

mod basics;
mod batching;
mod bindings;
mod blocking;
mod bulk;
mod closing;
mod common;
mod connecting;
mod dying;
mod front;
mod gateways;
mod hazards;
mod indexes;
mod json;
mod leaders;
mod metrics;
mod model;
mod operations;
mod order;
mod outcomes;
mod paths;
mod real;
mod scans;
mod servers;
mod sessions;
mod tls;
mod tokens;
mod validation;
mod values;
