//! Live values and maps.

use oxeye::{ErrorKind, LiveEvent, Result};
use oxeye_testkit::{Code, Method, run, simulate};

use crate::shared::soon;
use crate::support::Stage;

/// The next event, as `key=value`, `-key` or `key!`.
async fn show(next: impl Future<Output = Result<Option<LiveEvent<u32>>>>) -> String {
    match soon(next).await.unwrap().unwrap() {
        LiveEvent::Set { key, value, .. } => format!("{key}={value}"),
        LiveEvent::Removed { key, .. } => format!("-{key}"),
        LiveEvent::Invalid { key, error, .. } if error.key() == Some(&key) => format!("{key}!"),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_bad_value_is_reported_and_the_last_good_one_stays() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let (client, operator) = (stage.client().await, stage.client().await);
        operator.put("/limit", "ten").await.unwrap();
        let limit = client.watch_json::<u32>("/limit").await.unwrap();
        assert_eq!(limit.get().unwrap_err().kind(), ErrorKind::InvalidValue);
        assert_eq!(show(limit.try_next()).await, "/limit!");
        for (value, event, good) in
            [("10\r\n", "/limit=10", 10), ("-1", "/limit!", 10), ("20", "/limit=20", 20)]
        {
            operator.put("/limit/sibling", "1").await.unwrap();
            operator.put("/limit", value).await.unwrap();
            assert_eq!(show(limit.try_next()).await, event);
            assert_eq!(limit.get().unwrap(), Some(good.into()));
            assert_eq!(limit.error().is_some(), event.ends_with('!'));
        }
        operator.delete_range("/a", "/z").await.unwrap();
        assert_eq!((&*show(limit.try_next()).await, limit.get().unwrap()), ("-/limit", None));

        limit.clone().close().await;
        assert!(limit.try_next().await.unwrap().is_none() && limit.status().closed);
        assert_eq!(limit.get().unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn a_map_keeps_each_keys_last_good_value_while_nobody_reads_its_events() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        client.put("/c/a", "1").await.unwrap();
        client.put("/c/deep/b", "2").await.unwrap();
        let map = client.mirror_json::<u32>("/c/").await.unwrap();
        client.put("/c/a", "{").await.unwrap();
        client.put("/c/last", "3").await.unwrap();
        soon(async {
            while map.get("/c/last").unwrap().is_none() || map.errors().is_empty() {
                tokio::time::sleep(crate::support::millis(10)).await;
            }
        })
        .await;
        let values = map.entries().unwrap().into_iter().map(|(_, value)| *value);
        assert!(values.eq([1, 2, 3]) && map.errors()[0].key().unwrap() == "/c/a");
        assert_eq!(
            [show(map.try_next()).await, show(map.try_next()).await],
            ["/c/a!", "/c/last=3"]
        );
        assert_eq!(map.get("/elsewhere").unwrap_err().kind(), ErrorKind::InvalidArgument);
        client.close().await;
        assert!(map.try_next().await.unwrap().is_none() && map.entries().is_err());
    });
}

#[test]
fn a_watch_follows_a_restore_and_ends_with_a_lasting_refusal() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/k", "1").await.unwrap();
        let backup = stage.server.store().backup();
        client.put("/k", "2").await.unwrap();
        let (value, map) =
            (client.watch_json::<u32>("/k").await.unwrap(), client.mirror_json("/").await.unwrap());
        stage.server.restore(&backup).await.unwrap();
        assert_eq!([show(value.try_next()).await, show(map.try_next()).await], ["/k=1"; 2]);

        stage.proxy.calls(Method::ALL).cut(Code::Unauthenticated);
        let endings = [soon(value.try_next()).await, soon(map.try_next()).await];
        assert_eq!(endings.map(|it| it.unwrap_err().kind()), [ErrorKind::Unauthenticated; 2]);
        assert!(value.get().is_err() && value.status().failure.is_some());
    });
}
