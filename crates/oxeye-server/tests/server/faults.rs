//! Disks that fail, fill up, stall and lose power. `OXEYE_CRASHES` sets the number of rounds.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fs, io};

use fastrand::Rng;
use oxeye_proto::messages::{ServingStatus, Status, WriteResponse};
use oxeye_proto::method::Method;
use oxeye_server::control::FileOperation;
use oxeye_server::{Builder, Server};
use tokio::time::timeout;
use tonic::Code;

use crate::files::{read_files, tables};
use crate::ledger::{Ledger, audited_server};
use crate::support::*;
use crate::wire::Wire;

const SECTOR: usize = 512;

fn disk_full() -> io::Error {
    io::Error::new(io::ErrorKind::StorageFull, "no space left on the device")
}

/// A file's synced contents, and the sectors written since.
#[derive(Default)]
struct Image {
    synced: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
}

impl Image {
    fn record(&mut self, operation: FileOperation<'_>) {
        match operation {
            FileOperation::Write(offset, mut data) => {
                let mut at = offset as usize;
                while let Some(part) = data.split_off(..data.len().min(SECTOR - at % SECTOR))
                    && !part.is_empty()
                {
                    self.unsynced.push((at, part.to_vec()));
                    at += part.len();
                }
            }
            FileOperation::Resize(length) => self.synced.resize(length as usize, 0),
            FileOperation::Sync => self.settle(|| true),
            FileOperation::Create | FileOperation::Remove => *self = Self::default(),
            FileOperation::Rename(_) => unreachable!("the disk moves the image"),
        }
    }

    fn settle(&mut self, mut keep: impl FnMut() -> bool) {
        for (at, part) in self.unsynced.drain(..).filter(|_| keep()) {
            self.synced.resize(self.synced.len().max(at + part.len()), 0);
            self.synced[at..][..part.len()].copy_from_slice(&part);
        }
    }
}

/// A disk that fails for good at one of the coming operations on one kind of file.
#[derive(Default)]
struct Doomed {
    images: BTreeMap<String, Image>,
    countdown: Option<(&'static str, u32)>,
    is_dead: bool,
}

impl Doomed {
    fn holding(directory: &Path) -> Arc<Mutex<Self>> {
        let files = read_files(directory).into_iter();
        let images = files.map(|(name, synced)| (name, Image { synced, unsynced: Vec::new() }));
        Arc::new(Mutex::new(Self { images: images.collect(), ..Self::default() }))
    }

    fn intercept(&mut self, name: &str, operation: FileOperation<'_>) -> io::Result<()> {
        if let Some((_, left)) = self.countdown.as_mut().filter(|(kind, _)| name.starts_with(kind))
        {
            self.is_dead |= *left == 0;
            *left = left.saturating_sub(1);
        }
        if self.is_dead {
            return Err(disk_full());
        }
        if let FileOperation::Rename(new_name) = operation {
            let image = self.images.remove(name).unwrap();
            self.images.insert(new_name.into(), image);
        } else {
            self.images.entry(name.into()).or_default().record(operation);
        }
        Ok(())
    }

