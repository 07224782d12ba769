//! Servers before and after v0.17.1.

use oxeye::{ErrorKind, KeyOrder};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::{
    ListResponse, RangeScanResponse, ReadResponse, ShardAssignments, WriteRequest, WriteResponse,
};
use oxeye_testkit::{Code, Method, Protocol, Reason, Status, TestServer, run, simulate};

use crate::common::{append, fails, value};
use crate::support::{Stage, builder, seconds};

fn old(reason: Reason) -> Status {
    Status::from(reason).legacy()
}

#[test]
fn the_status_codes_of_old_servers_mean_what_the_new_reasons_do() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let once = |method| stage.proxy.calls(method).times(1);
        once(Method::GetShardAssignments).refuse(old(Reason::NamespaceNotFound));
        fails(stage.builder().connect().await, ErrorKind::NamespaceNotFound, "\"default\"");
        once(Method::GetShardAssignments).refuse(old(Reason::NotInitialized));
        let client = stage.client().await;

        for reason in [Reason::NotInitialized, Reason::NotLeader] {
            let faults = [Method::WriteStream, Method::Read].map(|m| once(m).refuse(old(reason)));
            append(&client, "v").await.unwrap();
            assert_eq!(value(&client, "/none").await, "-");
            assert!(faults.iter().all(|fault| fault.count() == 1));
        }
        once(Method::WriteStream).refuse(old(Reason::ResourceUnavailable));
        fails(append(&client, "v").await, ErrorKind::OutcomeUnknown, "");
        once(Method::CreateSession).refuse(old(Reason::InvalidSessionTimeout));
        fails(client.put("/e", "").ephemeral().await, ErrorKind::InvalidArgument, "\"/e\"");
        once(Method::GetNotifications).refuse(old(Reason::NotificationsNotEnabled));
        fails(client.notifications().await, ErrorKind::NotificationsDisabled, "");
    });
}

#[test]
fn hints_are_followed_in_the_old_form_and_the_new() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        for status in [old(Reason::NotLeader), Reason::NotLeader.into()] {
            let requests = [Method::WRITES, Method::READS, Method::SESSIONS].concat();
            let hint =
                stage.proxy.calls(requests).refuse(status.with_leader(stage.server.address()));
            let client = stage.client().await;
            client.put("/a", "v").ephemeral().await.unwrap();
            assert_eq!(value(&client, "/a").await, "v");
            assert_eq!(client.list().collect().await.unwrap(), ["/a"]);
            client.close().await;
            hint.lift();
        }
    });
}

#[test]
fn hints_that_point_in_a_circle_cause_no_hot_loop() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let other = oxeye_testkit::Proxy::start(&stage.server).unwrap();
        let hint = |from: &oxeye_testkit::Proxy, to: &oxeye_testkit::Proxy| {
            let refusal = Status::from(Reason::NotLeader).with_leader(to.address());
            from.calls(Method::WRITES).times(1000).refuse(refusal)
        };
        let hints = [hint(&stage.proxy, &other), hint(&other, &stage.proxy)];
        let client = stage.builder().request_timeout(seconds(20)).connect().await.unwrap();
        fails(client.put("/a", "").await, ErrorKind::Timeout, "injected fault");
        assert!(hints.iter().all(|hint| (2..20).contains(&hint.count())));
    });
}

#[test]
fn writes_carry_their_place_in_the_batch_and_deletes_their_partition_key() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let writes = stage.proxy.calls(Method::WriteStream).record::<WriteRequest>();
        tokio::try_join!(
            client.put("/a", "").into_future(),
            client.delete("/b").partition_key("p").into_future(),
            client.put("/c", "").into_future(),
            client.delete_range("/x", "/y").into_future(),
        )
        .unwrap();
        let [batch] = &writes.take()[..] else { panic!("they share a batch") };
        assert_eq!([batch.puts[0].op_index, batch.puts[1].op_index], [0, 2]);
        assert_eq!([batch.deletes[0].op_index, batch.delete_ranges[0].op_index], [1, 3]);
        assert_eq!(batch.deletes[0].partition_key.as_deref(), Some(&b"p"[..]));
    });
}

