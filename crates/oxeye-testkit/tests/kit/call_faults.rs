use std::time::Duration;

use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::internal::COMMIT_OFFSET;
use oxeye_testkit::internal::proto::messages::{
    GetRequest, GetSequenceUpdatesRequest, GetSequenceUpdatesResponse, HealthCheckRequest,
    HealthCheckResponse, ListResponse, PutRequest, RangeRequest, ReadRequest, WriteRequest,
};
use oxeye_testkit::{Code, Cut, End, Method, Reason, Status};
use tokio::time::Instant;

use crate::support::{code, is_silent, puts, subscribe, with_proxy};

#[test]
fn a_muted_call_is_silent_while_others_work_and_loses_nothing() {
    with_proxy(async |bench| {
        let mut muted = subscribe(&bench.client, 0).await;
        let fault = bench.proxy.open_calls(Method::GetNotifications).mute();
        let mut later = subscribe(&bench.client, 0).await;
        bench.client.put(0, "a", "").await.unwrap();
        assert_eq!(later.next().await.unwrap().offset, 0);
        assert!(is_silent(muted.next()).await);
        assert_eq!(fault.count(), 1);
        fault.lift();
        assert_eq!(muted.next().await.unwrap().offset, 0);
    });
}

#[test]
fn a_muted_new_call_does_not_reach_the_server() {
    with_proxy(async |bench| {
        bench.proxy.new_calls(Method::Write).mute();
        assert!(is_silent(bench.client.put(0, "a", "")).await);
        bench.proxy.open_calls(Method::Write).wait_for(0).await;
        bench.proxy.lift_all();
        bench.client.put(0, "b", "").await.unwrap();
        assert_eq!(bench.client.get(0, "a").await, Ok(None));
    });
}

#[test]
fn a_muted_write_stream_holds_its_sender_back() {
    with_proxy(async |bench| {
        bench.proxy.calls(Method::WriteStream).mute();
        let mut stream = bench.client.write_stream(0).await.unwrap();
        let put = PutRequest { value: vec![0; 1 << 20].into(), ..Default::default() };
        let request = WriteRequest { puts: vec![put], ..Default::default() };
        let mut sent = 0;
        while sent < 16 && !is_silent(stream.send(&request)).await {
            sent += 1;
        }
        assert!(sent <= 3, "the proxy took {sent} MiB");
    });
}

#[test]
fn a_call_can_be_cut_in_each_way() {
    with_proxy(async |bench| {
        let status = Status::from(Reason::ResourceUnavailable);
        for (cut, end) in [
            (Cut::Reset, End::Reset),
            (Cut::NoStatus, End::NoStatus),
            (Code::Ok.into(), End::Status(Code::Ok.into())),
            (status.clone().into(), End::Status(status)),
        ] {
            let calls = bench.proxy.new_calls(Method::GetNotifications);
            let mut confirmed = subscribe(&bench.client, 0).await;
            let mut headless = bench.client.notifications(0, Some(-1)).await.unwrap();
            calls.wait_for(2).await;
            bench.proxy.open_calls(Method::GetNotifications).cut(cut);
            assert_eq!(confirmed.next().await, Err(end.clone()));
            assert_eq!(headless.next().await, Err(end.clone()));
            assert!(calls.log().iter().all(|call| call.end.as_ref() == Some(&end)));
        }
    });
}

#[test]
fn a_call_can_be_cut_after_some_messages_or_rows() {
    with_proxy(async |bench| {
        bench.direct.write(&puts(0, (0..1000).map(|n| format!("{n:04}")))).await.unwrap();
        bench.direct.put(0, "z", "").await.unwrap();
        let all = RangeRequest { shard: Some(0), ..Default::default() };
        bench.proxy.new_calls(Method::List).times(1).cut_after_rows(400, Cut::NoStatus);
        let mut list = bench.client.call::<ListResponse>(Method::List, &all).await.unwrap();
        assert_eq!(list.next().await.unwrap().keys.len(), 400);
        assert_eq!(list.next().await, Err(End::NoStatus));
        assert_eq!(bench.client.list(&all).await.unwrap().len(), 1001);

        bench.proxy.new_calls(Method::GetNotifications).cut_after_messages(1, Cut::Reset);
        let mut call = bench.client.notifications(0, Some(-1)).await.unwrap();
        assert_eq!(call.next().await.unwrap().offset, 0);
        assert_eq!(call.next().await, Err(End::Reset));
    });
}

#[test]
fn delays_hold_back_replies_or_requests() {
    with_proxy(async |bench| {
        let delay = Duration::from_millis(150);
        bench.proxy.new_calls(Method::Read).delay(delay);
        bench.proxy.new_calls(Method::Write).delay_requests(delay);
        let start = Instant::now();
        bench.client.put(0, "a", "1").await.unwrap();
        assert!(start.elapsed() >= delay);
        assert_eq!(bench.client.get(0, "a").await.unwrap().unwrap(), "1");
        assert!(start.elapsed() >= 2 * delay);
    });
}

