//! `serve`.

mod directory;
mod metrics;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, Args, ValueEnum};
use oxeye_server::{Builder, ErrorKind, KeyOrder, Server};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::directory::DirectoryCommand;
use crate::exit::wrong_usage;
use crate::options::values::{Maybe, duration, switch};
use crate::options::{Connection, read_setting};
use crate::output::{Output, tell};
use crate::stop::Stop;

/// Run a single-node server, on disk or in memory
///
/// It prints `listening on HOST:PORT` when it is ready, and stops on SIGINT or SIGTERM.
#[derive(Args)]
#[command(mut_args = with_switches)]
#[command(after_help = "\
Examples:
  oxeye serve --in-memory
  oxeye serve --data-dir /var/lib/oxeye --shards 4 --metrics-addr 127.0.0.1:8080
  oxeye serve --namespaces default,broker:4,bookkeeper
  oxeye serve -p 0.0.0.0:6648 --tls-cert cert.pem --tls-key key.pem --auth-token-file token")]
pub(crate) struct Serve {
    /// Where to listen; port 0 picks a free one, and :PORT means every interface
    #[arg(short, long, value_name = "HOST:PORT", default_value = "127.0.0.1:6648")]
    #[arg(value_parser = listen_address)]
    public_addr: String,
    /// The number of shards of a namespace, which a data directory keeps for life
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    shards: u32,
    /// The namespaces, separated by commas; one that names no shard count has that of --shards
    #[arg(long, value_name = "NAME[:SHARDS]", default_value = "default", value_delimiter = ',')]
    namespaces: Vec<String>,
    /// Where to keep the data
    #[arg(long, value_name = "DIR", default_value = "./oxeye-data")]
    data_dir: PathBuf,
    /// Keep nothing on disk
    #[arg(long, conflicts_with = "data_dir")]
    in_memory: bool,
    /// The order of the keys, which a data directory keeps for life
    #[arg(long, value_name = "ORDER", default_value = "hierarchical", ignore_case = true)]
    key_sorting: Sorting,
    /// Whether to keep and serve notifications
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    #[arg(hide_possible_values = true)]
    notifications_enabled: bool,
    /// How long a subscriber can resume from a notification
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration)]
    notifications_retention_time: Duration,
    /// How many MiB of the data directory to hold in memory [default: 36]
    #[arg(long, visible_alias = "db-cache-size-mb", value_name = "MIB")]
    cache_size_mb: Option<u32>,
    /// How many MiB the requests and replies in progress may take [default: 320]
    #[arg(long, value_name = "MIB")]
    request_memory_mb: Option<u32>,
    /// Serve Prometheus metrics here, at /metrics
    #[arg(short, long, value_name = "HOST:PORT", value_parser = listen_address)]
    metrics_addr: Option<String>,

    #[arg(long, hide = true)]
    wal_dir: Option<PathBuf>,
    #[arg(long, hide = true, value_parser = duration)]
    wal_retention_time: Option<Duration>,
    #[arg(long, hide = true)]
    wal_sync_data: Option<bool>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sorting {
    Hierarchical,
    Natural,
}

/// These two are on by default, and are turned off as `--flag=false`.
fn with_switches(arg: Arg) -> Arg {
    match arg.get_id().as_str() {
        "notifications_enabled" | "wal_sync_data" => switch(arg),
        _ => arg,
    }
}

