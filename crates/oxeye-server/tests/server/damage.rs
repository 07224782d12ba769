//! Every file, damaged in every way at random places. `OXEYE_DAMAGES` sets the number of cases.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{fs, io};

use bytes::Bytes;
use fastrand::Rng;
use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_server::{Builder, ErrorKind, Server, salvage, verify};
use tonic::Code;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::files::{Files, read_files, write_files};
use crate::support::*;
use crate::wire::Wire;

const SHARDS: i64 = 2;
const CASES_PER_SUBJECT: u64 = 40;

/// A directory that two runs of a server have written.
struct Subject {
    files: Files,
    /// As the first run left them.
    earlier: Files,
    contents: Vec<GetResponse>,
    /// Each key with each value that it has ever had.
    written: BTreeSet<(Bytes, Bytes)>,
}

fn builder() -> Builder {
    Server::builder().shards(SHARDS as u32).cache_size(4 * TINY_CACHE)
}

/// Records, index entries, sessions and history: all but what a start changes.
async fn contents(wire: &Wire) -> Result<Vec<GetResponse>, tonic::Status> {
    let mut all = Vec::new();
    for shard in 0..SHARDS {
        let request = RangeRequest { shard: Some(shard), ..internal_range("", "") };
        let chunks =
            wire.start(Method::RangeScan, &request).await?.rest::<RangeScanResponse>().await?;
        all.extend(chunks.into_iter().flat_map(|chunk| chunk.records));
    }
    all.retain(|record| !record.key().starts_with(b"__oxia/term"));
    Ok(all)
}

fn random_write(random: &mut Rng, session: i64) -> WriteRequest {
    let key = |number: u32| format!("/{number:03}");
    let mut request = puts([]);
    match random.u8(..30) {
        0 => request.puts.extend((0..300).map(|n| put(format!("/many/{n}"), [random.u8(..)]))),
        1 => request.delete_ranges.push(delete_range("/many/", "/many//")),
        2..6 => request.deletes.push(delete(key(random.u32(..150)))),
        6 => request.puts.push(ephemeral(key(random.u32(..150)), session)),
        _ => request.puts.extend((0..3).map(|_| {
            let mut value = vec![0; random.choice([1, 30, 30, 300, 300, 6000]).unwrap()];
            random.fill(&mut value);
            indexed(put(key(random.u32(..150)), value), "i", "k")
        })),
    }
    WriteRequest { shard: Some(random.i64(0..SHARDS)), ..request }
}

impl Subject {
    async fn new(random: &mut Rng) -> Self {
        let (directory, mut written) = (tempfile::tempdir().unwrap(), BTreeSet::new());
        let mut run = async |writes: u32| {
            let is_killed = Arc::new(AtomicBool::new(false));
            let is_dead = is_killed.clone();
            let builder = builder().data_dir(directory.path()).intercept_files(move |_, _| {
                if is_dead.load(SeqCst) { Err(io::Error::other("killed")) } else { Ok(()) }
            });
            let (server, wire) = start(builder).await;
            let session = wire.create_session(0, 300_000).await.unwrap();
            for _ in 0..random.u32(1..writes) {
                let request = random_write(random, session);
                written.extend(request.puts.iter().map(|put| (put.key.clone(), put.value.clone())));
                wire.write(&request).await.unwrap();
            }
            let contents = contents(&wire).await.unwrap();
            is_killed.store(random.bool(), SeqCst);
            server.shutdown().await;
            (read_files(directory.path()), contents)
        };
        let ((earlier, _), (files, contents)) = (run(150).await, run(60).await);
        Self { files, earlier, contents, written }
    }

    /// The files with one of them damaged, and how.
    fn damaged(&self, random: &mut Rng) -> (Files, String) {
        let mut files = self.files.clone();
        let name = random.choice(self.files.keys()).unwrap();
        let bytes = files.get_mut(name).unwrap();
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let at = random.usize(..used.max(1));
        let end = bytes.len().min(at + random.choice([1, 8, 512, 4096]).unwrap());
        let how = random.choice(["flip", "flip", "zero", "scramble", "shift", "cut", "empty"]);
        let other = random.choice(["remove", "extend", "swap for the earlier", "swap for another"]);
        let how = if random.u8(..3) == 0 || used == 0 { other } else { how }.unwrap();
        match how {
            "flip" => bytes[at] ^= 1 << random.u8(..8),
            "zero" => bytes[at..end].fill(0),
            "scramble" => random.fill(&mut bytes[at..end]),
            "shift" => {
                let to = random.usize(..=used.saturating_sub(end - at));
                bytes.copy_within(at..end, to);
            }
            "cut" => bytes.truncate(at),
            "empty" => bytes.clear(),
            "remove" => drop(files.remove(name)),
            "extend" => bytes.extend((0..random.usize(1..100)).map(|_| random.u8(..))),
            "swap for the earlier" => {
                let any = random.choice(self.earlier.values());
                bytes.clone_from(self.earlier.get(name).or(any).unwrap());
            }
            _ => bytes.clone_from(random.choice(self.files.values()).unwrap()),
        }
        (files, format!("{how} {name} at {at}"))
    }

