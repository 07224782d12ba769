//! The connections to every node, opened when a call needs one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use http::header::{AUTHORIZATION, CONTENT_TYPE, TE, USER_AGENT};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Request, Uri};
use oxeye_proto::latest;

use oxeye_proto::method::Method;

use tokio::time::sleep;

use super::address::parse_seeds;
use super::connection::{Connection, Slot};
use super::options::MAX_CONNECTIONS;
use super::token::Provided;
use super::{Address, Call, Options};
use crate::runtime::{Randomness, Tasks, Throttle, Worker, lock};
use crate::types::{Error, ErrorKind, Result};

/// How many nodes are remembered, with their health, before those out of use are dropped.
const UNUSED_NODES: usize = 256;

pub(crate) struct Pool {
    /// The addresses that the user gave.
    pub(crate) seeds: Vec<Address>,
    /// The namespace that those addresses name.
    pub(crate) namespace: Option<String>,
    pub(crate) randomness: Randomness,
    /// For warnings of failed calls.
    pub(crate) warnings: Throttle,
    pub(super) options: Options,
    pub(super) tasks: Tasks,
    provided: latest::Sender<Provided>,
    authority: Option<Arc<str>>,
    leaders: BTreeMap<Arc<str>, Address>,
    /// Whether every connection must use TLS.
    secure: bool,
    #[cfg(feature = "tls")]
    handshaker: std::sync::OnceLock<Result<super::tls::Handshaker>>,
    nodes: Mutex<BTreeMap<Address, Arc<Node>>>,
}

pub(super) struct Node {
    pub(super) address: Address,
    authority: Authority,
    connections: Mutex<Vec<Connection>>,
    dial: Mutex<Option<Dial>>,
    healthy: latest::Sender<bool>,
}

/// A dial that is under way, and then its outcome.
type Dial = latest::Receiver<Option<Result<Connection>>>;

impl Pool {
    pub(crate) fn new(options: Options, tasks: Tasks) -> Result<Self> {
        options.validate()?;
        let (mut seeds, namespace) = parse_seeds(&options.addresses)?;
        let secure = seeds.iter().any(|seed| seed.tls);
        #[cfg(feature = "tls")]
        let secure = secure || options.tls.is_some();
        seeds.iter_mut().for_each(|seed| seed.tls = secure);
        let leaders = (options.leaders.iter())
            .map(|(from, to)| Ok((Address::parse(from)?.name, Address::parse(to)?)))
            .collect::<Result<_>>()?;
        let pool = Self {
            seeds,
            namespace,
            randomness: Randomness::new(options.seed),
            warnings: Throttle::default(),
            provided: latest::Sender::default(),
            tasks,
            authority: options
                .authority
                .as_deref()
                .map(Address::parse)
                .transpose()?
                .map(|a| a.name),
            leaders,
            secure,
            #[cfg(feature = "tls")]
            handshaker: std::sync::OnceLock::new(),
            nodes: Mutex::default(),
            options,
        };
        if secure {
            pool.handshaker()?;
        }
        Ok(pool)
    }

    /// How to reach the leader that the assignments of the node `source`, or else a hint, call
    /// `advertised`.
    pub(crate) fn leader(&self, advertised: &str, source: Option<&Address>) -> Result<Address> {
        let mut leader = Address::parse(advertised).map_err(|e| Error::protocol(e.message()))?;
        if let Some(reachable) = self.leaders.get(&leader.name) {
            leader.target = reachable.target.clone();
            leader.tls |= reachable.tls;
        } else if let Some(source) = source.filter(|source| self.seeds.contains(source))
            && self.authority.as_ref() == Some(&leader.name)
        {
            // A standalone server advertises whatever authority it was called by. If that is the
            // name of another node of a cluster, the source will say so in a hint.
            return Ok(source.clone());
        }
        leader.tls |= self.secure;
        Ok(leader)
    }