#[test]
fn a_held_reply_comes_after_the_lift_and_its_write_applies_before() {
    with_proxy(async |bench| {
        let fault = bench.proxy.calls(Method::WriteStream).times(1).hold_replies();
        let mut stream = bench.client.write_stream(0).await.unwrap();
        stream.send(&puts(0, ["a"])).await;
        fault.fired().await;
        assert!(bench.direct.get(0, "a").await.unwrap().is_some());
        assert!(is_silent(stream.next()).await);
        fault.lift();
        assert_eq!(stream.next().await.unwrap().puts.len(), 1);
    });
}

#[test]
fn a_dropped_reply_leaves_its_write_applied() {
    with_proxy(async |bench| {
        bench.proxy.calls(Method::WRITES).drop_reply();
        let mut stream = bench.client.write_stream(0).await.unwrap();
        stream.send(&puts(0, ["a"])).await;
        assert_eq!(stream.next().await, Err(End::Reset));
        assert!(bench.direct.get(0, "a").await.unwrap().is_some());
        bench.client.put(0, "b", "").await.unwrap();
    });
}

#[test]
fn a_refusal_carries_its_reason_and_hint_in_both_forms() {
    with_proxy(async |bench| {
        let hinted = Status::from(Reason::NotLeader).with_leader("other:1");
        for (status, code) in [(hinted.clone(), Code::Aborted), (hinted.legacy(), Code::Unknown)] {
            let fault = bench.proxy.new_calls(Method::Write).shard(1).times(2).refuse(status);
            bench.client.put(0, "a", "").await.unwrap();
            for _ in 0..2 {
                let end = bench.client.put(1, "refused", "").await.unwrap_err();
                let seen = end.status().unwrap();
                assert_eq!((seen.code, seen.reason), (code, Some(Reason::NotLeader)));
                assert_eq!(seen.leader.as_deref(), Some("other:1"));
            }
            bench.client.put(1, "a", "").await.unwrap();
            assert_eq!((fault.count(), bench.client.get(1, "refused").await), (2, Ok(None)));
        }
    });
}

#[test]
fn an_open_write_stream_is_refused_at_its_next_request_after_earlier_replies() {
    with_proxy(async |bench| {
        bench.proxy.calls(Method::WriteStream).screen(|request: WriteRequest| {
            (request.puts[0].key == "b").then(|| Reason::NotLeader.into())
        });
        let mut stream = bench.client.write_stream(0).await.unwrap();
        stream.send(&puts(0, ["a"])).await;
        stream.send(&puts(0, ["b"])).await;
        assert!(stream.next().await.is_ok());
        assert_eq!(code(stream.next().await), Some(Code::Aborted));
        assert_eq!(bench.direct.get(0, "b").await, Ok(None));
    });
}

#[test]
fn the_health_service_and_internal_keys_can_be_withheld() {
    with_proxy(async |bench| {
        let request = HealthCheckRequest::default();
        let check = || bench.client.unary::<HealthCheckResponse>(Method::HealthCheck, &request);
        check().await.unwrap();
        bench.proxy.hide_health_service();
        bench.proxy.deny_internal_keys();
        assert_eq!(code(check().await), Some(Code::Unimplemented));
        assert_eq!(code(bench.client.get(0, COMMIT_OFFSET).await), Some(Code::PermissionDenied));
        assert_eq!(bench.client.get(0, "a").await, Ok(None));
    });
}

#[test]
fn a_gateway_hides_or_refuses_internal_keys_also_among_ordinary_ones() {
    with_proxy(async |bench| {
        bench.client.put(0, "a", "1").await.unwrap();
        let get = |key: &'static [u8]| GetRequest { key: key.into(), ..Default::default() };
        let mixed = ReadRequest { shard: Some(0), gets: vec![get(b"a"), get(COMMIT_OFFSET)] };
        let all =
            RangeRequest { shard: Some(0), include_internal_keys: true, ..Default::default() };
        let found = async || {
            let replies = bench.client.read(&mixed).await.unwrap();
            replies.iter().map(|reply| reply.version.is_some()).collect::<Vec<_>>()
        };
        assert_eq!(found().await, [true, true]);

        let hiding = bench.proxy.hide_internal_keys();
        assert_eq!(found().await, [true, false]);
        assert_eq!(bench.client.list(&all).await.unwrap(), ["a"]);
        hiding.lift();

        bench.proxy.deny_internal_keys();
        assert_eq!(code(bench.client.read(&mixed).await), Some(Code::PermissionDenied));
        assert_eq!(code(bench.client.list(&all).await), Some(Code::PermissionDenied));
    });
}

#[test]
fn sequence_keys_can_be_injected_into_new_and_open_calls() {
    with_proxy(async |bench| {
        bench.proxy.new_calls(Method::GetSequenceUpdates).inject_sequence_keys(["s-2", "s-1"]);
        let request = GetSequenceUpdatesRequest { shard: 0, key: "s".into() };
        let call =
            bench.client.call::<GetSequenceUpdatesResponse>(Method::GetSequenceUpdates, &request);
        let mut call = call.await.unwrap();
        assert_eq!(call.next().await.unwrap().highest_sequence_key, "s-2");
        assert_eq!(call.next().await.unwrap().highest_sequence_key, "s-1");
        bench.proxy.open_calls(Method::GetSequenceUpdates).inject_sequence_keys([""]);
        assert_eq!(call.next().await.unwrap().highest_sequence_key, "");
    });
}
