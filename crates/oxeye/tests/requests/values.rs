//! Events, records and errors as values: made, shown, stored and taken apart.

use std::error::Error as _;

use oxeye::{Cursor, Error, ErrorKind, ErrorReason, Event, GapReason, Record};
use oxeye_testkit::{Code, Method, Status, simulate};
use serde_json::{from_value, json, to_value};

use crate::support::{Stage, seconds};

#[test]
fn events_display_as_one_line_and_come_back_from_json() {
    let events = [
        (Event::created("/a\n", 1, 2, 3), r#"created "/a\n" on shard 2"#),
        (Event::modified(b"\xff", 1, 2, 3), r#"modified "\xff" on shard 2"#),
        (Event::deleted("/a", 2, 3), r#"deleted "/a" on shard 2"#),
        (Event::range_deleted("/a", "/b", 2, 3), r#"deleted "/a".."/b" on shard 2"#),
        (Event::gap(2, GapReason::Trimmed), "gap (trimmed) on shard 2"),
    ];
    for (event, line) in &events {
        assert_eq!(event.to_string(), *line);
        assert_eq!(from_value::<Event>(to_value(event).unwrap()).unwrap(), *event);
    }
    let deleted = json!({"deleted": {"key": "/a", "shard": 2, "offset": 3}});
    assert_eq!(to_value(&events[2].0).unwrap(), deleted);
}

#[test]
fn records_and_cursors_come_back_from_json() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        client.put("/a", b"\0\xfe").ephemeral().await.unwrap();
        let record = client.get("/a").await.unwrap().unwrap();
        assert_eq!(record.to_string(), r"/a = \0\xfe");
        assert_eq!(from_value::<Record>(to_value(&record).unwrap()).unwrap(), record);

        let cursor = client.notifications().await.unwrap().cursor();
        assert_eq!(to_value(&cursor).unwrap(), cursor.to_string());
        assert_eq!(from_value::<Cursor>(json!(cursor.to_string())).unwrap(), cursor);
        assert!(from_value::<Cursor>(json!("")).unwrap_err().to_string().contains("empty"));
    });
}

#[test]
fn an_error_gives_its_source_its_message_and_its_reason() {
    let made = Error::new(ErrorKind::Timeout, "slow");
    assert!(made.is_transient() && made.source().is_none() && made.message() == "slow");
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().request_timeout(seconds(1)).connect().await.unwrap();
        let fault = stage.proxy.calls(Method::Read).refuse(Status::new(Code::Unavailable, "busy"));
        let error = client.get("/a").await.unwrap_err();
        assert_eq!((error.message(), error.reason()), ("no answer within 1s", None));
        assert!(error.source().unwrap().to_string().starts_with("busy"));

        fault.lift();
        let unknown = Status::new(Code::PermissionDenied, "unexpected authority");
        stage.proxy.calls(Method::Read).refuse(unknown);
        assert_eq!(client.get("/a").await.unwrap_err().reason(), Some(ErrorReason::Authority));
    });
}
