//! Proxies with limits, slow links and connections that are sent away.

use futures_util::future::try_join_all;
use oxeye::{Client, ErrorKind};
use oxeye_testkit::{Cut, Method, run, simulate};
use tokio::time::{Instant, sleep};

use crate::common::{append, fails, value};
use crate::front::{Front, Rebuff};
use crate::support::{Stage, millis, seconds};

fn nginx() -> Front {
    Front { body_limit: Some(1 << 20), ..Front::default() }
}

/// Sends 6,000 values of 1 kB without waiting, and checks that they apply in their order.
async fn append_six_megabytes(client: &Client) {
    let mut replies = Vec::new();
    for _ in 0..6000 {
        replies.push(append(client, vec![7; 1000]).send().await.unwrap());
    }
    let puts = try_join_all(replies).await.unwrap();
    assert!(puts.is_sorted_by(|a, b| a.key < b.key));
    assert_eq!(puts[5999].key, "/q-00000000000000006000");
}

#[test]
fn no_write_fails_through_a_proxy_that_limits_what_one_call_sends() {
    for (batch_operations, batch_bytes) in [(1000, 128 << 10), (100_000, 32 << 20)] {
        run(async |network| {
            let stage = Stage::start(&network, 1).await;
            let builder = nginx().builder(&stage).max_batch_operations(batch_operations);
            append_six_megabytes(&builder.max_batch_bytes(batch_bytes).connect().await.unwrap())
                .await;
        });
    }
}

#[test]
fn a_write_that_the_proxy_refuses_says_so_and_fails_alone() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = nginx().builder(&stage).connect().await.unwrap();
        client.put("/first", "1").await.unwrap();
        let before = client.put("/before", vec![7; 900_000]).send().await.unwrap();
        let large = client.put("/large", vec![7; 2 << 20]).send().await.unwrap();
        let after = client.put("/after", vec![7; 900_000]).send().await.unwrap();
        assert!(
            !fails(large.await, ErrorKind::TooLarge, "client_max_body_size").may_have_applied()
        );
        tokio::try_join!(before, after).unwrap();
        assert_eq!(value(&client, "/large").await, "-");
    });
}

#[test]
fn without_a_proxy_one_stream_carries_all_writes() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        append_six_megabytes(&stage.client().await).await;
        assert_eq!(stage.proxy.calls(Method::WriteStream).count(), 1);
    });
}

#[test]
fn a_write_is_sent_again_only_if_the_peer_says_that_it_was_not_processed() {
    for rebuff in [Rebuff::RefusedStream, Rebuff::GoAwayBefore, Rebuff::GoAwayAfter] {
        simulate(0, async |network| {
            let (stage, front) = (Stage::start(&network, 1).await, Front::default());
            let client = front.builder(&stage).connect().await.unwrap();
            *front.rebuff.lock().unwrap() = Some(rebuff);
            let put = client.put("/a", "1").if_absent().await;
            assert_eq!(*front.rebuff.lock().unwrap(), None);
            if rebuff == Rebuff::GoAwayAfter {
                fails(put, ErrorKind::OutcomeUnknown, "");
            } else {
                assert_eq!(put.unwrap().version.modifications, 0, "{rebuff:?}");
            }
        });
    }
}

#[test]
fn writes_leave_a_connection_that_was_sent_away_before_it_is_cut() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/a", "1").await.unwrap();
        stage.proxy.go_away();
        sleep(seconds(6)).await;
        client.put("/a", "2").await.unwrap();
        let streams = stage.proxy.calls(Method::WriteStream).log();
        assert_eq!(streams.iter().map(|call| call.connection).collect::<Vec<_>>(), [0, 1]);
    });
}

