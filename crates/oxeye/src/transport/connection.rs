//! One HTTP/2 connection, with the pings and health checks that decide when it is dead.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{Ping, PingPong};
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};
use oxeye_proto::frame;
use oxeye_proto::messages::{HealthCheckRequest, HealthCheckResponse, ServingStatus};
use oxeye_proto::method::Method;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::pool::{Node, Pool};
use super::traffic::Traffic;
use super::{Call, Io, failure};
use crate::types::{Error, ErrorKind, ErrorReason, Result};

/// How much of a response may be unread, per call.
const CALL_WINDOW: u32 = 2 << 20;
/// The most calls on a connection. The connection's window covers the windows of them all, so
/// scans that nobody reads can never hold up a heartbeat.
const MAX_CALLS: usize = 500;
const CONNECTION_WINDOW: u32 = 1 << 30;
const HEALTH_MISSES: u32 = 3;
/// How long the cancellations of a closing client have to leave.
const GOODBYE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Connection {
    sender: SendRequest<Bytes>,
    shared: Arc<Shared>,
}

struct Shared {
    address: Arc<str>,
    calls: AtomicUsize,
    /// Takes no new calls, as after a GOAWAY.
    retired: AtomicBool,
    /// Takes no new calls for now: its health checks go unanswered, while data still moves.
    congested: AtomicBool,
    established: Instant,
    traffic: Arc<Traffic>,
    /// Why the connection ended. Its calls only learn that it did.
    death: OnceLock<Error>,
    dead: CancellationToken,
}

/// A call's place on a connection.
pub(super) struct Slot(Arc<Shared>);

impl Slot {
    pub(super) fn traffic(&self) -> &Traffic {
        &self.0.traffic
    }

    pub(super) fn established(&self) -> Instant {
        self.0.established
    }

