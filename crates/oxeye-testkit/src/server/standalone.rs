//! The real `oxia standalone`, as a child process.

use std::path::PathBuf;
use std::{fs, io};

use tempfile::TempDir;

use super::{KeyOrder, TestServerBuilder};
use crate::network::Port;
use crate::process::{Process, Signal};
use crate::raw::assignments_at;

pub(super) struct Standalone {
    process: Option<Process>,
    binary: PathBuf,
    arguments: Vec<String>,
    _metrics: Port,
    directory: TempDir,
}

impl Standalone {
    pub(super) fn new(
        binary: PathBuf,
        settings: &TestServerBuilder,
        port: &Port,
    ) -> io::Result<Self> {
        let metrics = port.network().port("")?;
        let order = match settings.key_order {
            KeyOrder::Hierarchical => "hierarchical",
            KeyOrder::Natural => "natural",
        };
        let arguments = vec![
            "standalone".to_owned(),
            "--log-json".to_owned(),
            "--data-dir=data/db".to_owned(),
            "--wal-dir=data/wal".to_owned(),
            format!("--public-addr={}", port.address()),
            format!("--metrics-addr={}", metrics.address()),
            format!("--shards={}", settings.shards),
            format!("--key-sorting={order}"),
            format!("--notifications-enabled={}", settings.notifications),
            format!("--notifications-retention-time={}ms", settings.retention.as_millis()),
        ];
        Ok(Self { process: None, binary, arguments, _metrics: metrics, directory: TempDir::new()? })
    }

    pub(super) async fn start(&mut self, port: &Port) -> io::Result<()> {
        let directory = self.directory.path();
        let mut process = Process::spawn("oxia", &self.binary, &self.arguments, directory)?;
        process
            .until(async || !assignments_at(port.network(), port.address()).await.is_empty())
            .await?;
        self.process = Some(process);
        Ok(())
    }

    pub(super) async fn stop(&mut self) -> io::Result<()> {
        match self.process.take() {
            Some(process) => process.stop().await,
            None => Ok(()),
        }
    }

    pub(super) fn kill(&mut self) {
        self.process = None;
    }

    pub(super) fn wipe(&self) -> io::Result<()> {
        fs::remove_dir_all(self.directory.path().join("data"))
    }

    pub(super) fn freeze(&mut self, frozen: bool) -> io::Result<()> {
        let signal = if frozen { Signal::STOP } else { Signal::CONT };
        self.process.as_mut().map_or(Ok(()), |process| process.signal(signal))
    }
}
