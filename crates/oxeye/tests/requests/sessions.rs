//! Sessions last through what they can, and their loss is announced in time.

use std::io;

use futures_util::future::try_join_all;
use oxeye::{Client, ErrorKind, Session};
use oxeye_proto::messages::{Empty, ReadResponse, SessionRequest};
use oxeye_testkit::internal::{CallsExt, RawClient};
use oxeye_testkit::{Code, Method, Proxy, Reason, Split, run, simulate};
use tokio::time::{Instant, sleep, timeout};

use crate::common::{cluster, fails, move_on, value};
use crate::support::{Stage, builder, key_on, millis, seconds};

const LOST: ErrorKind = ErrorKind::SessionLost;

/// Puts an ephemeral record, and returns its session.
async fn hold(client: &Client, key: &str) -> Session {
    client.put(key, "held").ephemeral().await.unwrap();
    client.session(key).await.unwrap()
}

/// Returns once `rival` has taken `key`.
async fn take_over(rival: &Client, key: &str) {
    while rival.put(key, "rival").if_absent().await.is_err() {
        sleep(millis(5)).await;
    }
}

#[test]
fn ephemeral_records_outlive_the_timeout_and_go_when_their_client_closes() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.builder().identity("me").session_timeout(seconds(4));
        let (client, other) = (client.connect().await.unwrap(), stage.direct().await);
        let mut sessions = Vec::new();
        for shard in 0..3 {
            sessions.push(hold(&client, &key_on(&client, shard, "/e")).await);
        }
        sleep(seconds(5)).await;
        let records = other.range_scan().collect().await.unwrap();
        assert_eq!(records.len(), 3);
        for record in records {
            assert_eq!(record.version.session_id, Some(sessions[record.shard as usize].id()));
            assert_eq!(record.version.client_identity.as_deref(), Some("me"));
        }
        client.close().await;
        assert_eq!(other.list().collect().await.unwrap(), [""; 0]);
        assert_eq!(sessions[0].lost().await.kind(), ErrorKind::Closed);
    });
}

#[test]
fn an_index_scan_leaves_out_the_records_of_an_ended_session() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, other) = (stage.client().await, stage.direct().await);
        client.put("/gone", "").index("i", "a").ephemeral().await.unwrap();
        client.put("/stays", "").index("i", "b").await.unwrap();
        client.close().await;
        assert_eq!(other.list().index("i").collect().await.unwrap(), ["/stays"]);
    });
}

#[test]
fn one_new_session_follows_a_failed_start_and_one_an_announced_expiry() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut losses = client.session_losses();
        let fifty = async || {
            let puts = (0..50).map(|n| client.put(format!("/{n}"), "").ephemeral().into_future());
            let puts = try_join_all(puts).await.unwrap();
            let [(_, id)] = stage.server.store().sessions()[..] else { panic!("not one session") };
            assert!(puts.iter().all(|put| put.version.session_id == Some(id)));
            id
        };
        stage.proxy.calls(Method::CreateSession).times(1).refuse(Code::Unknown);
        fails(client.put("/a", "").ephemeral().await, ErrorKind::Server, "\"/a\"");
        stage.proxy.calls(Method::CreateSession).times(1).refuse(Code::Unavailable);
        let (first, session) = (fifty().await, client.session("/a").await.unwrap());

        stage.server.store().expire_sessions();
        let start = Instant::now();
        let loss = losses.try_next().await.unwrap().unwrap();
        assert_eq!((loss.shard, loss.session_id, loss.cause.kind()), (0, first, LOST));
        assert!(session.is_lost() && start.elapsed() <= seconds(2));
        fails(client.put("/a", "").ephemeral_in(&session).await, LOST, "\"/a\"");
        assert_ne!(fifty().await, first);
    });
}

