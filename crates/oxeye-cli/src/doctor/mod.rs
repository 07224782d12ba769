//! `doctor`: it connects, reads and subscribes as any client would, and explains each failure.

mod advice;
mod dialler;
mod report;

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use oxeye::{Client, ErrorKind, Shard};
use tokio::net::TcpStream;

use self::advice::{Path, Step, diagnose};
use self::dialler::{Dial, Dialler};
use self::report::{Finding, Report};
use crate::logs;
use crate::options::Connection;
use crate::output::Output;

const TIMEOUT: Duration = Duration::from_secs(5);
const SHARDS_AT_ONCE: usize = 64;
const ROUND_TRIPS: usize = 3;
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(250);
/// Any key will do: it need not exist.
const PROBE_KEY: &str = "oxeye-doctor";

pub(crate) async fn run(options: &Connection, out: &mut Output) -> Result<()> {
    logs::hush();
    let mut report = Report::new(out);
    let (mut reached, namespace) = (None, namespace(options).await?);
    for address in addresses(&options.service_address) {
        let check = EndpointCheck::start(&address, &namespace, options, &mut report).await?;
        reached = reached.or(check);
    }
    if let Some(check) = reached {
        let outcome = check.check_shards(&mut report).await;
        check.client.close().await;
        outcome?;
    }
    report.finish()
}

/// The namespace that the options come to. A client that dials nothing checks them, and tells it.
async fn namespace(options: &Connection) -> Result<String> {
    let nowhere = |_| std::future::pending::<std::io::Result<TcpStream>>();
    let client = options.builder()?.connector(nowhere).lazy().connect().await?;
    Ok(client.namespace().into())
}

/// Each address of the list, in a form that stands alone.
fn addresses(list: &str) -> impl Iterator<Item = String> {
    let is_oxia = list.trim().to_ascii_lowercase().starts_with("oxia://");
    list.split(',').map(str::trim).map(move |address| match address.contains("://") {
        false if is_oxia => format!("oxia://{address}"),
        _ => address.into(),
    })
}

/// A connection through one of the given addresses.
struct EndpointCheck {
    client: Client,
    dialler: Dialler,
    path: Path,
}

impl EndpointCheck {
    /// Checks the steps up to the assignments.
    async fn start(
        address: &str,
        namespace: &str,
        options: &Connection,
        report: &mut Report<'_>,
    ) -> Result<Option<Self>> {
        let time_limit = options.request_timeout.unwrap_or(TIMEOUT);
        let dialler = Dialler::default();
        let connector = dialler.clone();
        let connected = (options.builder_for(address)?)
            .namespace(namespace)
            .request_timeout(time_limit)
            // Shorter, so that a silent peer is told from a silent call.
            .connect_timeout(options.connect_timeout.unwrap_or(time_limit.mul_f64(0.8)))
            .connector(move |target| connector.clone().dial(target))
            .connect()
            .await;
        let scheme = address.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        let path = Path {
            target: dialler.first_target().unwrap_or_else(|| address.into()),
            is_leader: false,
            tls: options.tls()?.is_some()
                || matches!(scheme.as_deref(), Some("tls" | "https" | "grpcs")),
            token: options.token()?.is_some(),
            authority: options.authority.clone(),
            namespace: namespace.into(),
        };
        let dial = dialler.last(&path.target);
        let fault = match &connected {
            Err(error) if error.kind() == ErrorKind::InvalidConfig => {
                return Err(error.clone().into());
            }
            Err(error) => Some(diagnose(error, dial.as_ref(), &path, Step::Assignments)),
            Ok(_) => None,
        };
        let failed = fault.as_ref().map_or(Step::Assignments, |fault| fault.step);
        for finding in passed(dial, &path).into_iter().filter(|finding| finding.step < failed) {
            report.add(finding)?;
        }
        fault.map_or(Ok(()), |fault| report.add(fault))?;
        Ok(connected.ok().map(|client| Self { client, dialler, path }))
    }

    async fn check_shards(&self, report: &mut Report<'_>) -> Result<()> {
        let shards = self.client.shards();
        report.add(assignments(&shards, &self.path.namespace))?;
        let mut checks =
            stream::iter(&shards).map(|shard| self.check(shard)).buffered(SHARDS_AT_ONCE);
        while let Some(findings) = checks.next().await {
            findings.into_iter().try_for_each(|finding| report.add(finding))?;
        }
        Ok(())
    }