impl Serve {
    pub(crate) async fn run(
        self,
        options: &Connection,
        out: &mut Output,
        stop: &Stop,
    ) -> Result<()> {
        self.tell_ignored_flags();
        let builder = secure(self.builder(), options)?;
        let scrapes = match &self.metrics_addr {
            Some(address) => Some(
                (oxeye_server::listen(address).await)
                    .with_context(|| format!("cannot serve metrics on {address}"))?,
            ),
            None => None,
        };
        let server = stop.interrupts(async { Ok(builder.start().await?) }).await?;
        let mut lines = format!("listening on {}", server.address());
        if let Some(listener) = &scrapes {
            lines += &format!("\nmetrics on http://{}/metrics", listener.local_addr()?);
        }
        let serve = |listener| tokio::spawn(metrics::serve(listener, server.metrics()));
        let scrapes = scrapes.map(serve).map(AbortOnDropHandle::new);
        // Clients are served whether or not anybody reads this.
        let _ = out.line(lines).and_then(|()| out.flush());
        let outcome = tokio::select! {
            _ = stop.signalled() => Ok(()),
            error = crash(&server) => Err(error.into()),
        };
        drop(scrapes);
        server.shutdown().await;
        outcome
    }

    fn builder(&self) -> Builder {
        let bytes = |mib: u32| (mib as usize).saturating_mul(1 << 20);
        Server::builder()
            .bind(&self.public_addr)
            .shards(self.shards)
            .namespaces(&self.namespaces)
            .key_order(match self.key_sorting {
                Sorting::Hierarchical => KeyOrder::Hierarchical,
                Sorting::Natural => KeyOrder::Natural,
            })
            .notifications_enabled(self.notifications_enabled)
            .notifications_retention(self.notifications_retention_time)
            .maybe((!self.in_memory).then_some(&self.data_dir), Builder::data_dir)
            .maybe(self.cache_size_mb.map(bytes), Builder::cache_size)
            .maybe(self.request_memory_mb.map(bytes), Builder::request_memory)
    }

    fn tell_ignored_flags(&self) {
        let flags = [
            ("--wal-dir", self.wal_dir.is_some(), "the log is in the data directory"),
            ("--wal-retention-time", self.wal_retention_time.is_some(), "the log trims itself"),
            ("--wal-sync-data", self.wal_sync_data.is_some(), "every write to disk is synced"),
        ];
        for (flag, _, why) in flags.into_iter().filter(|(_, given, _)| *given) {
            tell("note", format_args!("{flag} has no effect on this server: {why}"));
        }
    }
}

/// Only a new start ends a crash. Other failures pass, or leave the readable data served.
async fn crash(server: &Server) -> oxeye_server::Error {
    loop {
        match server.failure().await {
            error if error.kind() == ErrorKind::Crashed => return error,
            _ => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

fn secure(mut builder: Builder, options: &Connection) -> Result<Builder> {
    let token = match options.token_source()? {
        (_, Some(file)) => Some(read_setting(file)?),
        (token, None) => token.map(Into::into),
    };
    // A pipe can be read only once.
    match options.identity_files()? {
        Some((chain, key)) if chain.is_file() && key.is_file() => {
            builder = builder.tls_files(chain, key)
        }
        Some((chain, key)) => builder = builder.tls(read_setting(chain)?, read_setting(key)?),
        None if options.tls_ca.is_some() => {
            return Err(wrong_usage("--tls-ca needs the server's own --tls-cert and --tls-key"));
        }
        None => {}
    }
    match &options.tls_ca {
        Some(file) if file.is_file() => builder = builder.tls_client_ca_file(file),
        Some(file) => builder = builder.tls_client_ca(read_setting(file)?),
        None => {}
    }
    Ok(builder.maybe(token.as_deref().map(str::trim), Builder::auth_token))
}

fn listen_address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()) {
        Some((host, _)) if !host.contains('/') && !host.ends_with(':') => Ok(text.into()),
        _ => Err("write host:port, like 127.0.0.1:6648 or [::1]:6648"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listening_address_has_a_port_and_no_scheme() {
        assert_eq!(listen_address(":80").unwrap(), ":80");
        assert_eq!(listen_address("[::1]:0").unwrap(), "[::1]:0");
        for text in ["localhost", "6648", "tls://a:1", "::1", "a:65536"] {
            assert!(listen_address(text).is_err(), "{text}");
        }
    }
}
