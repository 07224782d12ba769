//! What a server counts.

use std::sync::atomic::{AtomicUsize, Ordering};

use oxeye_proto::method::Method;
use tonic::Code;

const METHODS: usize = Method::ALL.len();
const CODES: usize = Code::Unauthenticated as usize + 1;

#[derive(Default)]
pub(crate) struct Counter(AtomicUsize);

impl Counter {
    pub(crate) fn add(&self, count: usize) {
        self.0.fetch_add(count, Ordering::SeqCst);
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) started: [Counter; METHODS],
    pub(crate) handled: [[Counter; CODES]; METHODS],
    pub(crate) connections_opened: Counter,
    pub(crate) connections_closed: Counter,
    pub(crate) writes: Counter,
    pub(crate) write_operations: Counter,
    pub(crate) items_read: Counter,
    pub(crate) syncs: Counter,
    pub(crate) log_bytes: Counter,
    pub(crate) checkpoints: Counter,
    pub(crate) merges: Counter,
    pub(crate) storage_errors: Counter,
}

impl Counters {
    pub(crate) fn call_started(&self, method: Method) {
        self.started[method as usize].add(1);
    }

    pub(crate) fn call_ended(&self, method: Method, code: Code) {
        self.handled[method as usize][code as usize].add(1);
    }

    pub(crate) fn open_calls(&self, method: Method) -> usize {
        let ended: usize = self.handled[method as usize].iter().map(Counter::get).sum();
        self.started[method as usize].get() - ended
    }

    pub(crate) fn open_connections(&self) -> usize {
        let closed = self.connections_closed.get();
        self.connections_opened.get() - closed
    }
}
