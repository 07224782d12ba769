//! A server process that is killed. `OXEYE_CRASHES` sets how often.

use std::cell::RefCell;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use fastrand::Rng;

use crate::files::tables;
use crate::ledger::{Ledger, audited_server};
use crate::support::setting;
use crate::wire::Wire;

/// Makes the test below, in a child process, serve this directory.
const CHILD: &str = "OXEYE_TEST_SERVES";
const TEST: &str = "crashes::acknowledged_writes_survive_kills_and_torn_tails";

async fn serve(directory: &str) {
    let server = audited_server(directory).start().await.unwrap();
    println!("\nlistening on {}", server.address());
    // Standard input ends when the parent does, however that happens.
    tokio::task::spawn_blocking(|| io::stdin().lines().count()).await.unwrap();
}

async fn spawn(directory: &Path) -> (Child, Wire) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", TEST, "--nocapture"]).env(CHILD, directory);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| line.strip_prefix("listening on ").map(str::to_owned));
    (child, Wire::dial(&address.expect("the server did not start")).await.unwrap())
}

/// Writes the first half of a copy of each log's first record after its last. The file either
/// ends there, or goes on with what it held before.
fn tear_tails(directory: &Path, ends_there: bool) {
    for path in ["log-0", "log-1"].map(|name| directory.join(name)) {
        let mut log = fs::read(&path).unwrap();
        let Some(length) = log.get(16..24) else { continue };
        let mut torn =
            log[..24 + u64::from_le_bytes(length.try_into().unwrap()) as usize / 2].to_vec();
        let (mut end, mut mark) = (0, u64::from_le_bytes(log[..8].try_into().unwrap()));
        while log.get(end..end + 8) == Some(&mark.to_le_bytes()) && mark != 0 {
            mark = mark.wrapping_add(1);
            let length = u64::from_le_bytes(log[end + 16..end + 24].try_into().unwrap());
            end += 24 + (length as usize).next_multiple_of(8);
        }
        torn[..8].copy_from_slice(&mark.to_le_bytes());
        let rest = log.get(end + torn.len()..).filter(|_| !ends_there).unwrap_or_default().to_vec();
        log.resize(end, 0);
        fs::write(path, [log, torn, rest].concat()).unwrap();
    }
}

#[tokio::test]
async fn acknowledged_writes_survive_kills_and_torn_tails() {
    if let Ok(directory) = std::env::var(CHILD) {
        return serve(&directory).await;
    }
    let (directory, mut ledger, mut random) =
        (tempfile::tempdir().unwrap(), Ledger::new(), Rng::with_seed(54));
    let rounds = setting("OXEYE_CRASHES", 8);
    for round in 0..=rounds {
        let (child, wire) = spawn(directory.path()).await;
        let (child, last) = (RefCell::new(child), random.u32(1..120));
        ledger.audit(&wire).await;
        let kill = |count| {
            if count == last {
                child.borrow_mut().kill().unwrap();
            }
        };
        ledger.load(&wire, kill).await;
        assert!(!child.borrow_mut().wait().unwrap().success());
        if round % 3 != 0 {
            tear_tails(directory.path(), round % 3 == 1);
        }
    }
    assert!(ledger.batches() >= rounds && !tables(directory.path()).is_empty());
}