    /// Leaves each file with what was synced and some of the rest.
    fn lose_power(&mut self, directory: &Path, random: &mut Rng) {
        for (name, image) in &mut self.images {
            let share = random.choice([0.0, 0.5, 0.95, 1.0]).unwrap();
            image.settle(|| random.f64() < share);
            if directory.join(name).exists() {
                fs::write(directory.join(name), &image.synced).unwrap();
            }
        }
    }
}

async fn fail_again_and_again(seed: u64, loses_power: bool) {
    let (directory, mut ledger, mut random) =
        (tempfile::tempdir().unwrap(), Ledger::new(), Rng::with_seed(seed));
    let rounds = setting("OXEYE_CRASHES", 12);
    for _ in 0..=rounds {
        let disk = Doomed::holding(directory.path());
        let shared = disk.clone();
        let builder = audited_server(directory.path()).intercept_files(move |name, operation| {
            shared.lock().unwrap().intercept(name, operation)
        });
        let (server, wire) = start(builder).await;
        ledger.audit(&wire).await;
        disk.lock().unwrap().countdown =
            Some((random.choice(["log", "progress", "table"]).unwrap(), random.u32(..70)));
        for status in ledger.load(&wire, drop).await {
            assert_eq!(status.code(), Code::Unknown, "{status:?}");
        }
        server.shutdown().await;
        if loses_power {
            disk.lock().unwrap().lose_power(directory.path(), &mut random);
        }
    }
    assert!(ledger.batches() >= rounds && !tables(directory.path()).is_empty());
}

#[tokio::test]
async fn acknowledged_writes_survive_write_and_sync_errors() {
    fail_again_and_again(1, false).await;
}

#[tokio::test]
async fn acknowledged_writes_survive_the_loss_of_everything_unsynced() {
    fail_again_and_again(2, true).await;
}

/// Makes the operations that `picks` fail while the flag is set.
fn failing(
    builder: Builder,
    picks: fn(&str, FileOperation<'_>) -> bool,
) -> (Builder, Arc<AtomicBool>) {
    let flag = Arc::new(AtomicBool::new(false));
    let is_failing = flag.clone();
    let builder = builder.intercept_files(move |name, operation| {
        if is_failing.load(SeqCst) && picks(name, operation) { Err(disk_full()) } else { Ok(()) }
    });
    (builder, flag)
}

#[tokio::test]
async fn a_write_whose_sync_fails_names_the_cause_and_never_shows() {
    let directory = tempfile::tempdir().unwrap();
    let builder = || Server::builder().data_dir(directory.path());
    let (broken, is_failing) = failing(builder(), |_, it| matches!(it, FileOperation::Sync));
    let (server, wire) = start(broken).await;
    for key in ["a", "b"] {
        is_failing.store(false, SeqCst);
        wire.put(put(key, "")).await;
        is_failing.store(true, SeqCst);
        let status = wire.write(&puts([put("lost", "")])).await.unwrap_err();
        assert_eq!(status.message(), "the write failed on disk: no space left on the device");
    }
    assert_eq!(wire.list(range("", "")).await, ["a", "b"]);
    assert_eq!(metric(&server, "oxeye_server_storage_errors_total"), 2);
    server.shutdown().await;
    let (_server, wire) = start(builder()).await;
    assert_eq!(wire.list(range("", "")).await, ["a", "b"]);
}

#[tokio::test]
async fn a_full_disk_stops_writes_before_memory_grows_and_they_resume_with_space() {
    let (directory, mut ledger) = (tempfile::tempdir().unwrap(), Ledger::new());
    let (builder, is_full) =
        failing(audited_server(directory.path()), |name, _| name.starts_with("table"));
    let (server, wire) = start(builder).await;
    for fills_at in [1, 100] {
        let fill = |count| {
            assert!(count < 1000, "writes go on without checkpoints");
            is_full.fetch_or(count == fills_at, SeqCst);
        };
        ledger.load(&wire, fill).await;
        let checkpoints = metric(&server, "oxeye_server_checkpoints_total");
        is_full.store(false, SeqCst);
        until(async || metric(&server, "oxeye_server_checkpoints_total") > checkpoints).await;
        // Writes that were left unanswered must not land in the middle of the audit.
        until(async || server.control().open_calls(Method::WriteStream) == 0).await;
        wire.write(&puts([])).await.unwrap();
        ledger.audit(&wire).await;
    }
    assert!(ledger.batches() > 100);
}

async fn gated_server(
    directory: &Path,
) -> (Server, Wire, tokio::sync::mpsc::Receiver<mpsc::Sender<()>>) {
    let (syncs, gates) = tokio::sync::mpsc::channel(1);
    let has_started = AtomicBool::new(false);
    let builder = Server::builder().data_dir(directory).intercept_files(move |name, operation| {
        let is_sync = name.starts_with("log") && matches!(operation, FileOperation::Sync);
        if is_sync && has_started.swap(true, SeqCst) {
            let (gate, opened) = mpsc::channel();
            let _ = syncs.blocking_send(gate);
            let _ = opened.recv();
        }
        Ok(())
    });
    let (server, wire) = start(builder).await;
    (server, wire, gates)
}

#[tokio::test]
async fn a_write_shows_only_after_its_sync_and_those_that_wait_share_the_next() {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire, mut syncs) = gated_server(directory.path()).await;
    let (mut writes, mut events) =
        (wire.write_stream(0).await.unwrap(), wire.subscribe(0, Some(-1)).await);
    writes.send(&puts([put("a", "")]));
    let first_sync = syncs.recv().await.unwrap();
    (0..50).for_each(|_| writes.send(&puts([put("b", "")])));
    assert_eq!(tokio::join!(writes.is_quiet(), events.is_quiet()), (true, true));
    assert_eq!(wire.get(0, "a").await.status(), Status::KeyNotFound);
    drop((first_sync, syncs));
    for offset in 0..51 {
        writes.message::<WriteResponse>().await;
        assert_eq!(events.batch().await.offset, offset);
    }
    assert_eq!(metric(&server, "oxeye_server_syncs_total"), 2);
}

#[tokio::test]
async fn a_session_whose_creator_left_during_the_sync_still_gets_a_deadline() {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire, mut syncs) = gated_server(directory.path()).await;
    let sync = tokio::select! {
        sync = syncs.recv() => sync,
        _ = wire.create_session(0, 300_000) => unreachable!("it is not synced"),
    };
    until(async || server.control().open_calls(Method::CreateSession) == 0).await;
    drop((sync, syncs));
    until(async || server.control().sessions() == [(0, 0)]).await;
}

