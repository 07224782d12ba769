//! Staying leader, and fenced writes.

use std::cell::{Cell, RefCell};
use std::future::pending;

use oxeye::ErrorKind;
use oxeye_testkit::{Method, run, simulate};
use tokio::time::{sleep, timeout};

use crate::shared::{Intercepted, queue_of, soon};
use crate::support::{Stage, seconds};

struct Running<'a>(&'a Cell<bool>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.set(false);
    }
}

#[test]
fn a_job_is_cancelled_before_the_rival_leads_and_runs_again_at_the_next_lead() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (own, rival) = (stage.client().await.election("e"), stage.direct().await.election("e"));
        let (is_running, leads) = (Cell::new(false), RefCell::new(Vec::new()));
        let lead = own.lead("a", async |lead| {
            is_running.set(true);
            let _running = Running(&is_running);
            // A handle that outlives the job must not keep the lead.
            leads.borrow_mut().push(lead);
            if leads.borrow().len() == 1 {
                stage.proxy.freeze();
                pending::<()>().await;
            }
            "finished"
        });
        let interlude = async {
            sleep(seconds(1)).await;
            let leadership = soon(rival.campaign("b")).await.unwrap();
            assert!(!is_running.get());
            stage.proxy.thaw();
            sleep(seconds(60)).await;
            assert_eq!(leads.borrow().len(), 1);
            leadership.resign().await.unwrap();
        };
        assert_eq!(tokio::join!(lead, interlude).0.unwrap(), "finished");
        assert_eq!(rival.leader().await.unwrap(), None);

        let dropped = own.lead("a", async |lead| {
            leads.borrow_mut().push(lead);
            pending::<()>().await;
        });
        assert!(timeout(seconds(1), dropped).await.is_err());
        drop(timeout(seconds(1), rival.campaign("b")).await.unwrap().unwrap());
    });
}

#[test]
fn a_job_may_resign_by_itself_and_closing_the_client_ends_the_loop() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let election = client.election("e");
        let resigning = election.lead("a", async |lead| {
            lead.close().await.unwrap();
            sleep(seconds(1)).await;
        });
        soon(resigning).await.unwrap();
        let close = async {
            sleep(seconds(1)).await;
            client.close().await;
        };
        let (outcome, ()) = tokio::join!(election.lead("a", |_| pending::<()>()), close);
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn a_leader_changes_its_value_and_keeps_the_lead() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let (own, rival) = (stage.client().await.election("e"), stage.client().await.election("e"));
        let leadership = own.campaign("starting").await.unwrap();
        let (mut leaders, mut standby) =
            (rival.observe().await.unwrap(), Box::pin(rival.campaign("b")));
        assert_eq!(leaders.try_next().await.unwrap().unwrap().unwrap().value, "starting");
        for value in ["", "ready"] {
            leadership.set_value(value).await.unwrap();
            let leader = soon(leaders.try_next()).await.unwrap().unwrap().unwrap();
            assert!(leader.value == value && leader.token == leadership.token());
            assert!(timeout(seconds(1), &mut standby).await.is_err() && !leadership.is_lost());
        }
        leadership.close().await.unwrap();
        assert_eq!(leadership.set_value("late").await.unwrap_err().kind(), ErrorKind::LockLost);
        drop(soon(standby).await.unwrap());
    });
}

#[test]
fn a_predecessors_write_is_refused_whether_it_starts_late_or_arrives_late() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (a, b) = (stage.client().await, stage.direct().await);
        let old = a.lock("l").await.unwrap();
        old.put("/state", "first").await.unwrap();
        let mut late = Intercepted::next(&stage, "stale");
        old.put("/state", "stale").await.unwrap();

        // It hears nothing of the end of its claim, and its clock has not run out.
        stage.proxy.calls(Method::GetNotifications).mute();
        assert!(
            stage.server.store().expire_session(0, a.session(queue_of("l")).await.unwrap().id())
        );
        let new = b.lock("l").await.unwrap();
        b.update("/state", |_| "new").fenced(new.fence()).await.unwrap();
        assert!(!old.is_lost());
        assert_eq!(old.put("/state", "stale").await.unwrap_err().kind(), ErrorKind::LockLost);
        late.deliver(&stage).await;
        assert_eq!(b.get("/state").await.unwrap().unwrap().value, "new");
    });
}
