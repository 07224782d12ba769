//! Deleting by prefix.

use oxeye::ErrorKind;
use oxeye_testkit::{KeyOrder, Method, TestServer, run, simulate};

use crate::shared::fill;
use crate::support::Stage;

#[test]
fn a_prefix_goes_at_any_depth_and_on_any_shard_and_its_neighbours_stay() {
    for order in [KeyOrder::Hierarchical, KeyOrder::Natural] {
        run(async |network| {
            let stage =
                Stage::with(&network, TestServer::builder().shards(3).key_order(order)).await;
            let client = stage.client().await;
            let mut staying = ["/a", "/a.", "/a0", "/ab/c", "/b/c/d", "a/"];
            for key in ["/a/", "/a//", "/a/é", "/a/b/c/d/e/f"].iter().chain(&staying) {
                client.put(*key, "").partition_key("elsewhere").await.unwrap();
            }
            fill(&client, "/a/n/", 3000, b"").await;
            assert_eq!(
                client.delete_prefix("").await.unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            assert_eq!(client.delete_prefix("/a/").await.unwrap(), 3004);
            let mut left = client.list().collect().await.unwrap();
            left.sort();
            staying.sort();
            assert_eq!(left, staying);
        });
    }
}

#[test]
fn a_delete_that_is_cut_short_says_so_and_can_be_made_again() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        fill(&client, "/a/", 100, b"").await;
        let fault =
            stage.proxy.calls(Method::List).shard(1).refuse(oxeye_testkit::Code::PermissionDenied);
        assert!(client.delete_prefix("/a/").await.unwrap_err().may_have_applied());
        fault.lift();
        assert!(client.delete_prefix("/a/").await.unwrap() < 100);
        assert!(client.list().collect().await.unwrap().is_empty());
    });
}
