//! The corners of gets, lists and scans.

use oxeye_proto::messages::{KeyComparisonType as Comparison, *};
use oxeye_proto::method::Method;
use oxeye_server::Server;
use tonic::Code;

use crate::support::*;
use crate::wire::Wire;

async fn index_get(wire: &Wire, name: &str, key: &str, comparison: Comparison) -> String {
    let request = GetRequest { secondary_index_name: Some(bytes(name)), ..get(key, comparison) };
    let found = wire.read(0, vec![request]).await.unwrap().remove(0);
    String::from_utf8(found.key().to_vec()).unwrap()
}

#[tokio::test]
async fn an_index_shows_only_its_own_records_whatever_its_keys_hold() {
    for order in ORDERS {
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        let session = wire.create_session(0, 60_000).await.unwrap();
        for name in ["h", "i", "i2", "j"] {
            for (number, secondary) in ["", "k", "m\x01n", "x/y", "z/y/x"].into_iter().enumerate() {
                wire.put(indexed(ephemeral(format!("{name}{number}"), session), name, secondary))
                    .await;
            }
        }
        for (key, comparison, expected) in [
            ("", Comparison::Equal, "i0"),
            ("", Comparison::Lower, ""),
            ("m", Comparison::Equal, ""),
            ("m\x01n", Comparison::Equal, "i2"),
            ("n", Comparison::Ceiling, "i3"),
            ("x/y", Comparison::Higher, "i4"),
            ("x/y", Comparison::Lower, "i2"),
            ("z/y/x", Comparison::Higher, ""),
            ("z/z/z/z", Comparison::Floor, "i4"),
            ("z/z/z/z", Comparison::Ceiling, ""),
        ] {
            assert_eq!(
                index_get(&wire, "i", key, comparison).await,
                expected,
                "{key:?} {comparison:?}"
            );
        }
        assert_eq!(
            wire.list(index_range("i", "", "z/z/z/z")).await,
            ["i0", "i1", "i2", "i3", "i4"]
        );
        assert_eq!(index_get(&wire, "i1", "k", Comparison::Floor).await, "");
    }
}

#[tokio::test]
async fn keys_that_are_not_text_round_trip_and_stay_apart() {
    let keys: [&[u8]; 6] =
        [b"a/\xFF", b"a\xFF/", b"a//", b"\0", b"\xFF\xFFoxia/term", b"\xFF\xFF\xFF"];
    for order in ORDERS {
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        let session = wire.create_session(0, 60_000).await.unwrap();
        let records = keys.map(|key| {
            indexed(PutRequest { value: bytes(key), ..ephemeral(key, session) }, "i", "k")
        });
        wire.write(&puts(records)).await.unwrap();
        for request in [range("", ""), index_range("i", "k", "l")] {
            let records = wire.scan(request).await;
            assert!(records.len() == keys.len() && records.iter().all(|it| it.key == it.value));
        }
        assert!(wire.session(Method::CloseSession, 0, session).await);
        assert!(wire.list(range("", "")).await.is_empty());
        assert_eq!(wire.get(0, "__oxia/term").await.value(), b"0");
    }
}

#[tokio::test]
async fn an_unknown_comparison_is_refused_and_nothing_is_below_the_empty_key() {
    for order in ORDERS {
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        wire.put(put("a", "")).await;
        let unknown = GetRequest { comparison_type: 9, ..Default::default() };
        assert_eq!(wire.read(0, vec![unknown]).await.unwrap_err().code(), Code::InvalidArgument);
        let found =
            wire.read(0, vec![get("", Comparison::Floor), get("", Comparison::Lower)]).await;
        assert!(found.unwrap().iter().all(|get| get.status() == Status::KeyNotFound));
    }
}

