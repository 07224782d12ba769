//! Elections.

use oxeye::Leaders;
use oxeye_testkit::{Code, Method, run, simulate};
use tokio::time::timeout;

use crate::shared::{await_claims, soon};
use crate::support::{Stage, seconds};

async fn next_leader(leaders: &mut Leaders) -> Option<String> {
    soon(leaders.try_next()).await.unwrap().unwrap().map(|leader| leader.value.to_string())
}

#[test]
fn an_observer_sees_each_candidate_lead_in_turn() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let (a, b) = (stage.client().await, stage.client().await);
        let mut leaders = stage.client().await.election("e").observe().await.unwrap();
        assert_eq!(next_leader(&mut leaders).await, None);

        let _unrelated = b.lock("e").await.unwrap();
        let first = a.election("e").campaign("a").await.unwrap();
        assert_eq!(next_leader(&mut leaders).await.unwrap(), "a");
        let election = b.election("e");
        let standby = tokio::spawn(async move { election.campaign("").await.unwrap() });
        await_claims(&a, 3).await;
        assert_eq!(b.election("e").leader().await.unwrap().unwrap().token, first.token());

        first.resign().await.unwrap();
        assert_eq!(next_leader(&mut leaders).await.unwrap(), "");
        let second = soon(standby).await.unwrap();
        b.close().await;
        assert!(second.is_lost());
        assert_eq!(next_leader(&mut leaders).await, None);
    });
}

#[test]
fn a_candidate_does_not_take_its_lingering_record_for_its_own() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (a, b) = (stage.client().await.election("e"), stage.direct().await);
        let old = a.campaign("a").await.unwrap();
        let (dead, direct) = (stage.server.store().sessions()[0], b.election("e"));
        // The server goes on getting the heartbeats, but the client never hears of it.
        let deaf = stage.proxy.new_calls(Method::KeepAlive).hold_replies();
        stage.proxy.new_calls(Method::CloseSession).refuse(Code::Unavailable);
        soon(old.lost()).await;
        deaf.lift();

        let mut again = Box::pin(a.campaign("a"));
        assert!(timeout(seconds(2), &mut again).await.is_err());
        assert!(stage.server.store().sessions().contains(&dead));
        let mut rival = Box::pin(direct.campaign("b"));
        let new = tokio::select! {
            new = soon(again) => new.unwrap(),
            _ = &mut rival => panic!("the later candidate leads"),
        };
        assert!(!stage.server.store().sessions().contains(&dead) && new.token() > old.token());
        drop(old);
        assert!(timeout(seconds(60), rival).await.is_err() && !new.is_lost());
    });
}
