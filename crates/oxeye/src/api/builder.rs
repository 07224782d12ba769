//! The options of a client.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::api::{Client, SharedResources};
use crate::cluster::Resources;
use crate::runtime::{Config, Worker};
use crate::transport::{Io, Options, Token};
use crate::types::{Error, KeyOrder, Result};

/// Sets the options of a [`Client`]. Wrong ones are reported by [`connect`](Self::connect).
///
/// ```
/// use std::time::Duration;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let address = server.address().to_string();
/// let client = oxeye::Client::builder(address)
///     .request_timeout(Duration::from_secs(5))
///     .subscription_max_age(Duration::from_secs(120))
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    config: Config,
    options: Options,
    shared: Option<SharedResources>,
    /// The first option that was set although it belongs to `shared`.
    misplaced: Option<&'static str>,
    /// Whether [`namespace`](Self::namespace) was called.
    has_namespace: bool,
}

impl ClientBuilder {
    pub(crate) fn new(address: &str) -> Self {
        let options = Options { addresses: vec![address.into()], ..Options::default() };
        Self {
            config: Config::default(),
            options,
            shared: None,
            misplaced: None,
            has_namespace: false,
        }
    }

    pub(crate) fn on(shared: SharedResources, config: Config) -> Self {
        Self {
            config,
            options: Options::default(),
            shared: Some(shared),
            misplaced: None,
            has_namespace: false,
        }
    }

    /// Connects, and returns once the namespace's shards are known.
    ///
    /// It fails at once if every address is unreachable or the namespace is unknown, and waits up
    /// to the request timeout for a server that is still starting. See also [`lazy`](Self::lazy).
    pub async fn connect(mut self) -> Result<Client> {
        self.validate()?;
        if let Some(option) = self.misplaced {
            return Err(Error::config(format_args!(
                "`{option}` belongs to the shared resources: set it before `share`"
            )));
        }
        let resources = match &self.shared {
            Some(shared) => shared.resources().clone(),
            None => Resources::new(self.options, self.config.clone())?,
        };
        Client::open(resources, self.config).await
    }

    /// Makes connections that many clients can share. The other options become the defaults of
    /// those clients, and govern the shared assignment calls. Call it inside a tokio runtime, or
    /// give one with [`runtime`](Self::runtime).
    pub fn share(mut self) -> Result<SharedResources> {
        self.validate()?;
        if self.shared.is_some() {
            return Err(Error::config("this builder already uses shared resources"));
        }
        Resources::new(self.options, self.config).map(SharedResources::new)
    }

    /// Takes the namespace from the addresses, if they name one, and checks the client's options.
    fn validate(&mut self) -> Result<()> {
        let named = match &self.shared {
            Some(shared) => shared.resources().pool.namespace.clone(),
            None => self.options.namespace()?,
        };
        if let Some(named) = named {
            let given = &self.config.namespace;
            if self.has_namespace && *given != named {
                return Err(Error::config(format_args!(
                    "the address names the namespace {named:?}, but {given:?} was asked for"
                )));
            }
            self.config.namespace = named;
        }
        self.config.validate()
    }

    /// Gives the connections a thread of their own, unless they are shared and have one.
    pub(crate) fn with_worker(mut self) -> Result<(Self, Arc<Worker>)> {
        let worker = match &self.shared {
            Some(shared) => shared.resources().pool.worker()?.clone(),
            None => self.options.worker.insert(Worker::start()?).clone(),
        };
        self.options.runtime = Some(worker.runtime().clone());
        Ok((self, worker))
    }