#[tokio::test]
async fn a_disk_that_hangs_ends_the_health_until_it_answers() {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire, mut syncs) = gated_server(directory.path()).await;
    let mut write = wire.start(Method::Write, &puts([put("a", "")])).await.unwrap();
    let sync = syncs.recv().await.unwrap();
    tokio::time::pause();
    let failure = timeout(Duration::from_secs(40), server.failure()).await.unwrap();
    assert!(failure.to_string().ends_with("none has been stored for 30s"), "{failure}");
    tokio::time::resume();
    assert_eq!(health(&wire).await, ServingStatus::NotServing);
    drop((sync, syncs));
    assert!(write.error().await.is_none());
    until(async || health(&wire).await == ServingStatus::Serving).await;
}

#[tokio::test]
async fn a_merge_that_failed_is_tried_again_on_an_idle_server() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Server::builder().cache_size(1 << 20).notifications_enabled(false);
    // Only a merge writes a table that starts at 1 and ends past the first checkpoint's.
    let is_merge: fn(&str, FileOperation<'_>) -> bool = |name, _| name.starts_with("table-1-3");
    let (builder, is_failing) = failing(builder.data_dir(directory.path()), is_merge);
    let (server, wire) = start(builder).await;
    is_failing.store(true, SeqCst);
    wire.put(put("a", vec![0; 4 << 20])).await;
    until(async || tables(directory.path()) == ["table-1-2"]).await;
    wire.put(put("a", "")).await;
    until(async || metric(&server, "oxeye_server_storage_errors_total") > 0).await;
    is_failing.store(false, SeqCst);
    until(async || tables(directory.path()) == ["table-1-3"]).await;
}

/// The last server may have written it and died, and nothing else would sync it again.
#[tokio::test]
async fn a_start_syncs_the_format_file_before_it_writes_to_the_log() {
    let directory = tempfile::tempdir().unwrap();
    start(Server::builder().data_dir(directory.path())).await.0.shutdown().await;
    let (synced, order) = mpsc::channel();
    let builder = Server::builder().data_dir(directory.path()).intercept_files(move |name, it| {
        matches!(it, FileOperation::Sync).then(|| synced.send(name.to_owned()));
        Ok(())
    });
    let _running = start(builder).await;
    assert_eq!(order.try_iter().find(|name| name != "progress").unwrap(), "oxeye-format");
}
