//! Updates and counters.

use futures_util::future::try_join_all;
use oxeye::{Error, ErrorKind};
use oxeye_testkit::{Cut, Method, run, simulate};
use tokio::time::sleep;

use crate::shared::Intercepted;
use crate::support::{Stage, seconds};

#[test]
fn racing_adds_each_get_a_sum_of_their_own() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let mut counters = Vec::new();
        for _ in 0..10 {
            counters.extend(std::iter::repeat_n(stage.client().await.counter("/n"), 10));
        }
        let mut sums = try_join_all(counters.iter().map(|counter| counter.add(1))).await.unwrap();
        sums.sort();
        assert!(sums.into_iter().eq(1..=100) && counters[0].get().await.unwrap() == 100);
    });
}

#[test]
fn a_counter_takes_a_typed_number_and_leaves_anything_else_alone() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let counter = client.counter("/n");
        assert_eq!(counter.get().await.unwrap(), 0);
        client.put("/n", "\u{feff}41\r\n").await.unwrap();
        assert_eq!(counter.add(-1).await.unwrap(), 40);
        assert_eq!(counter.add(i64::MAX).await.unwrap_err().kind(), ErrorKind::TooLarge);
        client.put("/n", "many").await.unwrap();
        assert_eq!(counter.add(1).await.unwrap_err().kind(), ErrorKind::InvalidValue);
        client.put("/n", "1").ephemeral().await.unwrap();
        assert_eq!(counter.add(1).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(counter.get().await.unwrap(), 1);
    });
}

#[test]
fn an_update_has_options_can_decline_and_has_a_json_form() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let written =
            client.update("/u", |_| "1").partition_key("p").index("i", "x").await.unwrap();
        assert_eq!(client.get("/u").partition_key("p").await.unwrap().unwrap(), written);
        assert_eq!(client.get("x").index("i").await.unwrap().unwrap().key, "/u");
        let kept = client.try_update("/u", |_| Ok(None)).partition_key("p").await.unwrap();
        assert_eq!(kept, Some(written));
        let refusal = client.try_update("/v", |_| Err(Error::new(ErrorKind::InvalidValue, "no")));
        assert_eq!(refusal.await.unwrap_err().message(), "no");

        let double = |old: Option<f64>| old.unwrap_or(1.0) * 2.0;
        assert_eq!(client.update_json("/j", double).await.unwrap(), 2.0);
        let unreadable = client.update_json("/j", |_| f64::NAN).await.unwrap_err();
        let mistyped = client.update_json("/j", |_| String::new()).await.unwrap_err();
        assert_eq!([unreadable.kind(), mistyped.kind()], [ErrorKind::InvalidValue; 2]);
        assert_eq!(client.update_json("/j", double).await.unwrap(), 4.0);
    });
}

#[test]
fn after_a_lost_reply_the_record_shows_the_outcome_unless_it_was_overwritten() {
    for (rivals, outcome) in [(0, Ok(2)), (1, Err(ErrorKind::OutcomeUnknown))] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (counter, rival) =
                (stage.client().await.counter("/n"), stage.direct().await.counter("/n"));
            rival.add(1).await.unwrap();
            stage.proxy.new_calls(Method::WriteStream).times(1).hold_replies();
            let lose_reply = async {
                sleep(seconds(1)).await;
                try_join_all((0..rivals).map(|_| rival.add(1))).await.unwrap();
                stage.proxy.open_calls(Method::WriteStream).cut(Cut::Reset);
            };
            assert_eq!(tokio::join!(counter.add(1), lose_reply).0.map_err(|it| it.kind()), outcome);
            assert_eq!(rival.get().await.unwrap(), 2 + rivals);
        });
    }
}

#[test]
fn a_write_that_never_came_is_made_again_even_if_a_rival_wrote_the_same_value() {
    for rivals in [0, 1] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (counter, rival) =
                (stage.client().await.counter("/n"), stage.direct().await.counter("/n"));
            rival.add(1).await.unwrap();
            let mut late = Intercepted::next(&stage, "2");
            stage.proxy.calls(Method::Read).delay(seconds(2));
            let race = async {
                sleep(seconds(1)).await;
                try_join_all((0..rivals).map(|_| rival.add(1))).await.unwrap();
            };
            assert_eq!(tokio::join!(counter.add(1), race).0.unwrap(), 2 + rivals);
            late.deliver(&stage).await;
            assert_eq!(rival.get().await.unwrap(), 2 + rivals);
        });
    }
}