#[test]
fn a_put_that_finds_its_session_gone_announces_the_loss() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let (key, elsewhere) = (key_on(&client, 0, "/k"), key_on(&client, 1, "/k"));
        let session = hold(&client, &key).await;
        let misplaced = client.put(elsewhere, "").ephemeral_in(&session);
        fails(misplaced.await, ErrorKind::InvalidArgument, "another shard");

        stage.server.store().expire_sessions();
        fails(client.put(&key, "").ephemeral().await, LOST, "the server has ended the session");
        assert!(session.is_lost());
        assert_ne!(hold(&client, &key).await.id(), session.id());
    });
}

#[test]
fn a_session_that_is_denied_while_its_record_exists_is_not_lost() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().heartbeat_interval(millis(50)).connect().await.unwrap();
        let session = hold(&client, "/a").await;
        let beats = stage.proxy.new_calls(Method::KeepAlive);
        beats.clone().times(3).refuse(Reason::SessionNotFound);
        tokio::select! {
            cause = session.lost() => panic!("{cause}"),
            () = beats.wait_for(6) => {}
        }
    });
}

#[test]
fn a_session_follows_its_shard_through_an_election_and_a_crash() {
    simulate(0, async |network| {
        let (mut cluster, builder) = cluster(&network, 1).await;
        let client = builder.connect().await.unwrap();
        let session = hold(&client, "/a").await;
        // The worst moment is just before a heartbeat.
        sleep(millis(1570)).await;
        cluster.clear_leader(0);
        sleep(millis(12_810)).await;
        cluster.move_shard(0, 1);
        cluster.node(1).new_calls(Method::KeepAlive).wait_for(20).await;
        cluster.kill(1);
        sleep(seconds(10)).await;
        let next = move_on(&mut cluster, 0);
        cluster.node(next).new_calls(Method::KeepAlive).wait_for(20).await;

        assert!(!session.is_lost());
        let version = client.get("/a").await.unwrap().unwrap().version;
        assert_eq!((version.session_id, version.modifications), (Some(session.id()), 0));
    });
}

#[test]
fn a_long_retry_backoff_does_not_cost_a_session() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().retry_backoff(seconds(3), seconds(10));
        let client = client.session_timeout(seconds(3)).connect().await.unwrap();
        let session = hold(&client, "/a").await;
        let outage = stage.proxy.calls(Method::KeepAlive).refuse(Code::Unavailable);
        sleep(seconds(2)).await;
        outage.lift();
        sleep(seconds(10)).await;
        assert!(!session.is_lost());
    });
}

#[test]
fn a_holder_that_cannot_reach_the_server_learns_of_its_loss_before_a_rival_wins() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().session_timeout(seconds(3)).connect().await.unwrap();
        let session = hold(&client, "/leader").await;
        // Slow answers must not stretch the session: it counts from when a heartbeat was sent.
        stage.proxy.calls(Method::KeepAlive).delay(millis(600));
        sleep(seconds(5)).await;
        stage.proxy.new_calls(Method::ALL).mute();
        let rival = stage.direct().await;
        tokio::select! {
            biased;
            () = take_over(&rival, "/leader") => panic!("the rival won first"),
            cause = session.lost() => assert_eq!(cause.kind(), LOST),
        }
        assert_eq!(value(&rival, "/leader").await, "held");
        take_over(&rival, "/leader").await;
    });
}

#[test]
fn under_a_lease_a_cut_off_leaders_answers_do_not_keep_a_session() {
    simulate(0, async |network| {
        let (mut cluster, _) = cluster(&network, 1).await;
        let node = cluster.leader(0).unwrap();
        let (reachable, connect) = (cluster.addresses()[node].clone(), network.connector());
        let client = Client::builder(&reachable).connector(move |address| {
            let connection = (address == reachable).then(|| connect(address));
            async { connection.ok_or(io::ErrorKind::HostUnreachable)?.await }
        });
        let client = client.session_timeout(seconds(3)).connect().await.unwrap();
        let session = hold(&client, "/leader").await;
        let _lease = session.lease().await.unwrap();
        sleep(seconds(10)).await;
        assert!(!session.is_lost());

        cluster.cut_off(node).unwrap();
        cluster.fail_over(node);
        let rival = builder(&network, &cluster.addresses()[cluster.leader(0).unwrap()]);
        take_over(&rival.connect().await.unwrap(), "/leader").await;
        assert!(session.is_lost());
    });
}

