//! Behind a gateway that hides or denies internal keys, a read is right or fails.

use futures_util::future::join_all;
use oxeye::{ErrorKind, KeyOrder};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::{ListResponse, ReadRequest};
use oxeye_testkit::{Code, Cut, Method, run};

use crate::common::{ORDERS, fails, stage_in, value};
use crate::support::Stage;

#[test]
fn reads_that_need_internal_keys_fail_where_those_are_hidden_or_denied() {
    run(async |network| {
        for (order, shards) in ORDERS.into_iter().zip([1, 3]) {
            let stage = stage_in(&network, shards, order).await;
            let client = stage.builder().key_order(order).connect().await.unwrap();
            client.put("/a", "v").index("i", "s").await.unwrap();
            assert_eq!(client.list().index("i").collect().await.unwrap(), ["/a"]);
            assert_eq!(client.get("__oxia/none").await.unwrap(), None);
            for (kind, cause) in
                [(ErrorKind::Unsupported, "hidden"), (ErrorKind::PermissionDenied, "")]
            {
                let fault = match kind {
                    ErrorKind::Unsupported => stage.proxy.hide_internal_keys(),
                    _ => stage.proxy.deny_internal_keys(),
                };
                fails(client.list().index("i").collect().await, kind, cause);
                fails(client.list().index("i").secondary_key("s").collect().await, kind, cause);
                fails(client.range_scan().index("i").range("a", "z").collect().await, kind, cause);
                fails(client.list().include_internal_keys().collect().await, kind, cause);
                let sessions = client.range_scan().prefix("__oxia/session/");
                fails(sessions.include_internal_keys().collect().await, kind, cause);
                for get in [client.get("s"), client.get("z").floor(), client.get("a").higher()] {
                    fails(get.index("i").await, kind, cause);
                }
                fails(client.get("__oxia/commit-offset").await, kind, cause);
                assert_eq!(client.list().prefix("/").collect().await.unwrap(), ["/a"]);
                fault.lift();
            }
        }
    });
}

#[test]
fn an_index_scan_fails_where_only_gets_miss_internal_keys() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().key_order(KeyOrder::Hierarchical).connect().await.unwrap();
        client.put("/a", "v").index("i", "s").await.unwrap();
        let held = stage.proxy.new_calls(Method::List).hold_replies();
        let hide = async {
            held.fired().await;
            stage.proxy.hide_internal_keys();
            held.lift();
        };
        let (keys, ()) = tokio::join!(client.list().index("i").secondary_key("s").collect(), hide);
        fails(keys, ErrorKind::Unsupported, "hidden");
    });
}

#[test]
fn an_index_scan_that_is_cut_and_then_shown_nothing_is_not_whole() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().key_order(KeyOrder::Hierarchical).connect().await.unwrap();
        for key in ["/a", "/b", "/c"] {
            client.put(key, "v").index("i", "s").await.unwrap();
        }
        stage.proxy.new_calls(Method::List).times(1).cut_after_rows(1, Cut::Reset);
        let first = std::sync::Once::new();
        stage.proxy.calls(Method::List).rewrite(move |reply: ListResponse| {
            let mut shown = Vec::new();
            first.call_once(|| shown.push(reply));
            shown
        });
        let keys = client.list().index("i").secondary_key("s").collect().await;
        fails(keys, ErrorKind::Unsupported, "hidden");
    });
}

#[test]
fn a_probe_that_finds_nothing_names_no_key_order() {
    run(async |network| {
        let stage = stage_in(&network, 3, KeyOrder::Natural).await;
        stage.proxy.hide_internal_keys();
        let client = stage.client().await;
        // A newer server announces its order.
        match client.key_order().await {
            Ok(order) => assert_eq!(order, KeyOrder::Natural),
            unknown => drop(fails(unknown, ErrorKind::Unsupported, "ClientBuilder::key_order")),
        }
    });
}

#[test]
fn a_get_of_an_internal_key_shares_no_batch_with_other_gets() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let reads = stage.proxy.calls(Method::Read).record::<ReadRequest>();
        stage.proxy.deny_internal_keys();
        let keys = ["/a", "__oxia/term", "/b", "__oxia/commit-offset", "/c"];
        let results = join_all(keys.map(|key| client.get(key).into_future())).await;
        let served: Vec<_> = results.iter().map(Result::is_ok).collect();
        assert_eq!(served, [true, false, true, false, true]);
        for read in reads.take() {
            let internal = read.gets.iter().filter(|get| get.key.starts_with(b"__oxia/")).count();
            assert!([0, read.gets.len()].contains(&internal), "{read:?}");
        }
    });
}

#[test]
fn a_key_that_a_gateway_denies_fails_no_other_get() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::Read).screen(|read: ReadRequest| {
            read.gets.iter().any(|get| get.key == "/secret").then(|| Code::PermissionDenied.into())
        });
        let (secret, open) = tokio::join!(client.get("/secret"), value(&client, "/open"));
        fails(secret, ErrorKind::PermissionDenied, "/secret");
        assert_eq!(open, "-");
    });
}