    /// Starts a call without sending a message. On an error nothing has left.
    pub(crate) async fn open(
        self: &Arc<Self>,
        address: &Address,
        method: Method,
        mut headers: HeaderMap,
    ) -> Result<Call> {
        let node = self.node(address);
        let open = async {
            self.authorize(&mut headers).await?;
            let (mut connection, slot) = self.connection(&node).await?;
            let call = connection.open(node.request(method, headers), slot)?;
            Ok::<_, Error>(call.in_span(tracing::trace_span!("call", ?method, %address)))
        };
        open.await.map_err(|error| error.at(&address.target).turned_away(true))
    }

    /// Returns when the node passes a health check after failing. It dials meanwhile if it must.
    pub(crate) async fn recovery(self: &Arc<Self>, address: &Address) {
        let node = self.node(address);
        let mut healthy = node.healthy.subscribe();
        let _ = healthy.wait_for(|healthy| !healthy).await;
        let redial = async {
            loop {
                sleep(self.options.health_interval).await;
                let _ = self.connection(&node).await;
            }
        };
        tokio::select! {
            biased;
            _ = healthy.wait_for(|healthy| *healthy) => {}
            () = redial => {}
        }
    }

    /// Whether the last dial of the node, or its last health check, failed.
    pub(crate) fn is_down(&self, address: &Address) -> bool {
        lock(&self.nodes).get(address).is_some_and(|node| !node.is_healthy())
    }

    /// Why the tasks of these connections and their clients have died, if they have.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.tasks.failure()
    }

    /// The thread of a blocking client. An async one's tasks may need the very thread that would
    /// wait for them.
    pub(crate) fn worker(&self) -> Result<&Arc<Worker>> {
        self.tasks.check_process()?;
        self.options.worker.as_ref().ok_or_else(|| {
            let why = "only what comes from `connect_blocking` or `share_blocking` can block";
            Error::new(ErrorKind::WouldDeadlock, why)
        })
    }

    pub(crate) fn stop(&self) {
        self.tasks.stop.cancel();
    }

    pub(crate) async fn shut_down(&self) {
        self.tasks.shut_down().await;
    }

    pub(super) async fn authorize(&self, headers: &mut HeaderMap) -> Result<()> {
        if let Some(token) = &self.options.token {
            let header = token.header(&self.provided);
            let header = Box::pin(self.tasks.foreign("the token provider", header));
            headers.insert(AUTHORIZATION, header.await??);
        }
        Ok(())
    }

    fn node(&self, address: &Address) -> Arc<Node> {
        let mut nodes = lock(&self.nodes);
        if let Some(node) = nodes.get(address) {
            return node.clone();
        }
        // Only its connections' tasks and its callers hold a node, so these are out of use.
        if nodes.len() >= UNUSED_NODES {
            nodes.retain(|_, node| Arc::strong_count(node) > 1);
        }
        let authority = self.authority.as_ref().unwrap_or(&address.name);
        let node = Arc::new(Node {
            address: address.clone(),
            authority: authority.parse().expect("addresses are checked when they are parsed"),
            connections: Mutex::default(),
            dial: Mutex::default(),
            healthy: latest::Sender::new(true),
        });
        nodes.insert(address.clone(), node.clone());
        node
    }

    async fn connection(self: &Arc<Self>, node: &Arc<Node>) -> Result<(Connection, Slot)> {
        match node.reserve(self.options.per_node) {
            Some(found) => Ok(found),
            None => Box::pin(self.add_connection(node)).await,
        }
    }

    async fn add_connection(self: &Arc<Self>, node: &Arc<Node>) -> Result<(Connection, Slot)> {
        loop {
            let mut dial = self.dial(node)?;
            let outcome = dial.find(Option::clone).await;
            let connection = outcome.unwrap_or_else(|| Err(self.tasks.closed_error()))?;
            if let Some(found) = node.reserve(self.options.per_node) {
                return Ok(found);
            }
            // Unless other callers have filled it, another would be no better.
            if connection.calls() == 0 || connection.is_retired() {
                let slot = connection.reserve();
                return Ok((connection, slot));
            }
        }
    }

    /// Joins the node's dial, or starts one. It has a task of its own, so that it gets to its end
    /// also when it takes longer than any of its callers waits.
    fn dial(self: &Arc<Self>, node: &Arc<Node>) -> Result<Dial> {
        node.forget_retired();
        let mut running = lock(&node.dial);
        if let Some(dial) = &*running {
            return Ok(dial.clone());
        }
        if lock(&node.connections).len() >= MAX_CONNECTIONS {
            return Err(Error::unavailable(format_args!(
                "all {MAX_CONNECTIONS} connections to the node hold as many calls as it allows"
            )));
        }
        let (report, dial) = latest::channel(None);
        *running = Some(dial.clone());
        drop(running);
        let (pool, node) = (self.clone(), node.clone());
        self.tasks.spawn_abortable(async move {
            let outcome = super::dial::dial(&pool, &node).await;
            match &outcome {
                Ok(connection) => lock(&node.connections).push(connection.clone()),
                Err(_) => node.set_healthy(false),
            }
            *lock(&node.dial) = None;
            report.send_replace(Some(outcome));
        });
        Ok(dial)
    }

    #[cfg(feature = "tls")]
    pub(super) fn handshaker(&self) -> Result<&super::tls::Handshaker> {
        let build = || super::tls::Handshaker::new(&self.options.tls.clone().unwrap_or_default());
        self.handshaker.get_or_init(build).as_ref().map_err(Error::clone)
    }

    #[cfg(not(feature = "tls"))]
    pub(super) fn handshaker(&self) -> Result<NoTls> {
        Err(Error::config("the address needs TLS, and oxeye was built without its `tls` feature"))
    }
}

