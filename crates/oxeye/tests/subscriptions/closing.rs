//! Closing cancels calls in every state, and waits for callbacks.

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use oxeye::{Client, ErrorKind, Listener};
use oxeye_testkit::{Cut, End, Method, run};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use crate::scene::{Case, Kind, SHARDS, Scene, Subscription, change};
use crate::support::{Logs, Stage, millis, seconds};
use crate::waits::{
    a_while, expect_key, expect_nothing, full_size, shut_out, slack, until, within,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    CloseSubscription,
    DropSubscription,
    CloseClient,
    DropEverything,
    CloseSharingClient,
}

/// Brings each case into a state with `prepare`, and then closes it in each way.
fn closes_cleanly(prepare: impl AsyncFn(&mut Scene)) {
    use Way::*;
    for case in Case::all() {
        let ways =
            [CloseClient, DropEverything, CloseSharingClient, CloseSubscription, DropSubscription];
        // The assignments call belongs to the client.
        for way in ways.into_iter().take(if case.kind == Kind::Assignments { 3 } else { 5 }) {
            println!("{case:?} {way:?}");
            run(async |network| {
                let stage = Stage::start(&network, SHARDS).await;
                let shared = (way == CloseSharingClient).then(|| stage.builder().share().unwrap());
                let builder = shared.as_ref().map_or(stage.builder(), |shared| shared.client());
                let mut scene = Scene::on(stage, builder.connect().await.unwrap(), case).await;
                prepare(&mut scene).await;
                close(scene, way).await;
            });
        }
    }
}

async fn close(scene: Scene, way: Way) {
    let (open, logs) = (scene.open_calls(), Logs::capture());
    let Scene { case, stage, writer, client, mut subscription } = scene;
    let (mut heard, was_open) = (subscription.heard.take(), open.log());
    let attempts = stage.proxy.new_calls(case.method());
    let (mut client, mut subscription) = (Some(client), Some(subscription));
    let closing = async {
        match way {
            Way::CloseSubscription => subscription.as_ref().unwrap().close().await,
            Way::DropSubscription => subscription = None,
            Way::CloseClient | Way::CloseSharingClient => client.as_ref().unwrap().close().await,
            Way::DropEverything => (client, subscription) = (None, None),
        }
        while heard.as_mut().is_some_and(|heard| heard.try_recv().is_ok()) {}
        stage.proxy.thaw();
        open.wait_for(0).await;
    };
    within(slack(&stage.network), "closed and cancelled", closing).await;

    stage.proxy.lift_all();
    change(&stage, &writer, case.kind).await;
    sleep(a_while(&stage.network)).await;
    assert_eq!((attempts.count(), logs.warnings()), (0, vec![]));
    let mut calls = stage.proxy.calls(case.method()).log();
    calls.retain(|call| {
        was_open.iter().any(|it| (it.started, it.shard) == (call.started, call.shard))
    });
    assert!(calls.iter().all(|call| call.end == Some(End::Cancelled)), "{calls:#?}");
    match (&mut heard, &mut subscription) {
        (Some(heard), _) => assert_eq!(heard.recv().await, None),
        (None, Some(stream)) => assert_eq!(stream.next().await, None),
        (None, None) => {}
    }
    if matches!(way, Way::CloseClient | Way::DropEverything) {
        stage.proxy.wait_for_connections(0).await;
    }
}

#[test]
fn closing_cancels_a_new_idle_call() {
    closes_cleanly(async |_| {});
}

#[test]
fn closing_cancels_a_resumed_idle_call() {
    closes_cleanly(async |scene| scene.resume().await);
}

#[test]
fn closing_cancels_a_call_that_waits_for_headers() {
    closes_cleanly(async |scene| {
        let muted = scene.new_calls().mute();
        scene.open_calls().cut(Cut::Reset);
        muted.wait_for(scene.case.width()).await;
    });
}

#[test]
fn closing_drops_what_is_being_delivered() {
    closes_cleanly(async |scene| {
        for _ in 0..5 {
            change(&scene.stage, &scene.writer, scene.case.kind).await;
        }
        sleep(millis(20)).await;
    });
}

