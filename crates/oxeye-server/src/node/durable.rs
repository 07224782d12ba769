//! The thread that commits for a server with a data directory.
//!
//! Whatever arrives while it applies and syncs one group of commands becomes the next group, so
//! concurrent writes share a sync and a lone one waits for no timer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::Handle;

use super::commit::Job;
use super::{Node, Settings, Writer};
use crate::Error;
use crate::store::catalog::Catalog;
use crate::store::{Disk, DiskOptions, Transaction, Unusable};

/// What the committing thread is sent. Jobs are bounded by the room that they must get first.
pub(crate) enum Input {
    Job(Job),
    /// A job on the tables has ended, or the server is stopping.
    Wake,
}

struct Committer {
    node: Arc<Node>,
    disk: Disk,
    inputs: Receiver<Input>,
}

impl Node {
    /// Recovers a node from its directory and starts its thread.
    pub(crate) async fn on_disk(
        settings: Settings,
        options: DiskOptions,
    ) -> Result<Arc<Self>, Error> {
        let (waker, inputs) = mpsc::channel();
        let (node, path) =
            (Self::new(settings, Writer::Thread(waker.clone())), options.path.clone());
        let (node, failed) =
            (Arc::new(node), |error: io::Error| Unusable::from(error).about(&path));
        let recovery = tokio::task::spawn_blocking({
            let node = node.clone();
            move || node.recover(&options, waker)
        });
        let recovered = recovery.await.map_err(|panic| failed(panic.into()))?;
        let disk = recovered.map_err(|unusable| unusable.about(&path))?;
        let committer = Committer { node: node.clone(), disk, inputs };
        let (running, runtime) = (node.tasks.token(), Handle::current());
        let spawned = thread::Builder::new().name("oxeye-commit".into()).spawn(move || {
            // Session deadlines are on the runtime's clock.
            let _context = runtime.enter();
            committer.run();
            drop(running);
        });
        spawned.map_err(failed)?;
        Ok(node)
    }

    fn recover(&self, options: &DiskOptions, waker: Sender<Input>) -> Result<Disk, Unusable> {
        let Settings { order, namespaces, .. } = &self.settings;
        let wake = move || drop(waker.send(Input::Wake));
        let (mut disk, store) =
            Disk::open(options, (*order, namespaces), self.stopping.clone(), wake)?;
        let mut catalog = Catalog::read(&store)?;
        let (layout, mut transaction) = (catalog.add(namespaces)?, Transaction::new(store));
        catalog.write(&mut transaction);
        self.begin_term(transaction, &layout, |_| false, |begun| disk.append(begun).map(drop))?;
        Ok(disk)
    }
}

impl Committer {
    fn run(mut self) {
        let node = self.node.clone();
        let _guard = node.health.guard("the thread that commits");
        let mut jobs = VecDeque::new();
        while !node.stopping.is_cancelled() {
            self.tend_disk();
            let idle_timeout =
                if jobs.is_empty() { self.disk.idle_timeout() } else { Duration::ZERO };
            let inputs =
                self.inputs.recv_timeout(idle_timeout).into_iter().chain(self.inputs.try_iter());
            jobs.extend(inputs.filter_map(|input| match input {
                Input::Job(job) => Some(job),
                Input::Wake => None,
            }));
            node.commit(std::iter::from_fn(|| jobs.pop_front()), |transaction| {
                self.persist(transaction)
            });
        }
    }

    fn persist(&mut self, transaction: &Transaction) -> io::Result<()> {
        let logged = self.disk.append(transaction)?;
        if logged > 0 {
            self.node.counters.syncs.add(1);
            self.node.counters.log_bytes.add(logged);
        }
        Ok(())
    }

    fn tend_disk(&mut self) {
        let (node, tended) = (&self.node, self.disk.tend(&self.node.snapshot()));
        node.publish(Transaction::new(tended.state), []);
        node.steps.fetch_add(1, Relaxed);
        node.health.set(self.disk.trouble());
        node.counters.checkpoints.add(tended.checkpoints);
        node.counters.merges.add(tended.merges);
        node.counters.storage_errors.add(tended.errors);
        if tended.checkpoints + tended.errors > 0 {
            node.checkpointed.notify_waiters();
        }
    }
}
