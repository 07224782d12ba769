//! The kit's own tests. They run on the embedded server under a paused clock, and on the real Oxia
//! when `OXIA_BIN` is set.

mod call_faults;
mod cluster;
mod connection_faults;
mod counting;
mod external;
mod protocols;
mod servers;
mod support;