#[test]
fn closing_ends_a_backoff() {
    closes_cleanly(async |scene| {
        shut_out(&scene.stage.proxy, scene.case.method());
        // The third wait is long enough for every shard to be in it at once.
        until("it backs off", || scene.health().iter().all(|health| health.failures >= 3)).await;
    });
}

#[test]
fn closing_ends_an_attempt_to_connect() {
    closes_cleanly(async |scene| {
        let proxy = &scene.stage.proxy;
        proxy.close_connections();
        proxy.freeze();
        until("it dials", || proxy.accepted_connections() == 2).await;
    });
}

#[test]
fn dropping_or_closing_while_a_subscription_opens_cancels_its_calls() {
    for case in Case::all().filter(|case| case.kind != Kind::Assignments && !case.callback) {
        run(async |network| {
            let stage = Stage::start(&network, SHARDS).await;
            let (client, logs) = (stage.client().await, Logs::capture());
            let open = stage.proxy.open_calls(case.method());
            stage.proxy.new_calls(case.method()).mute();
            stage.proxy.new_calls(Method::Read).internal_keys(false).mute();
            tokio::select! {
                _ = Subscription::open(&client, case) => panic!("nothing was answered"),
                () = open.wait_for(case.width()) => {}
            }
            within(slack(&network), "dropped", open.wait_for(0)).await;

            let close = async {
                open.wait_for(case.width()).await;
                client.close().await;
            };
            let (opened, ()) = tokio::join!(Subscription::open(&client, case), close);
            assert_eq!(opened.err().unwrap().kind(), ErrorKind::Closed);
            stage.proxy.wait_for_connections(0).await;
            let calls = stage.proxy.calls(case.method()).log();
            assert!(calls.iter().all(|call| call.end == Some(End::Cancelled)), "{calls:#?}");
            assert_eq!((calls.len(), logs.warnings()), (2 * case.width(), vec![]));
            let late = Subscription::open(&client, case).await;
            assert_eq!(late.err().unwrap().kind(), ErrorKind::Closed);
        });
    }
}

#[test]
fn many_dropped_subscriptions_leave_no_call_and_no_task() {
    run(async |network| {
        let stage = Stage::start(&network, SHARDS).await;
        let (client, logs) = (stage.client().await, Logs::capture());
        let tasks = || Handle::current().metrics().num_alive_tasks();
        sleep(millis(100)).await;
        let baseline = tasks();
        for case in Case::all().cycle().take(if full_size() { 1000 } else { 60 }) {
            drop(Subscription::open(&client, case).await.unwrap());
        }
        let calls = [Method::GetNotifications, Method::GetSequenceUpdates];
        stage.proxy.open_calls(calls).wait_for(0).await;
        until("the tasks have ended", || tasks() <= baseline).await;
        assert_eq!((stage.proxy.accepted_connections(), logs.warnings()), (1, vec![]));
    });
}

#[test]
fn a_subscription_keeps_its_client_alive() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let mut events = stage.client().await.notifications().await.unwrap();
        expect_nothing(&mut events, a_while(&network)).await;
        stage.direct().await.put("/a", "").await.unwrap();
        expect_key(&mut events, "/a").await;
    });
}

type Close = Arc<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

/// Runs `callback` for the items of `kind`, makes sure that there is one, and gives the way to close.
async fn listen<Fut: Future<Output = ()> + Send>(
    client: &Client,
    kind: Kind,
    mut callback: impl FnMut() -> Fut + Send + 'static,
) -> Close {
    fn closer<S: 'static>(listener: Listener<S>) -> Close {
        Arc::new(move || {
            let listener = listener.clone();
            Box::pin(async move { listener.close().await })
        })
    }
    client.put("/queue", "").partition_key("queue").sequence([1]).await.unwrap();
    match kind {
        Kind::Assignments => closer(client.shard_updates().listen(move |_| callback())),
        Kind::Sequence => {
            let updates = client.sequence_updates("/queue", "queue").await.unwrap();
            closer(updates.listen(move |_| callback()))
        }
        Kind::Notifications => {
            let events = client.notifications().await.unwrap();
            client.put("/a", "").await.unwrap();
            closer(events.listen(move |_| callback()))
        }
    }
}

fn client_closer(client: &Client) -> Close {
    let client = client.clone();
    Arc::new(move || {
        let client = client.clone();
        Box::pin(async move { client.close().await })
    })
}

