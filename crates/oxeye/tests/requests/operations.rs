//! The options of each operation.

use oxeye::{Client, ErrorKind};
use oxeye_testkit::run;

use crate::common::{ORDERS, fails, stage_in, value};
use crate::support::key_on;

fn in_both_orders(test: impl AsyncFn(&Client)) {
    run(async |network| {
        for order in ORDERS {
            let stage = stage_in(&network, 3, order).await;
            test(&stage.direct().await).await;
        }
    });
}

#[test]
fn conditional_writes_apply_only_to_the_version_that_they_name() {
    in_both_orders(async |client| {
        let first = client.put("/a", "1").if_absent().await.unwrap();
        let second = client.put("/a", "2").if_version(first.version.id).await.unwrap().version;
        assert_eq!((second.modifications, second.created()), (1, first.version.created()));
        assert!(second.id > first.version.id && !second.is_ephemeral());

        let error = fails(client.put("/a", "3").if_absent().await, ErrorKind::Conflict, "exists");
        assert_eq!((error.key().unwrap(), error.shard()), (&first.key, Some(first.shard)));
        assert!(error.address().is_some() && !error.may_have_applied(), "{error}");
        let stale = first.version.id;
        fails(client.put("/a", "3").if_version(stale).await, ErrorKind::Conflict, "version");
        fails(client.delete("/a").if_version(stale).await, ErrorKind::Conflict, "\"/a\"");
        assert_eq!(value(client, "/a").await, "2");

        assert!(client.delete("/a").if_version(second.id).await.unwrap());
        assert!(!client.delete("/a").await.unwrap());
        fails(client.delete("/a").if_version(second.id).await, ErrorKind::Conflict, "version");
    });
}

#[test]
fn any_bytes_are_a_key_or_a_value() {
    in_both_orders(async |client| {
        let long = vec![b'k'; oxeye::MAX_KEY_BYTES];
        for key in [&b""[..], b"\xfe\x80", b"a\0\r\n", &long] {
            let put = client.put(key, key).await.unwrap();
            let record = client.get(key).await.unwrap().unwrap();
            assert!(record.key == key && record.value == key && record.version == put.version);
            let bare = client.get(key).without_value().await.unwrap().unwrap();
            assert!(bare.value.is_empty() && bare.version == put.version);
            assert_eq!(client.list().collect().await.unwrap(), [key]);
            assert!(client.delete(key).await.unwrap());
        }
    });
}

#[test]
fn a_partition_key_picks_the_shard_for_every_operation() {
    in_both_orders(async |client| {
        let (key, partition) = (&key_on(client, 0, "/k"), &key_on(client, 2, "p"));
        client.put(key, "own").await.unwrap();
        let put = client.put(key, "moved").partition_key(partition).index("i", "s").await.unwrap();
        assert_eq!(put.shard, 2);

        for get in [client.get(key), client.get("/z").floor(), client.get("s").index("i")] {
            assert_eq!(get.partition_key(partition).await.unwrap().unwrap().value, "moved");
        }
        assert_eq!(client.list().collect().await.unwrap(), [key, key]);
        let records = client.range_scan().partition_key(partition).collect().await.unwrap();
        assert!(matches!(&records[..], [record] if record.shard == 2 && record.value == "moved"));

        assert!(client.delete(key).partition_key(partition).await.unwrap());
        client.delete_range("/", "//").partition_key(partition).await.unwrap();
        assert_eq!(value(client, key).await, "own");
    });
}

#[test]
fn an_operation_can_name_its_shard() {
    in_both_orders(async |client| {
        for shard in 0..3 {
            assert_eq!(
                client.put("/k", shard.to_string()).shard(shard).await.unwrap().shard,
                shard
            );
        }
        assert_eq!(client.get("/k").shard(1).await.unwrap().unwrap().value, "1");
        assert!(client.delete("/k").shard(0).await.unwrap());
        client.delete_range("/a", "/z").shard(1).await.unwrap();
        for (shard, keys) in [(0, 0), (1, 0), (2, 1)] {
            assert_eq!(client.list().shard(shard).collect().await.unwrap().len(), keys);
        }
        fails(client.put("/k", "").shard(7).await, ErrorKind::ShardNotFound, "\"/k\", shard 7");
        fails(client.get("/k").shard(7).await, ErrorKind::ShardNotFound, "\"/k\", shard 7");
        fails(client.list().shard(7).await, ErrorKind::ShardNotFound, "shard 7");
    });
}

#[test]
fn each_delta_of_a_sequence_adds_to_its_own_number() {
    in_both_orders(async |client| {
        for (deltas, numbers) in [(&[5][..], &[5][..]), (&[3], &[8]), (&[6, 0, 9], &[14, 0, 9])] {
            let put = client.put("/s", "v").partition_key("p").sequence(deltas.iter().copied());
            let suffix: String = numbers.iter().map(|n: &u64| format!("-{n:020}")).collect();
            assert_eq!(put.await.unwrap().key, format!("/s{suffix}"));
        }
    });
}

#[test]
fn a_put_replaces_all_index_entries_of_its_record() {
    in_both_orders(async |client| {
        client.put("/a", "1").index("tag", "x").index("tag", "z").await.unwrap();
        client.put("/b", "2").index("tag", "y").await.unwrap();
        assert_eq!(client.list().index("tag").collect().await.unwrap(), ["/a", "/b", "/a"]);
        client.put("/a", "3").index("other", "x").await.unwrap();
        assert_eq!(client.list().index("tag").collect().await.unwrap(), ["/b"]);
        assert_eq!(client.list().index("unknown").collect().await.unwrap(), [""; 0]);
    });
}

#[test]
fn a_version_can_be_overridden_and_internal_keys_listed() {
    in_both_orders(async |client| {
        let version = client.put("/a", "1").override_version(70, 7).await.unwrap().version;
        assert_eq!((version.id, version.modifications), (70, 7));

        assert_eq!(client.list().prefix("__oxia/").collect().await.unwrap(), [""; 0]);
        let internal = client.list().prefix("__oxia/").include_internal_keys();
        let keys = internal.collect().await.unwrap();
        assert_eq!(keys.iter().filter(|key| *key == "__oxia/term").count(), 3, "{keys:?}");
        assert!(keys.iter().any(|key| key.starts_with(b"__oxia/notifications/")), "{keys:?}");
    });
}

#[test]
fn absent_empty_and_set_partition_keys_hash_as_in_other_clients() {
    run(async |network| {
        let stage = stage_in(&network, 10, ORDERS[0]).await;
        let client = stage.direct().await;
        let shard = |hash: i64| hash / (i64::from(u32::MAX) / 10 + 1);
        let put = || client.put("bar", "");
        assert_eq!(put().await.unwrap().shard, shard(2_687_685_474));
        assert_eq!(put().partition_key("").await.unwrap().shard, shard(953_390_274));
        assert_eq!(put().partition_key("foo").await.unwrap().shard, shard(125_730_186));
    });
}