    async fn check(&self, shard: &Shard) -> Vec<Finding> {
        let Some(leader) = &shard.leader else {
            let fix = "try again in a few seconds; if it stays so, see whether the coordinator and \
                       most of the shard's replicas are running";
            return vec![Finding::failure(Step::Leader, "it has no leader", fix).on(shard.id)];
        };
        let explain = |error: oxeye::Error, step| {
            let target = error.address().unwrap_or(leader).to_owned();
            let dial = self.dialler.last(&target);
            let path = Path { target, is_leader: true, ..self.path.clone() };
            Finding { step, ..diagnose(&error, dial.as_ref(), &path, step) }
        };
        let findings = match self.round_trip(shard).await {
            Err(error) => vec![explain(error, Step::Leader)],
            Ok(time) => {
                let subscription = self.subscribe(shard).await;
                vec![
                    answered(leader, time),
                    subscription.unwrap_or_else(|error| explain(error, Step::Subscription)),
                ]
            }
        };
        findings.into_iter().map(|finding| finding.on(shard.id)).collect()
    }

    /// The best of a few, since the first one may have to connect.
    async fn round_trip(&self, shard: &Shard) -> oxeye::Result<Duration> {
        let mut best = Duration::MAX;
        for _ in 0..ROUND_TRIPS {
            let start = Instant::now();
            self.client.get(PROBE_KEY).shard(shard.id).without_value().await?;
            best = best.min(start.elapsed());
        }
        Ok(best)
    }

    async fn subscribe(&self, shard: &Shard) -> oxeye::Result<Finding> {
        // A subscription names one shard by a partition key. A shard too narrow to find one for
        // is checked along with all the others.
        let subscription = match (0..1 << 20).map(u32::to_be_bytes).find(|key| shard.owns(key)) {
            Some(key) => self.client.notifications().partition_key(key),
            None => self.client.notifications(),
        };
        let events = subscription.await?;
        let is_unchecked = events.status().shards.values().any(|health| health.unchecked);
        events.close().await;
        Ok(match is_unchecked {
            false => Finding::ok(Step::Subscription, "it opens, and its position can be checked"),
            true => Finding::warning(
                Step::Subscription,
                "it opens, but the server's internal keys are withheld: gaps are more frequent, and \
                 reads of indexes fail",
                "let this client read the keys under __oxia/",
            ),
        })
    }
}

/// What is true of each step before the assignments, if it has not failed.
fn passed(dial: Option<Dial>, path: &Path) -> Vec<Finding> {
    let (addresses, connection) = match dial {
        Some(Dial::Connected { addresses, peer, time }) => (addresses, Some((peer, time))),
        Some(Dial::Connecting(addresses) | Dial::Unreachable(addresses, _)) => (addresses, None),
        _ => return Vec::new(),
    };
    let addresses: Vec<_> = addresses.iter().map(|address| address.ip().to_string()).collect();
    let name = Finding::ok(Step::Name, format!("{} is at {}", path.target, addresses.join(", ")));
    let Some((peer, time)) = connection else { return vec![name] };
    let token = match path.token {
        true if !path.tls && !peer.ip().is_loopback() => Finding::warning(
            Step::Token,
            "not refused, but it crosses the network in the clear",
            "turn TLS on at the server, and put tls:// before the address",
        ),
        true => Finding::ok(Step::Token, "not refused"),
        false => Finding::ok(Step::Token, "none is needed"),
    };
    vec![
        name,
        Finding::ok(Step::Connection, format!("reached {peer} in {}", millis(time))),
        Finding::ok(Step::Tls, if path.tls { "the certificate is trusted" } else { "not used" }),
        token,
        Finding::ok(Step::Authority, format!("{} is accepted", path.authority())),
    ]
}

fn assignments(shards: &[Shard], namespace: &str) -> Finding {
    let width = |shard: &Shard| u64::from(shard.hashes.end() - shard.hashes.start()) + 1;
    let plural = if shards.len() == 1 { "" } else { "s" };
    let found = format!("the namespace {namespace:?} has {} shard{plural}", shards.len());
    if shards.iter().map(width).sum::<u64>() == 1 << 32 {
        return Finding::ok(Step::Assignments, found);
    }
    let fix = "if no split is under way, see the coordinator's log";
    Finding::failure(Step::Assignments, format!("{found}, but some keys belong to none"), fix)
}

fn answered(leader: &str, time: Duration) -> Finding {
    let found = format!("{leader} answers in {}", millis(time));
    if time < SLOW_ROUND_TRIP {
        return Finding::ok(Step::Leader, found);
    }
    Finding::warning(
        Step::Leader,
        found,
        "that is slow: look at the node's load and at the path to it",
    )
}

fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}