/// The number of items in each message of a List, a Read and two RangeScans.
pub(crate) async fn chunk_sizes(wire: &Wire) -> [Vec<usize>; 4] {
    let long_keys = (0..70).map(|key| put(format!("k{key:02}{}", "k".repeat(32_762)), ""));
    let large_values = (0..5).map(|key| put(format!("v{key}"), vec![0; (1 << 20) - 3]));
    let small = (0..2001).map(|key| put(format!("s{key}"), ""));
    wire.write(&puts(long_keys.chain(large_values).chain(small))).await.unwrap();
    let scan = async |start, end| {
        let mut call = wire.start(Method::RangeScan, &range(start, end)).await.unwrap();
        call.rest::<RangeScanResponse>().await.unwrap().iter().map(|it| it.records.len()).collect()
    };
    let mut list = wire.start(Method::List, &range("k", "l")).await.unwrap();
    let list = list.rest::<ListResponse>().await.unwrap().iter().map(|it| it.keys.len()).collect();
    let gets = ReadRequest { shard: Some(0), gets: vec![get("v0", Comparison::Equal); 5] };
    let mut read = wire.start(Method::Read, &gets).await.unwrap();
    let read = read.rest::<ReadResponse>().await.unwrap().iter().map(|it| it.gets.len()).collect();
    [list, read, scan("v", "w").await, scan("s", "t").await]
}

#[tokio::test]
async fn a_message_is_sent_at_two_mebibytes_or_a_thousand_records() {
    let (_server, wire) = start(Server::builder()).await;
    assert_eq!(chunk_sizes(&wire).await, [&[64, 6][..], &[2, 2, 1], &[3, 2], &[1000, 1000, 1]]);
}

#[tokio::test]
async fn the_server_names_itself_to_a_get_and_to_no_range() {
    let (_server, wire) = start(Server::builder().features(V0_17_1)).await;
    assert_eq!(wire.get(0, "__oxia/oxeye-server").await.value(), b"oxeye");
    assert!(!wire.list(internal_range("", "")).await.contains(&bytes("__oxia/oxeye-server")));
}

#[tokio::test]
async fn records_show_with_their_partition_keys_only_to_a_range_that_asks() {
    for order in ORDERS {
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        let placed = |key, by| PutRequest { partition_key: Some(bytes(by)), ..put(key, "v\n") };
        wire.write(&puts([
            indexed(put("a", "1"), "i", "k l"),
            placed("b c", "p/q"),
            placed("d/e", ""),
        ]))
        .await
        .unwrap();
        let records = wire.scan(internal_range("__oxia/records/-", "__oxia/records/.")).await;
        let values: Vec<_> = records.iter().map(|record| bytes(record.value())).collect();
        assert_eq!(values, ["a\ti k%20l\n1", "b%20c p%2Fq\nv\n", "d%2Fe \nv\n"]);
        assert_eq!(records[1].version, wire.get(0, "b c").await.version);
        assert_eq!(wire.get(0, "__oxia/records/622063").await.value(), records[1].value());
        assert_eq!(wire.get(0, "__oxia/records/62").await.status(), Status::KeyNotFound);
        let after_first = [records[0].key(), b"\0"].concat();
        assert_eq!(wire.scan(internal_range(after_first, records[2].key())).await, records[1..2]);
        let others = wire.list(internal_range("", "")).await;
        assert!(!others.iter().any(|key| key.starts_with(b"__oxia/records/")));
        assert!(wire.list(range("__oxia/records/-", "")).await.is_empty());
    }
}

#[tokio::test]
async fn records_with_their_partition_keys_are_picked_by_any_prefix() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word = |most| -> Vec<u8> {
        (0..random.usize(..=most)).map(|_| random.choice(*b"ab//\0\xFF").unwrap()).collect()
    };
    for order in ORDERS {
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        wire.write(&puts((0..300).map(|_| put(word(5), "")))).await.unwrap();
        let keys = wire.list(range("", "")).await;
        for prefix in (0..100).map(|_| word(3)).chain([b"__oxia/".into()]) {
            let digits: String = prefix.iter().map(|byte| format!("{byte:02x}")).collect();
            let [start, end] = ['-', '.'].map(|mark| format!("__oxia/records/{digits}{mark}"));
            let found = wire.scan(internal_range(start, end)).await.into_iter();
            let found =
                found.map(|it| oxeye_proto::internal::unescape(it.value().trim_ascii_end()));
            let wanted = keys.iter().filter(|key| key.starts_with(&prefix)).map(|key| key.to_vec());
            assert_eq!(found.collect::<Vec<_>>(), wanted.collect::<Vec<_>>(), "{prefix:?}");
        }
    }
}
