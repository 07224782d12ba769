//! The server as a client sees it, through gRPC.

mod backups;
mod control;
mod crashes;
mod damage;
mod directory;
mod faults;
mod files;
mod formats;
mod health;
mod ledger;
mod lifecycle;
mod limits;
mod memory;
mod model;
mod namespaces;
mod newer;
mod properties;
mod reads;
mod reference;
mod security;
mod sessions;
mod space;
mod subscriptions;
mod support;
mod wire;
mod writes;