#[test]
fn an_announced_key_order_saves_the_probe_and_refutes_a_stated_one() {
    simulate(0, async |network| {
        let natural = TestServer::builder().key_order(oxeye_testkit::KeyOrder::Natural);
        let cluster = natural.network(&network).start_cluster(1).await.unwrap();
        cluster.announce_key_order();
        let client = builder(&network, cluster.address()).connect().await.unwrap();
        assert_eq!(client.key_order().await.unwrap(), KeyOrder::Natural);
        assert_eq!(cluster.node(0).calls(Method::READS).count(), 0);

        let misled = builder(&network, cluster.address()).key_order(KeyOrder::Hierarchical);
        let list = misled.connect().await.unwrap().list().prefix("/").await;
        fails(list, ErrorKind::InvalidConfig, "the server says that it is Natural");
    });
}

#[test]
fn new_and_unknown_values_of_enums_are_errors_or_ignored() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        stage.proxy.calls(Method::GetShardAssignments).rewrite(|mut message: ShardAssignments| {
            message.namespaces.values_mut().for_each(|namespace| namespace.key_sorting = 77);
            vec![message]
        });
        stage.proxy.calls(Method::WriteStream).rewrite(|mut reply: WriteResponse| {
            (reply.puts[0].status, reply.puts[1].status) = (4, 77);
            vec![reply]
        });
        let client = stage.client().await;
        assert_eq!(client.key_order().await.unwrap(), KeyOrder::Hierarchical);
        let [invalid, unknown, fine] = ["/a", "/b", "/c"].map(|k| client.put(k, "").into_future());
        fails(invalid.await, ErrorKind::InvalidArgument, "\"/a\"");
        fails(unknown.await, ErrorKind::OutcomeUnknown, "status 77");
        fine.await.unwrap();
    });
}

#[test]
fn a_read_with_an_unknown_status_fails_and_names_it() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/a", "v").index("i", "s").await.unwrap();
        for (status, kind, cause) in [
            (77, ErrorKind::Server, "status 77"),
            (4, ErrorKind::InvalidArgument, "refused the read"),
        ] {
            stage.proxy.calls(Method::Read).rewrite(move |mut reply: ReadResponse| {
                reply.gets[0].status = status;
                vec![reply]
            });
            stage.proxy.calls(Method::RangeScan).rewrite(move |mut reply: RangeScanResponse| {
                reply.records[0].status = status;
                vec![reply]
            });
            let (first, second) = tokio::join!(client.get("/a"), value(&client, "/a"));
            fails(first, kind, cause);
            assert_eq!(second, "v");
            fails(client.get("s").index("i").await, kind, cause);
            fails(client.range_scan().collect().await, kind, cause);
            fails(client.list().index("i").collect().await, kind, cause);
            fails(client.list().prefix("/").collect().await, kind, cause);
            fails(append(&client, "v").await, kind, cause);
            stage.proxy.lift_all();
        }
    });
}

#[test]
fn a_server_before_v0_15_is_refused() {
    // It has the service only under its old name, and a third key order.
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        stage.proxy.calls(Method::GetShardAssignments).refuse(Code::Unimplemented);
        fails(stage.builder().connect().await, ErrorKind::Unsupported, "Unimplemented");
    });
}

#[test]
fn writes_and_ranges_mean_the_same_on_a_newer_server() {
    simulate(0, async |network| {
        for protocol in [Protocol::V0_17_1, Protocol::Newer] {
            let stage = Stage::with(&network, TestServer::builder().protocol(protocol)).await;
            let client = stage.client().await;
            let put = |key| client.put(key, "v").index("i", key).into_future();
            let clear = client.delete_range("a", "c").into_future();
            tokio::try_join!(clear, put("b"), put("c"), client.delete("c").into_future(), put("d"))
                .unwrap();
            fails(client.delete_range("b", "").await, ErrorKind::InvalidArgument, "needs an end");
            assert_eq!(client.list().collect().await.unwrap(), ["b", "d"]);
            for list in [client.list(), client.list().index("i")] {
                assert_eq!(list.range("b", "d").collect().await.unwrap(), ["b"]);
            }
        }
    });
}

#[test]
fn an_entry_that_an_old_server_lists_twice_comes_once() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/a", "").index("i", "s").await.unwrap();
        stage.proxy.calls(Method::List).rewrite(|reply: ListResponse| vec![reply.clone(), reply]);
        assert_eq!(client.list().index("i").collect().await.unwrap(), ["/a"]);
    });
}