    /// Whether a server on `files` names damage. Otherwise it must have all the data, and work.
    async fn is_noticed(&self, files: &Files, case: &str) -> bool {
        let directory = write_files(files);
        let server = match builder().data_dir(directory.path()).without_listener().start().await {
            Ok(server) => server,
            Err(error) => {
                let text = error.to_string();
                assert!(
                    text.contains("damaged") || text.contains("oxeye-format"),
                    "{case}: {text}"
                );
                return true;
            }
        };
        let wire = connect(&server).await;
        let outcome = async {
            assert!(contents(&wire).await? == self.contents, "{case}: wrong data");
            wire.write(&puts([put("/000", "new")])).await
        };
        let failure = outcome.await.err();
        if let Some(status) = &failure {
            let is_named = status.code() == Code::DataLoss && status.message().contains("table-");
            assert!(is_named, "{case}: {status:?}");
            assert_eq!(health(&wire).await, ServingStatus::NotServing, "{case}");
            assert_eq!(server.failure().await.kind(), ErrorKind::Storage, "{case}");
        }
        server.shutdown().await;
        failure.is_some()
    }

    /// A salvage is whole, or says that it is not. Either way it agrees with itself.
    async fn check_salvage(&self, files: &Files, case: &str) {
        let (directory, saved) = (write_files(files), tempfile::tempdir().unwrap());
        let report = salvage(directory.path(), saved.path()).expect(case);
        assert!(&read_files(directory.path()) == files, "{case}: the source was changed");
        assert_eq!(verify(saved.path()).expect(case).damage, [""; 0], "{case}");
        if report.namespaces != ["default:2"] {
            return assert!(report.has_loss, "{case}");
        }
        let (server, wire) = start(builder().data_dir(saved.path())).await;
        let found = contents(&wire).await.expect(case);
        assert!(report.has_loss || found == self.contents, "{case}: silent loss");
        let (mut count, highest) = (0, self.contents.iter().map(version_id).max().unwrap());
        for shard in (0..SHARDS).filter(|_| report.has_loss) {
            let here = |range| RangeRequest { shard: Some(shard), ..range };
            let mut indexed = Vec::new();
            for record in wire.scan(here(range("", ""))).await {
                let (key, value) = (record.key.unwrap(), record.value.unwrap());
                assert!(self.written.contains(&(key.clone(), value)), "{case}: wrong data");
                indexed.extend((!key.starts_with(b"/many")).then_some(key));
                count += 1;
            }
            assert_eq!(wire.list(here(index_range("i", "k", "l"))).await, indexed, "{case}");
            let new = WriteRequest { shard: Some(shard), ..puts([put("new", "")]) };
            let version = wire.write(&new).await.unwrap().puts.remove(0).version.unwrap();
            assert!(version.version_id > highest, "{case}: a version id is given twice");
        }
        assert!(!report.has_loss || report.records == Some(count), "{case}");
        server.shutdown().await;
    }
}

fn version_id(record: &GetResponse) -> i64 {
    record.version.as_ref().unwrap().version_id
}

#[tokio::test]
async fn damage_is_never_served_and_never_silent() {
    let (cases, mut noticed) = (setting("OXEYE_DAMAGES", 160), 0);
    for seed in 0..cases.div_ceil(CASES_PER_SUBJECT) {
        let mut random = Rng::with_seed(seed);
        let subject = Subject::new(&mut random).await;
        assert!(!subject.is_noticed(&subject.files, "no damage").await);
        assert_eq!(verify(write_files(&subject.files).path()).unwrap().damage, [""; 0]);
        for _ in 0..CASES_PER_SUBJECT {
            let (files, how) = subject.damaged(&mut random);
            let case = format!("seed {seed}: {how}");
            let is_noticed = subject.is_noticed(&files, &case).await;
            noticed += u64::from(is_noticed);
            match verify(write_files(&files).path()) {
                Ok(report) if report.damage.is_empty() => assert!(!is_noticed, "{case}: verified"),
                Ok(_) => subject.check_salvage(&files, &case).await,
                Err(error) => {
                    assert!(is_noticed && how.contains("oxeye-format"), "{case}: {error}")
                }
            }
        }
    }
    println!("{noticed} of {cases} cases were reported, and the others did no harm");
    assert!(noticed > cases / 3);
}