    /// Whether new calls go to another connection.
    pub(super) fn is_draining(&self) -> bool {
        self.0.retired.load(Relaxed) || self.0.congested.load(Relaxed)
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        let lost = error.is_transient() && error.refusal().is_none() && !error.was_turned_away();
        self.0.death.get().filter(|_| lost).cloned().unwrap_or(error).at(&self.0.address)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

impl Shared {
    fn end(&self, why: Error) {
        self.retired.store(true, Relaxed);
        let _ = self.death.set(why);
        self.dead.cancel();
    }
}

impl Connection {
    /// Returns once the peer has answered a ping, so its limit on calls is known.
    pub(super) async fn start(
        pool: &Arc<Pool>,
        node: &Arc<Node>,
        io: Box<dyn Io>,
        traffic: Arc<Traffic>,
    ) -> Result<Self> {
        // Frames keep their least size, 16 KiB: on a slow link, one holds up all other calls.
        let (sender, mut driver) = h2::client::Builder::new()
            .initial_window_size(CALL_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .enable_push(false)
            .handshake(io)
            .await
            .map_err(|error| failure::from_h2(&error))?;
        let mut pings = driver.ping_pong().expect("it is taken once");
        tokio::select! {
            biased;
            ended = &mut driver => return Err(not_http2(ended.err(), node.address.tls)),
            Ok(_) = pings.ping(Ping::opaque()) => {}
        }
        let shared = Arc::new(Shared {
            address: node.address.target.clone(),
            calls: AtomicUsize::new(0),
            retired: AtomicBool::new(false),
            congested: AtomicBool::new(false),
            established: Instant::now(),
            traffic,
            death: OnceLock::new(),
            dead: CancellationToken::new(),
        });
        let connection = Self { sender, shared: shared.clone() };
        pool.tasks.spawn(async move {
            tokio::select! {
                biased;
                ended = &mut driver => shared.end(match ended {
                    Ok(()) => Error::unavailable("the server closed the connection"),
                    Err(error) => failure::from_h2(&error),
                }),
                () = shared.dead.cancelled() => {}
            }
        });
        pool.tasks.spawn(connection.clone().watch(pool.clone(), node.clone(), pings));
        Ok(connection)
    }

    pub(super) fn is_retired(&self) -> bool {
        self.shared.retired.load(Relaxed)
    }

    pub(super) fn retire(&self) {
        self.shared.retired.store(true, Relaxed);
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    pub(super) fn calls(&self) -> usize {
        self.shared.calls.load(Relaxed)
    }

    /// Whether a new call would start at once, and still leave room for a health check.
    pub(super) fn has_room(&self) -> bool {
        let allowed = self.sender.current_max_send_streams().min(MAX_CALLS);
        self.calls() < allowed.saturating_sub(1).max(allowed.min(1))
            && !self.shared.congested.load(Relaxed)
    }

    pub(super) fn reserve(&self) -> Slot {
        self.shared.calls.fetch_add(1, Relaxed);
        Slot(self.shared.clone())
    }

    /// Starts a call. On an error nothing was sent.
    pub(super) fn open(&mut self, request: Request<()>, slot: Slot) -> Result<Call> {
        let authorization = request.headers().get(AUTHORIZATION).cloned();
        match self.sender.send_request(request, false) {
            Ok((response, request)) => Ok(Call::new(response, request, slot, authorization)),
            Err(error) => {
                self.retire();
                Err(slot.explain(failure::from_h2(&error)))
            }
        }
    }

    async fn watch(self, pool: Arc<Pool>, node: Arc<Node>, pings: PingPong) {
        let shared = self.shared.clone();
        let verdict = tokio::select! {
            biased;
            () = pool.tasks.stop.cancelled() => None,
            () = shared.dead.cancelled() => shared.death.get().cloned(),
            error = keep_alive(pings, &shared.traffic, pool.options.keepalive) => Some(error),
            verdict = self.check_health(&pool, &node) => verdict,
        };
        shared.retired.store(true, Relaxed);
        node.forget_retired();
        match verdict {
            Some(error) => {
                tracing::debug!(address = %node.address, %error, "a connection ended");
                node.set_healthy(false);
                shared.end(error);
            }
            // With its last handle gone, h2 sends the queued cancellations and then closes.
            None => {
                let _ = timeout(GOODBYE, shared.dead.cancelled()).await;
                shared.end(Error::closed());
            }
        }
    }

    /// A proxy answers pings itself. This asks the server behind it, until the connection is dead
    /// or, with `None`, no longer needed.
    async fn check_health(self, pool: &Pool, node: &Node) -> Option<Error> {
        let interval = pool.options.health_interval;
        let mut next = Instant::now() + if node.is_healthy() { interval } else { Duration::ZERO };
        let (mut misses, mut busy) = (0, Instant::now());
        loop {
            sleep_until(next).await;
            if node.retire_if_spare(&self, pool.options.per_node) {
                return None;
            }
            let (start, before) = (Instant::now(), self.shared.traffic.counts());
            next = start + interval;
            // A peer that allows one call, which is taken, cannot be asked.
            if self.calls() >= self.sender.current_max_send_streams() {
                continue;
            }
            // The checks that follow a miss only confirm it, while calls wait for the verdict.
            let due = if misses == 0 { next } else { start + interval / 2 };
            let answer = timeout_at(due, self.clone().answers_check(pool, node)).await.ok();
            if self.is_retired() {
                // The calls that are left may finish. Pings and their own checks watch over them.
                return std::future::pending().await;
            }
            let (now, counts, passed) =
                (Instant::now(), self.shared.traffic.counts(), answer == Some(true));
            misses = if passed { 0 } else { HEALTH_MISSES.min(misses + 1) };
            self.shared.congested.store(misses == HEALTH_MISSES, Relaxed);
            if passed || counts.data_moved_since(&before) {
                busy = now;
            }
            if answer.is_none() {
                next = due;
                // The check may be waiting behind data.
                if now <= busy + counts.upload_time() {
                    continue;
                }
            }
            node.set_healthy(passed);
            if misses == HEALTH_MISSES {
                let why = format_args!("the server missed {HEALTH_MISSES} health checks in a row");
                return Some(Error::unavailable(why));
            }
        }
    }

    async fn answers_check(mut self, pool: &Pool, node: &Node) -> bool {
        // Without a token the server refuses the check, which is an answer too.
        let mut headers = HeaderMap::new();
        let _ = timeout(pool.options.health_interval / 4, pool.authorize(&mut headers)).await;
        let request = node.request(Method::HealthCheck, headers);
        let Ok(mut call) = self.open(request, self.reserve()) else { return false };
        call.send(frame::encode(&HealthCheckRequest::default()), true);
        match call.only::<HealthCheckResponse>().await {
            Ok(reply) => reply.status == ServingStatus::Serving as i32,
            Err(error) => !error.is_transient(),
        }
    }
}

async fn keep_alive(
    mut pings: PingPong,
    traffic: &Traffic,
    (interval, time_limit): (Duration, Duration),
) -> Error {
    loop {
        sleep(interval).await;
        tokio::select! {
            biased;
            pong = pings.ping(Ping::opaque()) => if let Err(error) = pong {
                return failure::from_h2(&error);
            },
            () = traffic.silence(time_limit) => {
                return Error::unavailable(format_args!("no answer to a ping in {time_limit:?}"));
            }
        }
    }
}

fn not_http2(error: Option<h2::Error>, tls: bool) -> Error {
    let cause = error.map(|error| failure::from_h2(&error));
    let error = match cause.as_ref().map(Error::kind) {
        Some(ErrorKind::Tls) => {
            Error::new(ErrorKind::Tls, "the server refused the client certificate, or wants one")
        }
        _ if tls => Error::unavailable("the peer hung up; it may want a client certificate"),
        _ => Error::unavailable("the peer does not speak plain HTTP/2; it may want TLS"),
    };
    let reason = if tls { ErrorReason::ClientCertificate } else { ErrorReason::NotHttp2 };
    cause.into_iter().fold(error.with_reason(reason), Error::because)
}