#[cfg(not(feature = "tls"))]
pub(super) enum NoTls {}

#[cfg(not(feature = "tls"))]
impl NoTls {
    pub(super) async fn secure(
        self,
        _: Box<dyn super::Io>,
        _: &Address,
    ) -> Result<Box<dyn super::Io>> {
        match self {}
    }
}

impl Node {
    /// A place on a connection, unless another connection should be opened for it. Older ones are
    /// preferred, so that those that were opened in a pinch fall idle.
    fn reserve(&self, spread: usize) -> Option<(Connection, Slot)> {
        let connections = lock(&self.connections);
        let usable = connections.iter().filter(|connection| !connection.is_retired());
        let best =
            usable.clone().filter(|c| c.has_room()).take(spread).min_by_key(|c| c.calls())?;
        (best.calls() == 0 || usable.count() >= spread).then(|| (best.clone(), best.reserve()))
    }

    /// Retires `connection` if it has no call, and `spread` older ones have room.
    pub(super) fn retire_if_spare(&self, connection: &Connection, spread: usize) -> bool {
        let connections = lock(&self.connections);
        let older = connections.iter().take_while(|other| !other.is_same(connection));
        let with_room = older.filter(|other| !other.is_retired() && other.has_room()).count();
        let is_spare = with_room >= spread && connection.calls() == 0;
        if is_spare {
            connection.retire();
        }
        is_spare
    }

    pub(super) fn forget_retired(&self) {
        // Dropping a connection's last handle wakes its task, so that happens after the lock.
        let _retired: Vec<_> = lock(&self.connections).extract_if(.., |c| c.is_retired()).collect();
    }

    pub(super) fn is_healthy(&self) -> bool {
        *self.healthy.borrow()
    }

    pub(super) fn set_healthy(&self, healthy: bool) {
        self.healthy.send_if_modified(|current| std::mem::replace(current, healthy) != healthy);
    }

    pub(super) fn request(&self, method: Method, mut headers: HeaderMap) -> Request<()> {
        const AGENT: &str = concat!("oxeye/", env!("CARGO_PKG_VERSION"));
        headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
        headers.insert(TE, const { HeaderValue::from_static("trailers") });
        headers.insert(USER_AGENT, const { HeaderValue::from_static(AGENT) });
        let mut uri = http::uri::Parts::default();
        uri.scheme = Some(if self.address.tls { Scheme::HTTPS } else { Scheme::HTTP });
        uri.authority = Some(self.authority.clone());
        uri.path_and_query = Some(PathAndQuery::from_static(method.path()));
        let mut request = Request::new(());
        *request.method_mut() = http::Method::POST;
        *request.uri_mut() = Uri::from_parts(uri).expect("it has all three parts");
        *request.headers_mut() = headers;
        request
    }
}