/// Runs `test` for each kind, once to close the listener and once to close its whole client.
fn each_closer(test: impl AsyncFn(&Stage, Client, Kind, bool)) {
    for Case { kind, callback: whole_client } in Case::all() {
        println!("{kind:?}, whole client: {whole_client}");
        run(async |network| {
            let stage = Stage::start(&network, SHARDS).await;
            test(&stage, stage.client().await, kind, whole_client).await;
            let calls = [Method::GetNotifications, Method::GetSequenceUpdates];
            stage.proxy.open_calls(calls).wait_for(0).await;
        });
    }
}

#[test]
fn closing_from_inside_the_callback_completes() {
    each_closer(async |stage, client, kind, whole_client| {
        let (slot, (done, mut closed)) = (Arc::new(OnceLock::<Close>::new()), mpsc::channel(8));
        let own = slot.clone();
        let close = listen(&client, kind, move || {
            let (close, done) = (own.get().unwrap().clone(), done.clone());
            async move {
                close().await;
                done.send(()).await.unwrap();
            }
        });
        let close = close.await;
        slot.get_or_init(|| if whole_client { client_closer(&client) } else { close.clone() });
        assert!(within(slack(&stage.network), "closed inside", closed.recv()).await.is_some());
        change(stage, &stage.direct().await, kind).await;
        assert_eq!(closed.recv().await, None);
    });
}

#[test]
fn closing_waits_for_a_callback_that_is_running() {
    each_closer(async |stage, client, kind, whole_client| {
        let (gate, (entered, mut inside)) = (Arc::new(Semaphore::new(0)), mpsc::channel(8));
        let own = gate.clone();
        let listener = listen(&client, kind, move || {
            let (gate, entered) = (own.clone(), entered.clone());
            async move {
                entered.send(()).await.unwrap();
                gate.acquire().await.unwrap().forget();
            }
        });
        let listener = listener.await;
        inside.recv().await;
        change(stage, &client, kind).await;
        let mut closing = if whole_client { client_closer(&client)() } else { listener() };
        assert!(timeout(a_while(&stage.network), &mut closing).await.is_err());
        gate.add_permits(1);
        within(slack(&stage.network), "closed after the callback", closing).await;
        assert_eq!(inside.recv().await, None);
    });
}

#[test]
fn the_position_after_closing_is_final_and_covers_just_what_was_handled() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let (entered, mut inside) = mpsc::unbounded_channel();
        let listener = client.notifications().await.unwrap().listen(move |_| {
            entered.send(()).unwrap();
            sleep(seconds(2))
        });
        let start = listener.cursor();
        client.put("/handled", "").await.unwrap();
        inside.recv().await;
        assert_eq!(listener.cursor(), start);
        client.put("/waiting", "").await.unwrap();
        listener.close().await;
        let cursor = listener.cursor();
        client.put("/later", "").await.unwrap();
        let mut resumed = client.notifications().resume(cursor.clone()).await.unwrap();
        expect_key(&mut resumed, "/waiting").await;
        expect_key(&mut resumed, "/later").await;
        assert_eq!(listener.cursor(), cursor);
    });
}

#[test]
fn two_callbacks_that_both_close_the_client_do_not_wait_for_each_other() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, both) = (stage.client().await, Arc::new(tokio::sync::Barrier::new(2)));
        let mut listeners = Vec::new();
        for _ in 0..2 {
            let (close, both) = (client_closer(&client), both.clone());
            listeners.push(client.shard_updates().listen(move |_| {
                let (close, both) = (close.clone(), both.clone());
                async move {
                    both.wait().await;
                    close().await;
                }
            }));
        }
        for listener in listeners {
            within(slack(&network), "closed", listener.closed()).await.unwrap();
        }
    });
}

#[test]
fn a_callback_that_panics_closes_its_subscription_and_no_other() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut other = client.notifications().await.unwrap();
        let listener = client
            .notifications()
            .await
            .unwrap()
            .listen(|_| async { std::panic::resume_unwind(Box::new(())) });
        let start = listener.cursor();
        client.put("/a", "").await.unwrap();
        assert!(listener.closed().await.unwrap_err().to_string().contains("panicked"));
        assert_eq!(listener.cursor(), start);
        expect_key(&mut other, "/a").await;
    });
}
