//! What a binding for another language needs: no runtime around it, shared references, and forks.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use futures_util::FutureExt;
use oxeye::blocking::{Pending, Wait};
use oxeye::request::{self, Comparison, Target};
use oxeye::{Changes, Control, ErrorKind, Record, Reply, Rows, Token};
use oxeye_server::Server;
use oxeye_testkit::{Method, simulate};
use pollster::block_on;
use tokio::time::sleep;

use crate::common::{Remote, fails, value};
use crate::support::{Stage, millis, seconds};

const _: fn() = || {
    fn shared<T: Send + Sync>() {}
    shared::<(Reply<Record>, Pending<Record>, Changes, Rows<Record>, Control)>();
};

#[test]
fn a_client_with_a_runtime_of_its_own_is_used_from_outside_any() {
    let (server, runtime) =
        (Remote::start(Server::builder().shards(2)), tokio::runtime::Runtime::new().unwrap());
    fails(block_on(server.builder().connect()), ErrorKind::InvalidConfig, "or be given one");
    block_on(async {
        let client = server.builder().runtime(runtime.handle().clone()).connect().await.unwrap();
        let mut events = client.notifications().prefix("/n").await.unwrap();
        let replies: Vec<_> = (0..100).map(|n| client.put("/n", n.to_string()).enqueue()).collect();
        for (n, reply) in replies.into_iter().enumerate().rev() {
            assert_eq!(reply.await.unwrap().version.modifications, n as i64);
        }
        assert_eq!(events.try_next().await.unwrap().unwrap().key().unwrap(), "/n");
        assert_eq!(client.get("/z").floor().await.unwrap().unwrap().value, "99");
        assert_eq!(client.list().collect().await.unwrap(), ["/n"]);
        assert_eq!(client.mirror("/n").await.unwrap().snapshot().unwrap().len(), 1);
        client.session("/s").await.unwrap().lease().await.unwrap().close();
        client.lock("a").await.unwrap().unlock().await.unwrap();
        client.try_lock("a").await.unwrap().unwrap().unlock().await.unwrap();
        client.register("/r", "").await.unwrap().deregister().await.unwrap();
        let election = client.election("e");
        let _lead = election.campaign("me").await.unwrap();
        assert!(election.observe().await.unwrap().try_next().await.unwrap().unwrap().is_some());
        client.close().await;
    });
}

#[test]
fn plain_requests_do_what_their_builders_do() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 3).await;
        let (client, target) = (stage.client().await, Target::PartitionKey("p".into()));
        let mut put = request::Put::new("/q", "job");
        (put.target, put.sequence) = (target.clone(), Some(vec![5]));
        put.indexes.push(("owner".into(), "bob".into()));
        let first = client.execute(put.clone()).await.unwrap().key;
        let second = client.execute(put).await.unwrap().key;
        assert_eq!(second, "/q-00000000000000000010");

        let mut get = request::Get::new(&second);
        (get.comparison, get.without_value) = (Comparison::Lower, true);
        let found = client.execute(get).await.unwrap().unwrap();
        assert_eq!((&found.key, found.value.len()), (&first, 0));

        let mut delete = request::Delete::new(&first);
        delete.target = target;
        assert!(client.execute(delete).await.unwrap());
        let mut scan = request::Scan::default();
        scan.index = Some("owner".into());
        assert_eq!(client.execute(request::List(scan.clone())).collect().await.unwrap(), [second]);
        client.execute(request::DeleteRange::new("/q", "/r")).await.unwrap();
        assert_eq!(client.execute(scan).collect().await.unwrap(), []);
    });
}

#[test]
fn everything_closes_through_a_shared_reference_and_again() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, other) = (stage.client().await, stage.direct().await);
        let guard = client.lock("a").await.unwrap();
        let lead = client.election("e").campaign("me").await.unwrap();
        let registration = client.register("/r", "v").await.unwrap();
        let (_, mut changes) = client.mirror("/").await.unwrap().changes().unwrap();
        // A close that is cancelled has begun all the same, and the next one waits for it.
        assert!(guard.close().now_or_never().is_none());
        for _ in 0..2 {
            guard.close().await.unwrap();
            lead.close().await.unwrap();
            registration.close().await.unwrap();
            changes.close();
            assert!(guard.is_lost() && lead.is_lost() && !registration.is_registered());
            other.try_lock("a").await.unwrap().unwrap().unlock().await.unwrap();
            assert_eq!(other.election("e").leader().await.unwrap(), None);
            assert_eq!(value(&other, "/r").await, "-");
        }
        assert_eq!(changes.try_next().await.unwrap(), None);

        let lease = client.session("/s").await.unwrap().lease().await.unwrap();
        lease.close();
        lease.close();
        sleep(seconds(1)).await;
        assert_eq!(stage.proxy.open_calls(Method::GetNotifications).count(), 0);
        let empty_writes = stage.proxy.calls(Method::Write).count();
        sleep(seconds(10)).await;
        assert_eq!(stage.proxy.calls(Method::Write).count(), empty_writes);
    });
}

