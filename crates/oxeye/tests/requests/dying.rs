//! Clients whose runtime has gone, or one of whose tasks has died.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll};

use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, TryStream, TryStreamExt};
use oxeye::{Client, ClientBuilder, Error, ErrorKind, Result, State, Token};
use oxeye_server::Server;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::common::{Remote, in_runtime};
use crate::support::seconds;

/// Something that a user waits for, by its name.
type Wait = (&'static str, LocalBoxFuture<'static, Result<()>>);

fn wait<T>(name: &'static str, future: impl IntoFuture<Output = Result<T>> + 'static) -> Wait {
    (name, async { future.await.map(drop) }.boxed_local())
}

/// Reads a stream to its end.
fn drain(name: &'static str, stream: impl TryStream<Error = Error> + 'static) -> Wait {
    wait(name, stream.try_for_each(|_| async { Ok(()) }))
}

/// Opens one of everything that lasts.
async fn open_everything(client: &Client) -> Vec<Wait> {
    for n in 0..12 {
        client.put(format!("/large/{n}"), vec![7; 1 << 20]).await.unwrap();
    }
    client.get("/a").await.unwrap();
    let (session, guard) =
        (client.session("/a").await.unwrap(), client.lock("/lock").await.unwrap());
    let mirror = client.mirror("/small/").await.unwrap();
    let listener = client.notifications().await.unwrap().listen(|_| async {});
    let registration = client.register("/member", "").await.unwrap();
    let mut queued = client.lock("/lock").into_future();
    assert!(timeout(seconds(1) / 10, &mut queued).await.is_err());
    vec![
        drain("a scan", client.range_scan().prefix("/large/").await.unwrap()),
        drain("notifications", client.notifications().await.unwrap()),
        drain("sequence updates", client.sequence_updates("/q", "q").await.unwrap()),
        drain("shard updates", client.shard_updates()),
        drain("session losses", client.session_losses()),
        drain("leaders", client.election("/election").observe().await.unwrap()),
        drain("a mirror's changes", mirror.changes().unwrap().1),
        wait("a mirror", async move { mirror.snapshot() }),
        wait("a listener", async move { listener.closed().await }),
        wait("a registration", async move {
            while registration.try_next().await?.is_some() {}
            Ok(())
        }),
        wait("a session", async move { Err::<(), _>(session.lost().await) }),
        wait("a guard", async move { Err::<(), _>(guard.lost().await) }),
        wait("a waiter for a lock", queued),
    ]
}

fn requests(client: &Client) -> Vec<Wait> {
    let (own, other) = (client.clone(), client.clone());
    vec![
        wait("a put", client.put("/a", "")),
        wait("an ephemeral put", client.put("/a", "").ephemeral()),
        wait("a range delete", client.delete_range("/a", "/b")),
        wait("a get", client.get("/a")),
        wait("a nearest get", client.get("/a").floor()),
        wait("a list", client.list()),
        wait("a new subscription", client.notifications()),
        wait("new sequence updates", client.sequence_updates("/q", "q")),
        wait("a new mirror", client.mirror("/small/")),
        wait("a new lock", client.lock("/other")),
        wait("a new registration", async move { other.register("/other", "").await }),
        wait("a new session", async move { own.session("/b").await }),
    ]
}

/// Opens everything on one runtime, lets `kill` loose, and waits for it all on another runtime.
fn expect_all_to_end<T>(
    options: impl FnOnce(ClientBuilder) -> ClientBuilder,
    kill: impl FnOnce(Runtime, &Client) -> T,
    cause: &str,
) {
    let server = Remote::start(Server::builder().shards(2));
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let client = runtime.block_on(options(server.builder()).connect()).unwrap();
    // The waits have their timers in the runtime that stays.
    let user = Builder::new_current_thread().enable_all().build().unwrap();
    let lasting = user.block_on(open_everything(&client));
    let _kept = kill(runtime, &client);
    user.block_on(async {
        let mut wrong = Vec::new();
        let mut check = async |waits: Vec<Wait>| {
            for (name, wait) in waits {
                match timeout(seconds(20), wait).await {
                    Ok(Err(error))
                        if error.kind() == ErrorKind::Closed
                            && error.to_string().contains(cause) => {}
                    outcome => wrong.push(format!("{name}: {outcome:?}")),
                }
            }
        };
        check(lasting).await;
        check(requests(&client)).await;
        assert!(wrong.is_empty(), "{wrong:#?}");
        timeout(seconds(20), client.close()).await.unwrap();
        assert!(client.is_closed() && client.assignments_health().state == State::Unhealthy);
    });
}

#[test]
fn everything_ends_once_the_runtime_has_gone() {
    expect_all_to_end(|builder| builder, |runtime, _| drop(runtime), "runtime");
}

#[test]
fn everything_ends_after_a_panic_in_the_token_provider() {
    let broken = Arc::new(AtomicBool::new(false));
    let seen = broken.clone();
    let token = Token::provider(move || {
        assert!(!seen.load(SeqCst), "the vault is sealed");
        async { io::Result::Ok("token".to_owned()) }
    });
    let kill = |runtime, _: &Client| (runtime, broken.store(true, SeqCst));
    expect_all_to_end(
        |builder| builder.token(token),
        kill,
        "the token provider panicked: the vault is sealed",
    );
}

/// A reader that panics once it is told to.
struct Fragile<R>(R, Arc<AtomicBool>);

impl<R: AsyncRead + Unpin> AsyncRead for Fragile<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        assert!(!self.1.load(SeqCst), "the tunnel has collapsed");
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

#[test]
fn everything_ends_after_a_panic_in_any_task() {
    let broken = Arc::new(AtomicBool::new(false));
    let seen = broken.clone();
    let connector = move |address| {
        let seen = seen.clone();
        async move {
            let (reader, writer) = TcpStream::connect(address).await?.into_split();
            Ok(tokio::io::join(Fragile(reader, seen), writer))
        }
    };
    let kill = |runtime, _: &Client| (runtime, broken.store(true, SeqCst));
    expect_all_to_end(|builder| builder.connector(connector), kill, "panicked");
}

#[test]
fn requests_that_wait_for_a_server_end_with_the_runtime() {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let nowhere = |_| std::future::pending::<io::Result<TcpStream>>();
    let shared =
        runtime.block_on(async { Client::builder("oxia.test").connector(nowhere).share() });
    let shared = shared.unwrap();
    let client = runtime.block_on(shared.client().lazy().connect()).unwrap();
    // The lanes of these two are never polled.
    let (put, get) = (client.put("/a", "").into_future(), client.get("/a").into_future());
    drop(runtime);
    in_runtime(async {
        for (name, wait) in
            [wait("put", put), wait("get", get), wait("connect", shared.client().connect())]
        {
            let error = timeout(seconds(20), wait).await.expect(name).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Closed && error.to_string().contains("runtime"),
                "{name}: {error}"
            );
        }
        shared.close().await;
    });
}

#[tokio::test]
async fn connecting_names_a_panic_in_the_connector() {
    let connector = |_| -> std::future::Ready<io::Result<TcpStream>> { panic!("no route") };
    let error = Client::builder("oxia.test").connector(connector).connect().await.unwrap_err();
    assert!(error.to_string().contains("the connector panicked: no route"), "{error}");
}
