//! The HTTP endpoint that Prometheus scrapes.

use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use oxeye_server::Metrics;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Few, since they take of the file descriptors that the server leaves to its data directory.
const MAX_SCRAPES: usize = 8;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait after a failed accept, as when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Runs until it is dropped, which ends its connections too.
pub(super) async fn serve(listener: TcpListener, metrics: Metrics) {
    let mut scrapes = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while scrapes.try_join_next().is_some() {}
        match accepted {
            Ok((socket, _)) if scrapes.len() < MAX_SCRAPES => {
                scrapes.spawn(timeout(SCRAPE_TIMEOUT, scrape(socket, metrics.clone())));
            }
            Ok(_) => {}
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn scrape(socket: TcpStream, metrics: Metrics) -> hyper::Result<()> {
    let answer = service_fn(|request: Request<Incoming>| {
        let (status, text) = match request.uri().path() {
            "/metrics" => (StatusCode::OK, metrics.to_string()),
            _ => (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".into()),
        };
        let response = Response::builder().status(status);
        std::future::ready(response.header(CONTENT_TYPE, "text/plain; version=0.0.4").body(text))
    });
    http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), answer).await
}
