//! A real three-node Oxia cluster on loopback.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use oxeye_proto::messages::ShardAssignment;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::Network;
use crate::network::Port;
use crate::process::{self, POLL, Process, Signal, TIMEOUT};
use crate::raw::assignments_at;

const NODES: usize = 3;
/// The coordinator's place after the nodes.
const COORDINATOR: usize = NODES;

type Shards = BTreeMap<i64, ShardAssignment>;

/// The settings of a [`RealCluster`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RealClusterBuilder {
    binary: PathBuf,
    shards: usize,
    authorities: Vec<String>,
    arguments: Vec<String>,
    server_config: Option<String>,
    tls: bool,
}

/// Three data servers and a coordinator, with the namespace `default` in three replicas. Nodes are
/// numbered from 0. The coordinator also moves leaders by itself, so ask for the
/// [`leader`](Self::leader) before each fault. Dropping the cluster kills its processes.
#[derive(Debug)]
pub struct RealCluster {
    settings: RealClusterBuilder,
    members: Vec<Member>,
    directory: TempDir,
}

#[derive(Debug)]
struct Member {
    process: Option<Process>,
    paused: bool,
    public: Port,
    internal: Port,
    metrics: Port,
}

impl RealClusterBuilder {
    /// The number of shards, 2 by default.
    pub fn shards(self, shards: usize) -> Self {
        Self { shards, ..self }
    }

    /// Lets clients name `authority`, the `host:port` of a proxy.
    pub fn extra_authority(mut self, authority: &str) -> Self {
        self.authorities.push(authority.to_owned());
        self
    }

    /// Adds arguments to each `oxia server`.
    pub fn server_args(mut self, arguments: impl IntoIterator<Item: Into<String>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// The YAML that each server gets through `--sconfig`. For a control entry each second:
    /// `scheduler: {checksum: {interval: 1s}}`.
    pub fn server_config(self, yaml: &str) -> Self {
        Self { server_config: Some(yaml.to_owned()), ..self }
    }

    /// Says that the arguments put the client port under TLS. The kit cannot ask such nodes, so
    /// it goes by the coordinator, which is a little ahead of them.
    pub fn behind_tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Starts the cluster and waits until every shard has a leader.
    pub async fn start(self) -> io::Result<RealCluster> {
        let port = || Network::loopback().port("");
        let member = |_| {
            let (public, internal, metrics) = (port()?, port()?, port()?);
            Ok(Member { process: None, paused: false, public, internal, metrics })
        };
        let members = (0..=NODES).map(member).collect::<io::Result<_>>()?;
        let mut cluster = RealCluster { settings: self, members, directory: TempDir::new()? };
        cluster.write_config()?;
        for member in 0..=NODES {
            cluster.spawn(member).await?;
        }
        let shards = cluster.settings.shards;
        let elected = async |cluster: &RealCluster| {
            let planned = cluster.planned().await;
            (planned.values().filter(|shard| !shard.leader.is_empty()).count() == shards)
                .then_some(())
        };
        cluster.wait("the first elections", elected).await?;
        // The nodes turn down the coordinator's first assignments, and it waits up to 15 s to try
        // again. A new coordinator sends them at once.
        cluster.stop(COORDINATOR).await?;
        cluster.spawn(COORDINATOR).await?;
        for shard in cluster.shards().await?.into_keys() {
            cluster.leader(shard).await?;
        }
        Ok(cluster)
    }
}

impl RealCluster {
    /// The default settings. Panics without `OXIA_BIN`.
    pub fn builder() -> RealClusterBuilder {
        RealClusterBuilder {
            binary: super::needs("OXIA_BIN"),
            shards: 2,
            authorities: Vec::new(),
            arguments: Vec::new(),
            server_config: None,
            tls: false,
        }
    }

    /// The client address of each node.
    pub fn addresses(&self) -> Vec<String> {
        self.members[..NODES].iter().map(|node| node.public.address().to_owned()).collect()
    }

    /// The client address of the first node that is neither down nor paused.
    pub fn address(&self) -> &str {
        self.up().next().expect("a node is up").1
    }

    /// The assignments by shard, once the nodes that are up agree on them.
    pub async fn shards(&mut self) -> io::Result<Shards> {
        self.wait("the nodes to agree", Self::agreed).await
    }

    /// The node that leads `shard`. Waits until that is one that is up.
    pub async fn leader(&mut self, shard: i64) -> io::Result<usize> {
        let leader = async |cluster: &Self| {
            let leader = cluster.agreed().await?.remove(&shard)?.leader;
            cluster.up().find(|(_, address)| *address == leader).map(|(node, _)| node)
        };
        self.wait(&format!("a leader of shard {shard}"), leader).await
    }

    /// Splits `shard` in half, and gives the children once clients can see them.
    pub async fn split(&mut self, shard: i64) -> io::Result<(i64, i64)> {
        self.leader(shard).await?;
        let reply = self.admin(&["shard", "split", &format!("--shard={shard}")]).await?;
        let children = reply["LeftChildShardId"].as_i64().zip(reply["RightChildShardId"].as_i64());
        let (left, right) =
            children.ok_or_else(|| io::Error::other(format!("no split: {reply}")))?;
        let visible = async |cluster: &Self| {
            let shards = cluster.agreed().await?;
            (shards.contains_key(&left) && shards.contains_key(&right)).then_some((left, right))
        };
        self.wait(&format!("the split of shard {shard}"), visible).await
    }

    /// Crashes `node`. Its data stays.
    pub fn kill(&mut self, node: usize) {
        self.members[node].process = None;
    }

    /// Shuts `node` down cleanly and waits for it to exit.
    pub async fn stop(&mut self, node: usize) -> io::Result<()> {
        match self.members[node].process.take() {
            Some(process) => process.stop().await,
            None => Ok(()),
        }
    }