#[test]
fn after_a_split_both_children_get_heartbeats_and_loss_on_one_is_loss() {
    simulate(0, async |network| {
        let (mut cluster, builder) = cluster(&network, 1).await;
        let client = builder.connect().await.unwrap();
        let session = hold(&client, "/0").await;
        for n in 1..10 {
            hold(&client, &format!("/{n}")).await;
        }
        let [left, right] = cluster.split(0, Split::Idle);
        sleep(seconds(60)).await;
        assert_eq!(hold(&client, &key_on(&client, left, "/new")).await.id(), session.id());
        assert_eq!(client.list().collect().await.unwrap().len(), 11);

        assert!(!session.is_lost() && cluster.store().expire_session(right, session.id()));
        assert_eq!(session.lost().await.kind(), LOST);
        sleep(seconds(1)).await;
        assert_eq!(client.list().collect().await.unwrap(), [""; 0]);
    });
}

#[test]
fn a_lost_session_is_ended_on_the_server_once_that_can_be_reached() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let session = hold(&client, "/a").await;
        // The heartbeats arrive, so the server would keep the session for another timeout.
        stage.proxy.calls(Method::KeepAlive).hold_replies();
        session.lost().await;
        sleep(seconds(1)).await;
        assert_eq!(value(&client, "/a").await, "-");
    });
}

#[test]
fn ending_a_lost_session_spares_a_new_one_that_got_its_id_on_a_wiped_server() {
    for own in [true, false] {
        simulate(0, async |network| {
            let mut stage = Stage::start(&network, 1).await;
            let client = stage.client().await;
            let old = hold(&client, "/a").await;
            let unreachable = [Method::KeepAlive, Method::CloseSession, Method::Read];
            let outage = stage.proxy.new_calls(unreachable).mute();
            old.lost().await;
            // The first attempt to end the session hangs until the new one exists.
            sleep(millis(1)).await;
            outage.lift();
            stage.server.wipe().await.unwrap();
            sleep(millis(1)).await;
            let holder = if own { client.clone() } else { stage.direct().await };
            let new = hold(&holder, "/a").await;
            assert_eq!(new.id(), old.id());
            sleep(seconds(60)).await;
            assert!(!new.is_lost() && value(&holder, "/a").await == "held");
        });
    }
}

/// Internal keys as they are, refused, and reading as missing.
const GATEWAYS: [fn(&Proxy); 3] =
    [|_| {}, |proxy| drop(proxy.deny_internal_keys()), |proxy| drop(proxy.hide_internal_keys())];

/// Wipes the server, and has a client with this identity get `old`'s id.
async fn give_id_away(stage: &mut Stage, old: &Session, identity: &str) -> Client {
    stage.server.wipe().await.unwrap();
    sleep(millis(1)).await;
    let other = builder(&stage.network, stage.server.address()).identity(identity);
    let other = other.connect().await.unwrap();
    assert_eq!(hold(&other, "/other").await.id(), old.id());
    other
}

#[test]
fn a_session_whose_id_is_given_to_another_is_lost_and_the_others_is_left_alone() {
    for gateway in GATEWAYS {
        for identity in ["other", "not me", "me"] {
            for act in ["wait", "put", "put in it", "close"] {
                simulate(0, async |network| {
                    let mut stage = Stage::start(&network, 1).await;
                    gateway(&stage.proxy);
                    let client = stage.builder().identity("me").connect().await.unwrap();
                    let old = hold(&client, "/a").await;
                    let other = give_id_away(&mut stage, &old, identity).await;
                    let calls = stage.proxy.new_calls([Method::KeepAlive, Method::CloseSession]);
                    // The client has seen its write stream end.
                    sleep(millis(10)).await;
                    match act {
                        "put" => assert_ne!(hold(&client, "/b").await.id(), old.id()),
                        "put in it" => {
                            fails(client.put("/b", "").ephemeral_in(&old).await, LOST, "/b");
                        }
                        "close" => client.close().await,
                        _ => {
                            assert_eq!(timeout(seconds(2), old.lost()).await.unwrap().kind(), LOST)
                        }
                    }
                    sleep(seconds(if act == "put" { 1 } else { 60 })).await;
                    assert!(old.is_lost() && calls.count() == 0, "{identity}, {act}");
                    let records = other.range_scan().collect().await.unwrap();
                    let in_it = records.iter().filter(|it| it.version.session_id == Some(old.id()));
                    assert_eq!(in_it.map(|it| &it.key).collect::<Vec<_>>(), ["/other"]);
                });
            }
        }
    }
}