#[test]
fn a_large_value_crosses_a_slow_link_in_both_directions() {
    // Pings and health checks fall at different moments of the transfer.
    let cases = [(150_000, 3_500_000, 30), (60_000, 3_500_000, 90), (10_000, 500_000, 90)];
    for ((rate, size, timeout), pause) in
        cases.into_iter().flat_map(|it| [0, 4, 9].map(|s| (it, s)))
    {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            // The slowest link has little room for queues, and the others have any amount.
            let front = Front { rate: Some(rate).filter(|&it| it > 10_000), ..Front::default() };
            let builder =
                if front.rate.is_some() { front.builder(&stage) } else { stage.builder() };
            let client = builder.request_timeout(seconds(timeout)).connect().await.unwrap();
            sleep(seconds(pause)).await;
            if front.rate.is_some() {
                client.put("/large", vec![7; size]).await.unwrap();
            } else {
                stage.direct().await.put("/large", vec![7; size]).await.unwrap();
                stage.proxy.limit_bandwidth(rate);
            }
            assert_eq!(client.get("/large").await.unwrap().unwrap().value.len(), size);
            assert_eq!(client.assignments_health().failures, 0, "{rate} after {pause} s");
        });
    }
}

#[test]
fn a_dead_connection_is_replaced_within_fifteen_seconds_also_under_writes() {
    for (is_forgotten, pause) in
        [true, false].into_iter().flat_map(|it| [1, 2600, 5100].map(|ms| (it, ms)))
    {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let client = stage.client().await;
            sleep(millis(pause)).await;
            match is_forgotten {
                true => stage.proxy.forget_connections(),
                false => drop(stage.proxy.mute_connections()),
            }
            let start = Instant::now();
            let put = client.put("/a", vec![7; 10_000]).repeatable();
            tokio::try_join!(put, client.get("/a")).unwrap();
            assert!(start.elapsed() < millis(15_200), "{:?}", start.elapsed());
        });
    }
}

#[test]
fn a_busy_call_does_not_vouch_for_a_connection_that_swallows_new_ones() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, writer) = (stage.client().await, stage.direct().await);
        let _events = client.notifications().await.unwrap().listen(|_| async {});
        let fault = stage.proxy.new_calls(Method::ALL).filter(|call| call.connection == 0).mute();
        for _ in 0..32 {
            writer.put("k".repeat(2000), "").await.unwrap();
            sleep(millis(500)).await;
        }
        assert_eq!(value(&client, "/a").await, "-");
        assert_eq!(stage.proxy.calls(Method::GetNotifications).count(), 1);
        assert_eq!(stage.proxy.open_connections(), 2);

        fault.lift();
        stage.proxy.wait_for_connections(1).await;
        assert_eq!(stage.proxy.accepted_connections(), 2);
    });
}

#[test]
fn a_dial_goes_on_although_its_callers_give_up() {
    simulate(0, async |network| {
        let (stage, connect) = (Stage::start(&network, 1).await, network.connector());
        let builder = stage.builder().request_timeout(seconds(1)).connector(move |address| {
            let connecting = connect(address);
            async {
                sleep(seconds(3)).await;
                connecting.await
            }
        });
        let client = builder.lazy().connect().await.unwrap();
        sleep(seconds(5)).await;
        client.put("/a", "1").await.unwrap();
    });
}

#[test]
fn connecting_outlasts_a_first_call_that_reaches_its_age_or_is_cut() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let builder = stage.builder().subscription_max_age(seconds(2));
        let opening = |times| stage.proxy.new_calls(Method::GetShardAssignments).times(times);
        let muted = opening(5).mute();
        builder.clone().connect().await.unwrap();
        let cut = opening(2).cut(Cut::Reset);
        builder.clone().connect().await.unwrap();
        assert_eq!((muted.count(), cut.count()), (5, 2));

        opening(100).mute();
        fails(builder.connect().await, ErrorKind::Timeout, "30s");
    });
}

#[test]
fn a_silent_first_address_holds_connecting_up_for_a_second() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        stage.proxy.freeze();
        let start = Instant::now();
        stage.builder().address(stage.server.address()).connect().await.unwrap();
        assert!(start.elapsed() < millis(1500));
    });
}