    /// The namespace. The default is the one in an `oxia://` address, or else `default`. One that
    /// contradicts the address is an error.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        (self.config.namespace, self.has_namespace) = (namespace.into(), true);
        self
    }

    /// The name that this client's sessions and ephemeral records bear, of up to 1,024 bytes. The
    /// default is random.
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.config.identity = Some(identity.into());
        self
    }

    /// Makes [`connect`](Self::connect) return at once. Operations then wait for the server, each
    /// up to the request timeout. For a sidecar that may start late.
    pub fn lazy(mut self) -> Self {
        self.config.lazy = true;
        self
    }

    /// States the namespace's key order. The client finds it by reading an internal key, so this is
    /// needed only where that is forbidden. If the server shows another, what needs the order fails.
    pub fn key_order(mut self, order: KeyOrder) -> Self {
        self.config.key_order = Some(order);
        self
    }

    /// How long an operation may take, with its retries, once it has been queued. The default is
    /// 30 s. It also bounds each pause in a scan and the opening of a subscription, but never an
    /// open subscription.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.config.request_timeout = timeout;
        self
    }

    /// The shortest and the longest wait between an operation's attempts. The defaults are 50 ms
    /// and 2 s. No wait is longer than a tenth of the request timeout, or of the session timeout
    /// for a heartbeat, and a new leader ends it.
    pub fn retry_backoff(mut self, min: Duration, max: Duration) -> Self {
        self.config.retry_backoff = (min, max);
        self
    }

    /// How long ephemeral records outlive a client that has gone silent, from 2 s to 5 min. The
    /// default is 15 s.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.config.session_timeout = timeout;
        self
    }

    /// How often sessions are renewed: at most a third of their timeout, and a tenth by default.
    pub fn heartbeat_interval(mut self, interval: Duration) -> Self {
        self.config.heartbeat_interval = Some(interval);
        self
    }

    /// The longest that one call of a subscription lives. The default is 10 min; zero is refused.
    ///
    /// A subscription (shard assignments, notifications or sequence updates) is not a transport
    /// stream: it runs through many calls, and each is replaced, without a trace, at an age drawn
    /// from `[max / 2, max)`. Nor is this an inactivity timeout: busy calls are renewed too, and an
    /// idle subscription stays open for ever. Renewal bounds how long a proxy that has lost its
    /// upstream can keep a call silent.
    pub fn subscription_max_age(mut self, max: Duration) -> Self {
        self.config.max_age = Some(max);
        self
    }

    /// Lets each call of a subscription live until it fails or is found silent.
    ///
    /// A subscription is not a transport stream and has no inactivity timeout, so it still outlives
    /// its calls, however long it is idle.
    pub fn disable_subscription_max_age(mut self) -> Self {
        self.config.max_age = None;
        self
    }

    /// The longest that a subscription's call stays quiet before it is compared with the server's
    /// real position. Each wait is drawn from 60 to 100% of this. The default is 5 s, the least
    /// 10 ms.
    pub fn liveness_interval(mut self, interval: Duration) -> Self {
        self.config.liveness = Some(interval);
        self
    }

    /// Leaves finding a silent call to the maximum age and to the health checks. A position is
    /// still checked once when a call opens, so gaps are still reported.
    pub fn disable_liveness_checks(mut self) -> Self {
        self.config.liveness = None;
        self
    }

    /// How many bytes of events wait for a subscriber before it is paused, to resume later from
    /// where it stopped. The default is 4 MiB; two batches per shard may come on top.
    pub fn subscription_buffer_bytes(mut self, bytes: usize) -> Self {
        self.config.subscription_buffer = bytes;
        self
    }

    /// The most operations in one batch, up to 100,000. The default is 1,000.
    pub fn max_batch_operations(mut self, operations: usize) -> Self {
        self.config.batch_operations = operations;
        self
    }

    /// The most bytes of keys and values in one batch, up to 32 MiB. The default is 128 KiB. A
    /// larger operation travels alone.
    pub fn max_batch_bytes(mut self, bytes: usize) -> Self {
        self.config.batch_bytes = bytes;
        self
    }

    /// How many write batches per shard may be unanswered, up to 1,024. The default is 4.
    pub fn write_batches_in_flight(mut self, batches: usize) -> Self {
        self.config.write_window = batches;
        self
    }

    /// How many read batches per shard may be unanswered, up to 1,024. The default is 4.
    pub fn read_batches_in_flight(mut self, batches: usize) -> Self {
        self.config.read_window = batches;
        self
    }

    /// How many bytes of unanswered writes, and as many of gets, the client holds before callers
    /// wait. The default is 128 MiB. Each operation counts 256 bytes besides its key and value.
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.config.pending_bytes = bytes;
        self
    }

    /// Reports metrics to `provider`, such as `&*opentelemetry::global::meter_provider()`. By
    /// default nothing is measured. Needs the `otel` feature.
    #[cfg(feature = "otel")]
    pub fn meter_provider(
        mut self,
        provider: &(impl opentelemetry::metrics::MeterProvider + ?Sized),
    ) -> Self {
        let scope = opentelemetry::InstrumentationScope::builder("oxeye");
        let scope = scope.with_version(env!("CARGO_PKG_VERSION")).build();
        self.config.meter = Some(provider.meter_with_scope(scope));
        self
    }

    /// Keeps totals of the metrics for [`Client::metrics`], without OpenTelemetry.
    pub fn collect_metrics(mut self) -> Self {
        self.config.collects_metrics = true;
        self
    }
}

