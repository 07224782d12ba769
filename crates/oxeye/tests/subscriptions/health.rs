//! Health can be read and awaited.

use oxeye::State;
use oxeye_testkit::{Cut, Method, run, simulate};
use tokio::time::Instant;

use crate::scene::{Case, Scene, by_age};
use crate::support::{Stage, builder, seconds};
use crate::waits::{round_trip, until, until_state, within};

#[test]
fn a_frozen_server_shows_as_an_outage_with_its_start_and_cause_and_then_recovery() {
    run(async |network| {
        let mut stage = Stage::start(&network, 3).await;
        let client = builder(&network, stage.server.address()).connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        let (mut status, frozen_at) = (events.watch_status(), Some(Instant::now().into_std()));
        stage.server.freeze().unwrap();
        within(seconds(30), "frozen, unhealthy", until_state(&mut status, State::Unhealthy)).await;
        assert!(!events.status().is_healthy());
        for (shard, health) in events.status().shards {
            assert!(health.confirmed_at <= frozen_at && frozen_at < health.troubled_since);
            assert_eq!(health.last_error.unwrap().shard(), Some(shard));
        }
        stage.server.thaw().unwrap();
        within(seconds(10), "thawed, live", until_state(&mut status, State::Live)).await;
        let shards = events.status().shards;
        assert!(shards.values().all(|h| h.troubled_since.is_none() && h.last_error.is_some()));
        round_trip(&client, &mut events, "/a").await;
    });
}

#[test]
fn a_path_that_no_retry_repairs_is_unhealthy_within_thirty_seconds() {
    for case in Case::all() {
        simulate(0, async |network| {
            let mut scene = Scene::start(&network, case, |builder| builder).await;
            let muted = scene.stage.proxy.calls(Method::ALL).mute();
            let is_unhealthy = || scene.health().iter().all(|h| h.state == State::Unhealthy);
            within(seconds(30), &format!("{case:?}"), until("unhealthy", is_unhealthy)).await;
            muted.lift();
            within(seconds(10), "caught up", scene.round_trip()).await;
        });
    }
}

#[test]
fn the_status_counts_renewals_and_follows_offsets_without_waking_watchers() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = by_age(stage.builder()).connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        let (mut status, opened) = (events.watch_status(), events.status().shards[&0].clone());
        assert_eq!((opened.state, opened.offset), (State::Live, Some(-1)));
        round_trip(&client, &mut events, "/a").await;
        assert!(tokio::time::timeout(seconds(10), status.changed()).await.is_err());
        let health = &status.current().shards[&0];
        assert!(health.offset == Some(0) && (5..=10).contains(&health.renewals), "{health:?}");
        assert!(health.confirmed_at > opened.confirmed_at && health.last_error.is_none());

        stage.proxy.open_calls(Method::GetNotifications).cut(Cut::Reset);
        for state in [State::Recovering, State::Live] {
            let changed = status.changed().await.unwrap();
            assert!(changed.shards[&0].state == state && changed.is_healthy());
        }
        drop(events);
        assert!(status.changed().await.unwrap().closed && status.changed().await.is_none());
    });
}
