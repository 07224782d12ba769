//! The threads of a process, and what becomes of them at a fork and at exit.

use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::interpreter::{call, package};
use super::logs::{LogQueue, Logs};

/// How long an exit waits for a server that does not answer.
const EXIT_LIMIT: Duration = Duration::from_secs(2);

static FIRST: OnceLock<Box<Runtime>> = OnceLock::new();

/// It starts with the first client or server, and is never dropped.
pub(crate) struct Runtime {
    clients: tokio::runtime::Runtime,
    servers: OnceLock<tokio::runtime::Runtime>,
    fork: forkguard::Guard,
    /// The child of a fork puts its own runtime here. A lock could be held at the fork for ever.
    successor: OnceLock<Box<Runtime>>,
    /// Each open client has a task in here, which closes it.
    closers: TaskTracker,
    exiting: CancellationToken,
    pub(super) logs: LogQueue,
}

impl Runtime {
    fn place() -> &'static OnceLock<Box<Self>> {
        let mut place = &FIRST;
        while let Some(inherited) = place.get().filter(|runtime| runtime.is_forked()) {
            place = &inherited.successor;
        }
        place
    }

    /// This process's runtime, if it has started.
    pub(super) fn running() -> Option<&'static Self> {
        Self::place().get().map(Box::as_ref)
    }

    pub(super) fn start(py: Python<'_>) -> PyResult<&'static Self> {
        if let Some(running) = Self::running() {
            return Ok(running);
        }
        let runtime = Box::new(Self {
            // One thread serves more than an interpreter can ask for.
            clients: threads("oxeye", 1)?,
            servers: OnceLock::new(),
            fork: forkguard::new(),
            successor: OnceLock::new(),
            closers: TaskTracker::new(),
            exiting: CancellationToken::new(),
            logs: LogQueue::new(),
        });
        let runtime = &**Self::place().get_or_init(|| runtime);
        call(package!(py, "_threads.forward_logs"), (Logs::new(runtime),))?;
        Ok(runtime)
    }

    /// Whether it was started by an ancestor of this process, and so has no threads here.
    pub(crate) fn is_forked(&self) -> bool {
        self.fork.clone().detected_fork()
    }

    pub(crate) fn handle(&self) -> &Handle {
        self.clients.handle()
    }

    /// Servers and proxies have threads of their own, so that their work delays no heartbeat.
    pub(crate) fn servers(&self) -> PyResult<&Handle> {
        if self.servers.get().is_none() {
            let _ = self.servers.set(threads("oxeye-server", 2)?);
        }
        Ok(self.servers.get().expect("it was just set").handle())
    }

    /// Runs `close` after `cause`, or when the process exits.
    pub(crate) fn close_after(
        &self,
        cause: CancellationToken,
        close: impl Future<Output = ()> + Send + 'static,
    ) {
        let exiting = self.exiting.clone();
        let closer = async move {
            exiting.run_until_cancelled(cause.cancelled()).await;
            close.await;
        };
        self.closers.spawn_on(closer, self.handle());
    }
}

fn threads(name: &str, count: usize) -> std::io::Result<tokio::runtime::Runtime> {
    Builder::new_multi_thread().thread_name(name).worker_threads(count).enable_all().build()
}

/// Closes the clients that are still open, so that their ephemeral records go at once.
pub(super) extern "C" fn close_clients() {
    let Some(runtime) = Runtime::running() else { return };
    runtime.exiting.cancel();
    runtime.closers.close();
    let (done, wait) = mpsc::channel();
    runtime.clients.spawn(async move {
        runtime.closers.wait().await;
        done.send(())
    });
    let _ = wait.recv_timeout(EXIT_LIMIT);
}
