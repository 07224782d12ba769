//! What a server says when it cannot store writes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_server::{ErrorKind, Server};
use tempfile::TempDir;
use tonic::Code;

use crate::support::*;
use crate::wire::Wire;

/// A server on which `fault` takes the place of changes to one kind of file, while the flag is set.
async fn faulty(
    kind: &'static str,
    fault: fn() -> io::Result<()>,
) -> (Server, Wire, Arc<AtomicBool>, TempDir) {
    let (directory, flag) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
    let is_set = flag.clone();
    let builder = Server::builder().data_dir(directory.path()).cache_size(TINY_CACHE);
    let (server, wire) = start(builder.intercept_files(move |name, _| {
        let is_hit = name.starts_with(kind) && is_set.load(SeqCst) && !std::thread::panicking();
        if is_hit { fault() } else { Ok(()) }
    }))
    .await;
    wire.put(put("before", "1")).await;
    (server, wire, flag, directory)
}

async fn write_until_it_fails(wire: &Wire) -> tonic::Status {
    for key in 0..1000 {
        if let Err(status) = wire.write(&puts([put(key.to_string(), [0; 1000])])).await {
            return status;
        }
    }
    panic!("writes never failed");
}

#[tokio::test]
async fn while_writes_fail_it_is_not_serving_and_it_recovers_without_a_write() {
    for kind in ["log", "table"] {
        let (server, wire, is_failing, _directory) =
            faulty(kind, || Err(io::Error::other("broken"))).await;
        let mut watch = wire.start(Method::HealthWatch, &Empty {}).await.unwrap();
        let mut next = async || watch.message::<HealthCheckResponse>().await.status();
        assert_eq!(next().await, ServingStatus::Serving);
        is_failing.store(true, SeqCst);
        assert!(write_until_it_fails(&wire).await.message().ends_with("broken"));
        let failure = server.failure().await;
        assert!(failure.kind() == ErrorKind::Storage && failure.to_string().ends_with("broken"));
        assert_eq!([next().await, health(&wire).await], [ServingStatus::NotServing; 2]);
        assert_eq!(metric(&server, "oxeye_server_healthy"), 0);
        assert_eq!(wire.get(0, "before").await.value(), b"1");
        is_failing.store(false, SeqCst);
        assert_eq!(next().await, ServingStatus::Serving);
        wire.put(put("after", "")).await;
    }
}

#[tokio::test]
async fn a_thread_that_dies_ends_the_health_for_good_and_callers_get_an_error() {
    for kind in ["log", "table"] {
        let (server, wire, panics, directory) = faulty(kind, || panic!("a test's own panic")).await;
        panics.store(true, SeqCst);
        assert_eq!(write_until_it_fails(&wire).await.code(), Code::Internal);
        panics.store(false, SeqCst);
        assert_eq!(server.failure().await.kind(), ErrorKind::Crashed);
        assert_eq!(health(&wire).await, ServingStatus::NotServing);
        assert_eq!(wire.write(&puts([])).await.unwrap_err().code(), Code::Internal);
        server.shutdown().await;
        let (_server, wire) = start(Server::builder().data_dir(directory.path())).await;
        assert_eq!(wire.get(0, "before").await.value(), b"1");
    }
}
