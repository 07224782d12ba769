//! The `oxeye` binary, run as users run it. With `OXIA_BIN`, most tests use the real server.
#![cfg(unix)]

mod connection;
mod copy;
mod doctor;
mod drop_in;
mod health;
mod lock;
mod manual;
mod mirror;
mod perf;
mod queue;
mod records;
mod security;
mod serve;
mod shell;
mod support;
mod terminal;
mod transfer;
mod transfer_files;
mod usage;
mod watch;