    /// Freezes `node`. Its connections stay open and silent.
    pub fn pause(&mut self, node: usize) -> io::Result<()> {
        self.signal(node, true)
    }

    /// Lets a paused node run again.
    pub fn resume(&mut self, node: usize) -> io::Result<()> {
        self.signal(node, false)
    }

    /// Starts `node` on its old ports and data, stopping it first if it runs. Waits until it
    /// serves clients, which the coordinator's backoff delays by about 10 s.
    pub async fn restart(&mut self, node: usize) -> io::Result<()> {
        self.stop(node).await?;
        self.spawn(node).await?;
        let serves = async |cluster: &Self| {
            let shards = cluster.view(cluster.members[node].public.address()).await;
            (!shards.is_empty()).then_some(())
        };
        self.wait(&format!("node {node} to serve"), serves).await
    }

    fn signal(&mut self, node: usize, paused: bool) -> io::Result<()> {
        let member = &mut self.members[node];
        let down = || io::Error::other(format!("node {node} is not running"));
        member.paused = paused;
        let signal = if paused { Signal::STOP } else { Signal::CONT };
        member.process.as_mut().ok_or_else(down)?.signal(signal)
    }

    fn write_config(&self) -> io::Result<()> {
        let servers = self.members[..NODES].iter().map(
            |node| json!({ "public": node.public.address(), "internal": node.internal.address() }),
        );
        let namespace = json!({
            "name": "default",
            "initialShardCount": self.settings.shards,
            "replicationFactor": NODES,
        });
        let config = json!({
            "namespaces": [namespace],
            "servers": servers.collect::<Vec<_>>(),
            "allowExtraAuthorities": self.settings.authorities,
        });
        if let Some(yaml) = &self.settings.server_config {
            fs::write(self.directory.path().join("server.yaml"), yaml)?;
        }
        fs::write(self.directory.path().join("cluster.yaml"), config.to_string())
    }

    /// Starts a node or the coordinator, and waits until it listens.
    async fn spawn(&mut self, index: usize) -> io::Result<()> {
        let (settings, member) = (&self.settings, &mut self.members[index]);
        let (name, command) = if index == COORDINATOR {
            let files = "--cconfig=cluster.yaml --file-clusters-status-path=state/status.yaml";
            ("coordinator".to_owned(), format!("coordinator --metadata=file {files}"))
        } else {
            let config = settings.server_config.as_ref().map_or("", |_| "--sconfig=server.yaml");
            let command = format!("server --data-dir={index}/db --wal-dir={index}/wal {config}");
            (format!("node-{index}"), command)
        };
        let [public, internal, metrics] =
            [&member.public, &member.internal, &member.metrics].map(Port::address);
        let extra = settings.arguments.iter().filter(|_| index != COORDINATOR);
        let arguments = (command.split_whitespace().chain(extra.map(String::as_str))).chain([
            "-p",
            public,
            "-i",
            internal,
            "-m",
            metrics,
            "--log-json",
        ]);
        let mut process =
            Process::spawn(&name, &settings.binary, arguments, self.directory.path())?;
        for address in [internal, public] {
            process.until(|| process::listens(address)).await?;
        }
        (member.process, member.paused) = (Some(process), false);
        Ok(())
    }

    fn up(&self) -> impl Iterator<Item = (usize, &str)> {
        let nodes = self.members[..NODES].iter().enumerate();
        nodes
            .filter(|(_, node)| node.process.is_some() && !node.paused)
            .map(|(index, node)| (index, node.public.address()))
    }

    async fn view(&self, address: &str) -> Shards {
        match self.settings.tls {
            true => self.planned().await,
            false => assignments_at(&Network::loopback(), address).await,
        }
    }

    async fn agreed(&self) -> Option<Shards> {
        let mut views = Vec::new();
        for (_, address) in self.up().collect::<Vec<_>>() {
            views.push(self.view(address).await);
        }
        views.dedup();
        views.pop().filter(|view| views.is_empty() && !view.is_empty())
    }

    /// The shards and their leaders as the coordinator has them, without hash ranges.
    async fn planned(&self) -> Shards {
        let reply =
            self.admin(&["namespace", "get", "default", "-ojson"]).await.unwrap_or_default();
        let shards = reply["namespace_status"]["shards"].as_object().into_iter().flatten();
        shards
            .filter_map(|(id, status)| {
                let leader = status["leader"]["public"].as_str().unwrap_or_default().to_owned();
                let shard = id.parse().ok()?;
                Some((shard, ShardAssignment { shard, leader, int32_hash_range: None }))
            })
            .collect()
    }

    async fn admin(&self, command: &[&str]) -> io::Result<Value> {
        let address = ["admin", "--admin-address", self.members[COORDINATOR].public.address()];
        let (binary, directory) = (&self.settings.binary, self.directory.path());
        let process = Process::spawn("admin", binary, address.iter().chain(command), directory)?;
        Ok(serde_json::from_str(&process.output().await?)?)
    }

    async fn wait<T>(
        &mut self,
        what: &str,
        outcome: impl AsyncFn(&Self) -> Option<T>,
    ) -> io::Result<T> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            if let Some(outcome) = outcome(self).await {
                return Ok(outcome);
            }
            for process in self.members.iter_mut().filter_map(|member| member.process.as_mut()) {
                process.check()?;
            }
            sleep(2 * POLL).await;
        }
        let late = format!("did not bring about {what}");
        let coordinator = self.members[COORDINATOR].process.as_ref();
        Err(coordinator.map_or_else(|| io::Error::other(late.clone()), |it| it.failure(&late)))
    }
}