/// The options of the connections. On [`SharedResources`] they are set once, for all clients.
impl ClientBuilder {
    fn connections(mut self, option: &'static str, set: impl FnOnce(&mut Options)) -> Self {
        if self.shared.is_some() {
            self.misplaced.get_or_insert(option);
        }
        set(&mut self.options);
        self
    }

    /// Adds an address of the same cluster, to be tried when the ones before it fail.
    pub fn address(self, address: impl Into<String>) -> Self {
        self.connections("address", |options| options.addresses.push(address.into()))
    }

    /// Sends this `host:port` as every call's `:authority`, instead of the address dialled. A
    /// cluster refuses authorities that it does not know.
    pub fn authority(self, authority: impl Into<String>) -> Self {
        self.connections("authority", |options| options.authority = Some(authority.into()))
    }

    /// Reaches the leader that the cluster calls `advertised` at `reachable`, as through a
    /// forwarded port. Calls to it keep `advertised` as their authority and TLS name.
    pub fn map_leader(self, advertised: impl Into<String>, reachable: impl Into<String>) -> Self {
        let pair = (advertised.into(), reachable.into());
        self.connections("map_leader", |options| options.leaders.push(pair))
    }

    /// Uses TLS on every connection, whatever a server's assignments or hints say. An address that
    /// starts with `tls://` does the same with the system's roots.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: crate::Tls) -> Self {
        self.connections("tls", |options| options.tls = Some(tls))
    }

    /// Sends a bearer token with every call.
    pub fn token(self, token: Token) -> Self {
        self.connections("token", |options| options.token = Some(token))
    }

    /// How long connecting and the handshakes may take together. The default is 5 s. Resolving the
    /// name comes first and has 20 s of its own, or this if it is longer.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        self.connections("connect_timeout", |options| options.connect_timeout = timeout)
    }

    /// How often a connection is pinged, and how long the answer may take. The defaults are 10 s
    /// and 5 s. The wait starts anew whenever data moves, so a slow link is not taken for a dead
    /// one. Oxia hangs up on pings less than 5 s apart, so a shorter interval is refused.
    pub fn keepalive(self, interval: Duration, timeout: Duration) -> Self {
        self.connections("keepalive", |options| options.keepalive = (interval, timeout))
    }

    /// How often a connection's server is asked for its health, and how long it has to answer.
    /// After a miss the next two have half as long, and three in a row replace the connection. While
    /// data still moves on it, its open calls go on. The default is 5 s.
    pub fn health_check_interval(self, interval: Duration) -> Self {
        self.connections("health_check_interval", |options| options.health_interval = interval)
    }

    /// Over how many connections concurrent calls to one node are spread, up to 64. The default is
    /// one. More are opened anyway when those are full.
    pub fn connections_per_node(self, connections: usize) -> Self {
        self.connections("connections_per_node", |options| options.per_node = connections)
    }

    /// Opens connections with `connector` instead of TCP. It is given a `host:port`, anew for each
    /// attempt, and runs within the connect timeout. TLS, if any, runs on top.
    pub fn connector<F, Fut, S>(self, connector: F) -> Self
    where
        F: Fn(String) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        self.connections("connector", |options| {
            options.connector = Some(Arc::new(move |address| {
                let stream = connector(address);
                Box::pin(async { Ok(Box::new(stream.await?) as Box<dyn Io>) })
            }));
        })
    }

    /// Runs the client's tasks on this runtime, instead of the one in which it is made. The client
    /// can then be made and awaited on any thread and executor. A blocking client has its own.
    pub fn runtime(self, runtime: tokio::runtime::Handle) -> Self {
        self.connections("runtime", |options| options.runtime = Some(runtime))
    }

    /// Seeds all jitter and the default identity, so that a test can be replayed.
    pub fn random_seed(self, seed: u64) -> Self {
        self.connections("random_seed", |options| options.seed = Some(seed))
    }
}