#[test]
fn rows_that_are_closed_early_end_with_an_error() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let puts = (0..5000).map(|n| client.put(format!("/{n}"), "").enqueue());
        futures_util::future::try_join_all(puts).await.unwrap();
        let rows = client.list().await.unwrap();
        rows.close().await;
        rows.close().await;
        let rest = futures_util::TryStreamExt::try_collect::<Vec<_>>(rows).await;
        fails(rest, ErrorKind::Closed, "the scan is closed");
    });
}

#[test]
fn a_timed_wait_keeps_its_place_and_is_taken_up_again() {
    let server = Remote::start(Server::builder());
    let client = server.builder().connect_blocking().unwrap();
    let held = client.lock("a").wait().unwrap();
    let mut next = client.lock("a").into_future();
    while client.list().prefix("/oxeye/lock/").wait().unwrap().count() < 3 {
        assert!(client.block_on_timeout(&mut next, millis(10)).unwrap().is_none());
    }
    let token = held.token();
    drop(held);
    let won = client.block_on_timeout(&mut next, seconds(60)).unwrap().unwrap().unwrap();
    assert_eq!(won.token(), token + 2);
}

#[test]
fn a_provider_that_blocks_holds_up_no_call() {
    let server = Remote::start(Server::builder().auth_token("secret"));
    let (release, blocked) = mpsc::channel();
    // It answers, fails once, and then blocks.
    release.send(Ok("secret".into())).unwrap();
    release.send(Err("busy")).unwrap();
    let blocked = Mutex::new(blocked);
    let provider = move || blocked.try_lock().expect("one at a time").recv().unwrap_or(Err("gone"));
    let client = server.builder().token(Token::blocking_provider(provider));
    let client = client.session_timeout(seconds(2)).connect_blocking().unwrap();
    let guard = client.lock("a").wait().unwrap();
    let lost =
        client.block_on(async { tokio::time::timeout(Duration::from_secs(3), guard.lost()).await });
    assert!(lost.unwrap().is_err());
}

#[test]
fn metrics_come_as_plain_totals() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        assert_eq!(stage.client().await.metrics(), None);
        let client = stage.builder().collect_metrics().connect().await.unwrap();
        for _ in 0..3 {
            let _ = client.put("/a", "v").ephemeral().if_absent().await;
        }
        let metrics = client.metrics().unwrap();
        let find = |name, label, value| {
            let found = metrics.iter().find(|it| it.name == name && it.labels[label] == value);
            found.unwrap()
        };
        assert_eq!(find("oxeye.operation.duration", "outcome", "ok").count, Some(1));
        assert_eq!(find("oxeye.operation.duration", "outcome", "conflict").count, Some(2));
        let sessions = find("oxeye.sessions.open", "shard", "0");
        assert_eq!((sessions.sum, sessions.count), (1.0, None));
    });
}

/// Runs `child` in a forked process, and says whether it returned true.
#[cfg(unix)]
#[allow(unsafe_code, reason = "there is no safe way to fork")]
fn in_a_fork(child: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: The child never returns into the test harness, and an alarm ends it if it hangs.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(60);
                let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
                libc::_exit(i32::from(!passed.unwrap_or(false)))
            }
            pid => pid > 0 && libc::waitpid(pid, &mut status, 0) == pid && status == 0,
        }
    }
}

#[test]
#[cfg(unix)]
fn the_child_of_a_fork_gets_errors_and_leaves_its_parents_session_alone() {
    let server = Remote::start(Server::builder());
    let client = server.builder().connect_blocking().unwrap();
    let guard = client.lock("a").wait().unwrap();
    let mirror = client.mirror("/m").wait().unwrap();
    let mut events = client.block_on(client.notifications().prefix("/n")).unwrap().unwrap();
    let listener = client.shard_updates().listen(drop);
    assert!(in_a_fork(|| {
        let errors = [
            client.put("/a", "v").wait().err(),
            block_on(client.put("/a", "v").enqueue()).err(),
            block_on(client.get("/a")).err(),
            block_on(client.list()).err(),
            block_on(client.try_lock("b")).err(),
            block_on(events.try_next()).err(),
            mirror.get("/m").err(),
            mirror.status().failure,
            block_on(oxeye::Listener::closed(&listener)).err(),
            Some(block_on(guard.lost())),
            block_on(guard.close()).err(),
        ];
        block_on(oxeye::Client::close(&client));
        errors.iter().all(|it| it.as_ref().is_some_and(|it| it.message().contains("forked")))
            && client.is_closed()
    }));
    assert!(!guard.is_lost() && client.block_on(client.try_lock("a")).unwrap().unwrap().is_none());
}