#[test]
fn a_wipe_of_which_a_proxy_shows_no_sign_is_found_by_the_routine_check() {
    for gateway in GATEWAYS {
        simulate(0, async |network| {
            let mut stage = Stage::start(&network, 1).await;
            gateway(&stage.proxy);
            let client = stage.client().await;
            let old = hold(&client, "/a").await;
            stage.proxy.open_calls(Method::GetShardAssignments).mute();
            let other = give_id_away(&mut stage, &old, "other").await;
            assert_eq!(timeout(seconds(31), old.lost()).await.unwrap().kind(), LOST);
            sleep(seconds(60)).await;
            assert_eq!(value(&other, "/other").await, "held");
        });
    }
}

#[test]
fn checking_its_id_costs_an_idle_session_no_request_more() {
    for gateway in GATEWAYS {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            gateway(&stage.proxy);
            let client = stage.client().await;
            hold(&client, "/a").await;
            let calls = [Method::SESSIONS, Method::READS, Method::WRITES].concat();
            let calls = stage.proxy.new_calls(&calls[..]);
            sleep(millis(3_000_100)).await;
            assert!((1990..=2000).contains(&calls.count()), "{}", calls.count());
        });
    }
}

#[test]
fn without_internal_keys_a_session_outlasts_false_denials_restarts_and_splits() {
    for gateway in &GATEWAYS[1..] {
        for from_the_start in [true, false] {
            simulate(0, async |network| {
                let mut stage = Stage::start(&network, 1).await;
                from_the_start.then(|| gateway(&stage.proxy));
                let client = stage.client().await;
                let session = hold(&client, "/a").await;
                gateway(&stage.proxy);
                sleep(seconds(40)).await;
                stage.proxy.new_calls(Method::KeepAlive).times(3).refuse(Reason::SessionNotFound);
                sleep(seconds(20)).await;
                stage.server.restart().await.unwrap();
                sleep(seconds(20)).await;
                stage.server.split(0, Split::Busy { replayed: 0 });
                sleep(seconds(60)).await;
                assert_eq!(hold(&client, "/b").await.id(), session.id());
                client.close().await;
                assert_eq!(stage.direct().await.list().collect().await.unwrap(), [""; 0]);
            });
        }
    }
}

#[test]
fn without_internal_keys_an_expiry_is_announced_at_the_next_heartbeat() {
    for gateway in &GATEWAYS[1..] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            gateway(&stage.proxy);
            let client = stage.client().await;
            let session = hold(&client, "/a").await;
            stage.server.store().expire_sessions();
            assert_eq!(timeout(seconds(2), session.lost()).await.unwrap().kind(), LOST);
        });
    }
}

/// A token that may touch only the application's own keys.
fn confine(proxy: &Proxy) {
    proxy.deny_internal_keys();
    proxy.calls(Method::Write).refuse(Code::PermissionDenied);
}

#[test]
fn with_a_confined_token_a_session_is_proved_by_its_records_while_it_has_any() {
    simulate(0, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        confine(&stage.proxy);
        let client = stage.client().await;
        let session = hold(&client, "/a").await;
        stage.server.restart().await.unwrap();
        sleep(seconds(20)).await;
        stage.server.split(0, Split::Busy { replayed: 0 });
        sleep(seconds(100)).await;
        assert_eq!(hold(&client, "/a").await.id(), session.id());
        client.delete("/a").await.unwrap();
        sleep(seconds(100)).await;
        assert!(!session.is_lost());
        stage.server.restart().await.unwrap();
        let cause = timeout(seconds(2), session.lost()).await.unwrap();
        assert!(cause.to_string().contains("nor write under `/oxeye/`"), "{cause}");
    });
}

