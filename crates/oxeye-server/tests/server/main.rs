//! The server as a client sees it, through gRPC.

mod control;
mod crashes;
mod directory;
mod faults;
mod formats;
mod ledger;
mod lifecycle;
mod limits;
mod model;
mod newer;
mod properties;
mod reads;
mod reference;
mod security;
mod sessions;
mod subscriptions;
mod support;
mod wire;
mod writes;