#[tokio::test]
async fn a_log_that_was_cut_emptied_or_swapped_for_its_earlier_copy_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let run = async |keys: std::ops::Range<u32>| {
        let (_server, wire) = start(Server::builder().data_dir(directory.path())).await;
        for key in keys {
            wire.put(put(key.to_string(), "v")).await;
        }
        // What a kill leaves.
        read_files(directory.path())
    };
    let (earlier, files) = (run(0..50).await, run(50..300).await);
    let used = files["log-0"].iter().rposition(|&byte| byte != 0).unwrap();
    let cuts = [0, used / 2, used].map(|length| files["log-0"][..length].to_vec());
    for log in cuts.into_iter().chain([earlier["log-0"].clone()]) {
        let directory = write_files(&files);
        fs::write(directory.path().join("log-0"), log).unwrap();
        let error = Server::builder().data_dir(directory.path()).start().await.unwrap_err();
        assert!(
            error.to_string().contains("to 302 are in no table, and not whole in log-0"),
            "{error}"
        );
    }
}

/// They get there as the log of format 1, or within a value. Whatever the salt is, one of them
/// bears a number that the log could hold.
#[tokio::test]
async fn records_of_other_directories_are_not_taken_for_transactions() {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire) = start(builder().data_dir(directory.path())).await;
    wire.put(put("kept", "1")).await;
    server.shutdown().await;
    let empty_record = |mark: u64| [mark, xxh3_64_with_seed(&[0; 8], mark), 0];
    let words = (0..512).flat_map(|high| empty_record(high << 55));
    let log: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
    fs::write(directory.path().join("log-1"), log).unwrap();
    let (_server, wire) = start(builder().data_dir(directory.path())).await;
    assert_eq!(wire.get(0, "kept").await.value(), b"1");
}

#[tokio::test]
async fn damage_that_no_caller_has_touched_is_found_and_stops_writes() {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire) = start(builder().data_dir(directory.path())).await;
    wire.write(&puts([put("large", vec![7; 1 << 20]), put("small", "1")])).await.unwrap();
    until(async || metric(&server, "oxeye_server_checkpoints_total") == 1).await;
    server.shutdown().await;
    let mut files = read_files(directory.path());
    files.get_mut("table-1-2").unwrap()[500_000] ^= 1;
    let directory = write_files(&files);
    let (server, wire) = start(builder().data_dir(directory.path())).await;
    let cause = "it is damaged: table-1-2 has a bad checksum at byte 262160";
    assert!(server.failure().await.to_string().ends_with(cause));
    assert_eq!(wire.write(&puts([])).await.unwrap_err().code(), Code::DataLoss);
    assert_eq!(wire.get(0, "small").await.value(), b"1");
    server.shutdown().await;
    let damage = verify(directory.path()).unwrap().damage;
    assert_eq!(damage.last().unwrap(), r#"the value of "large" on shard 0 is lost"#);
}

/// Two runs, of which the second adds a namespace and the records `with`. Its log is then lost.
async fn salvaged(with: Vec<PutRequest>) -> (oxeye_server::Report, tempfile::TempDir) {
    let (directory, saved) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let builder = || Server::builder().cache_size(1 << 20).data_dir(directory.path());
    for (namespaces, shard) in [(&["default"][..], 0), (&["default", "later"], 1)] {
        let (server, wire) = start(builder().namespaces(namespaces.iter().copied())).await;
        let large = put("large", vec![0; 1 << 20]);
        let request = puts(with.iter().cloned().chain([large]));
        wire.write(&WriteRequest { shard: Some(shard), ..request }).await.unwrap();
        until(async || metric(&server, "oxeye_server_checkpoints_total") == 1).await;
        server.shutdown().await;
    }
    // The newer table's first block holds the later list of namespaces.
    let mut files = read_files(directory.path());
    files.get_mut("table-3-4").unwrap()[20] ^= 1;
    files.retain(|name, _| !name.starts_with("log"));
    (salvage(write_files(&files).path(), saved.path()).unwrap(), saved)
}

#[tokio::test]
async fn a_salvage_keeps_the_shards_that_an_older_list_of_namespaces_lacks() {
    let many = (0..500).map(|number| put(format!("{number:03}"), [0; 100]));
    let (report, saved) = salvaged(many.collect()).await;
    assert_eq!(report.namespaces, ["default:1", "shard-1:1"]);
    let builder = Server::builder().namespaces(["shard-1"]).data_dir(saved.path());
    let (_server, wire) = start(builder).await;
    assert_eq!(wire.get(1, "499").await.value(), [0; 100]);
}

#[tokio::test]
async fn after_a_salvage_version_ids_go_on_above_any_that_a_writer_chose() {
    let chosen = PutRequest { override_version_id: Some(1 << 40), ..put("chosen", "") };
    let (_, saved) = salvaged(vec![chosen]).await;
    let (_server, wire) = start(Server::builder().data_dir(saved.path())).await;
    assert!(wire.put(put("new", "")).await.version_id > 1 << 40);
}