#[test]
fn with_a_confined_token_a_wipe_of_which_a_proxy_shows_no_sign_is_found() {
    simulate(0, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        confine(&stage.proxy);
        let client = stage.client().await;
        let old = hold(&client, "/a").await;
        stage.proxy.open_calls(Method::GetShardAssignments).mute();
        let _other = give_id_away(&mut stage, &old, "other").await;
        assert_eq!(timeout(seconds(31), old.lost()).await.unwrap().kind(), LOST);
    });
}

#[test]
fn a_session_that_is_lost_in_a_child_has_its_records_deleted_and_its_id_left_alone() {
    simulate(0, async |network| {
        let (mut cluster, client) = cluster(&network, 1).await;
        let client = client.connect().await.unwrap();
        let session = hold(&client, "/a").await;
        cluster.split(0, Split::Busy { replayed: 0 });
        let calls = |method| cluster.nodes().iter().map(move |node| node.new_calls(method));
        let closes: Vec<_> = calls(Method::CloseSession).collect();
        calls(Method::KeepAlive).for_each(|beats| drop(beats.hold_replies()));
        session.lost().await;
        sleep(seconds(1)).await;
        assert_eq!(value(&client, "/a").await, "-");
        assert!(closes.iter().all(|closes| closes.count() == 0));
    });
}

#[test]
fn a_refused_token_fails_an_ephemeral_put_at_once() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let _session = client.session("/a").await.unwrap();
        stage.proxy.new_calls(Method::ALL).refuse(Code::Unauthenticated);
        let put = timeout(seconds(1), client.put("/a", "").ephemeral()).await.unwrap();
        assert_eq!(put.unwrap_err().kind(), ErrorKind::Unauthenticated);
    });
}

#[test]
fn the_records_of_a_session_that_the_server_has_forgotten_are_deleted() {
    for closes in [false, true] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, other) = (stage.client().await, stage.direct().await);
            let session = hold(&client, "/a").await;
            hold(&client, "/taken over").await;
            other.put("/taken over", "").await.unwrap();
            let calls = stage.proxy.calls([Method::KeepAlive, Method::CloseSession]);
            calls.refuse(Reason::SessionNotFound);
            let stays_stored = async {
                let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
                loop {
                    let beat = SessionRequest { shard: 0, session_id: session.id() };
                    raw.unary::<Empty>(Method::KeepAlive, &beat).await.unwrap();
                    sleep(seconds(1)).await;
                }
            };
            if closes {
                client.close().await;
            }
            assert!(timeout(seconds(16), stays_stored).await.is_err() && session.is_lost());
            assert_eq!(other.list().collect().await.unwrap(), ["/taken over"]);
        });
    }
}

#[test]
fn after_a_split_closing_deletes_a_record_whose_link_is_on_the_other_child() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let session = hold(&client, "/a").await;
        let [left, right] = stage.server.split(0, Split::Busy { replayed: 0 });
        sleep(seconds(5)).await;
        for shard in [left, right] {
            client.put("/b", "").shard(shard).ephemeral_in(&session).await.unwrap();
        }
        // The embedded server keeps links with their records, so one child is kept from acting.
        stage.proxy.calls([Method::List, Method::CloseSession]).shard(right).refuse(Code::Unknown);
        client.close().await;
        assert_eq!(stage.direct().await.get("/b").shard(right).await.unwrap(), None);
    });
}

#[test]
fn a_new_session_that_has_overwritten_an_inherited_one_is_not_used() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.new_calls(Method::Read).times(1).rewrite(|mut reply: ReadResponse| {
            reply.gets[0].version.as_mut().unwrap().modifications_count = 1;
            vec![reply]
        });
        assert_eq!(client.session("/a").await.unwrap().id(), 1);
        client.close().await;
        assert_eq!(stage.server.store().sessions(), [(0, 0)]);
    });
}
