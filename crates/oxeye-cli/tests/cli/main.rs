//! The `oxeye` binary, run as users run it. With `OXIA_BIN`, most tests use the real server.
#![cfg(unix)]

mod connection;
mod doctor;
mod drop_in;
mod manual;
mod perf;
mod recipes;
mod records;
mod security;
mod serve;
mod support;
mod terminal;
mod transfer;
mod usage;
mod watch;
