//! Work queues through dead workers, lost replies, late writes and lost data.

use oxeye::{DeadLetter, ErrorKind, Queue};
use oxeye_testkit::{Cut, Method, simulate};
use tokio::time::{sleep, timeout};

use crate::queues::{drain, take};
use crate::shared::{Intercepted, soon};
use crate::support::{Stage, millis, seconds};

#[test]
fn a_paused_worker_is_told_first_and_its_late_ack_touches_no_job() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (slow, other) = (stage.client().await.queue("q"), stage.direct().await.queue("q"));
        other.push("first").await.unwrap();
        let old = take(&slow).await;
        stage.proxy.freeze();
        let new = take(&other).await;
        assert!(old.is_lost() && (new.id(), new.attempt()) == (old.id(), 2));
        new.ack().await.unwrap();
        other.push("second").await.unwrap();

        stage.proxy.thaw();
        sleep(seconds(60)).await;
        assert_eq!(old.ack().await.unwrap_err().kind(), ErrorKind::SessionLost);
        assert_eq!(drain(&slow).await, ["second"]);
    });
}

#[test]
fn a_push_whose_reply_is_lost_is_stored_once_even_if_it_is_done_meanwhile() {
    for answered in 0..2 {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (producer, worker) =
                (stage.client().await.queue("q"), stage.direct().await.queue("q"));
            stage.proxy.calls(Method::WriteStream).delay(seconds(1));
            let lose_reply = async {
                sleep(millis(answered * 1000 + 500)).await;
                let done = drain(&worker).await;
                stage.proxy.open_calls(Method::WriteStream).cut(Cut::Reset);
                done
            };
            let (pushed, early) = tokio::join!(producer.push("job"), lose_reply);
            pushed.unwrap();
            assert_eq!(early.len() as u64, answered);
            assert_eq!([early, drain(&worker).await].concat(), ["job"]);
        });
    }
}

#[test]
fn no_write_that_arrives_late_changes_a_job_under_a_reused_number() {
    for step in ["draft", "waiting", "held", "done"] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, mut late) = (stage.client().await, Intercepted::next(&stage, step));
            let queue = client.queue("q");
            queue.push("first").await.unwrap();
            assert_eq!(drain(&queue).await, ["first"]);

            client.delete_prefix("/oxeye/queue/").await.unwrap();
            queue.push("second").await.unwrap();
            late.deliver(&stage).await;
            assert_eq!(drain(&queue).await, ["second"]);
        });
    }
}

#[test]
fn a_take_and_an_ack_whose_replies_are_lost_happen_once() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let queue = stage.client().await.queue("q");
        assert!(drain(&queue).await.is_empty());
        queue.push("job").await.unwrap();
        let fault = stage.proxy.calls(Method::WriteStream).drop_reply();
        let job = take(&queue).await;
        assert_eq!((fault.count(), job.attempt()), (1, 1));
        let fault = stage.proxy.calls(Method::WriteStream).drop_reply();
        job.ack().await.unwrap();
        assert!(fault.count() == 1 && queue.is_empty().await.unwrap());
    });
}

#[test]
fn an_unanswered_ack_is_no_success_if_the_server_has_ended_the_session_unnoticed() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (slow, other) = (stage.client().await.queue("q"), stage.direct().await.queue("q"));
        other.push("job").await.unwrap();
        let old = take(&slow).await;
        stage.proxy.calls(Method::GetNotifications).mute();
        stage.proxy.calls(Method::KeepAlive).mute();
        stage.proxy.open_calls(Method::WriteStream).mute();
        let take_over = async {
            sleep(millis(100)).await;
            stage.server.store().expire_sessions();
            let new = take(&other).await;
            stage.proxy.open_calls(Method::WriteStream).cut(Cut::Reset);
            new
        };
        let (acked, new) = tokio::join!(old.ack(), take_over);
        assert_eq!(acked.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        new.ack().await.unwrap();
    });
}

#[test]
fn a_holder_is_told_when_its_job_is_deleted_or_restored_away() {
    for restores in [false, true] {
        simulate(1, async |network| {
            let mut stage = Stage::start(&network, 1).await;
            let client = stage.client().await;
            let queue = client.queue("q");
            assert!(drain(&queue).await.is_empty());
            queue.push("job").await.unwrap();
            let backup = stage.server.store().backup();
            let job = take(&queue).await;
            assert!(timeout(seconds(60), job.lost()).await.is_err());
            match restores {
                true => stage.server.restore(&backup).await.unwrap(),
                false => drop(client.delete_prefix("/oxeye/queue/").await.unwrap()),
            }
            assert_eq!(soon(job.lost()).await.kind(), ErrorKind::LockLost);
            assert_eq!(job.ack().await.unwrap_err().kind(), ErrorKind::LockLost);
            assert_eq!(drain(&queue).await.len(), usize::from(restores));
        });
    }
}

#[test]
fn a_job_whose_ack_a_restore_has_undone_is_taken_again() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let queue = stage.client().await.queue("q");
        queue.push("job").await.unwrap();
        let job = take(&queue).await;
        let backup = stage.server.store().backup();
        job.ack().await.unwrap();
        stage.server.restore(&backup).await.unwrap();
        assert_eq!(drain(&queue).await, ["job"]);
    });
}

#[test]
fn the_draft_of_a_push_that_was_given_up_holds_nothing_up_and_is_cleared() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (producer, worker) = (stage.client().await.queue("q"), stage.direct().await);
        stage.proxy.calls(Method::WriteStream).hold_replies();
        assert!(timeout(seconds(1), producer.push("never")).await.is_err());
        let (queue, drafts) =
            (worker.queue("q"), || worker.list().prefix("/oxeye/queue/").collect());
        queue.push("job").await.unwrap();
        assert_eq!(drain(&queue).await, ["job"]);
        assert_eq!(drafts().await.unwrap().len(), 2);
        sleep(seconds(3601)).await;
        assert!(drain(&queue).await.is_empty());
        assert!(drain(&queue).await.is_empty());
        assert!(drafts().await.unwrap().len() <= 1);
    });
}

#[test]
fn a_worker_that_is_lost_while_its_session_lives_frees_its_jobs() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (queue, other) = (stage.client().await.queue("q"), stage.direct().await.queue("q"));
        queue.push("job").await.unwrap();
        let job = take(&queue).await;
        stage.proxy.calls(Method::GetNotifications).cut(oxeye_testkit::Code::PermissionDenied);
        soon(job.lost()).await;
        assert_eq!(job.ack().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert_eq!(drain(&other).await, ["job"]);
    });
}

/// Makes a dead letter of a new job.
async fn dead_letter(queue: &Queue) -> DeadLetter {
    queue.push("job").await.unwrap();
    take(&queue.clone().max_attempts(1)).await.give_back(millis(0)).await.unwrap();
    queue.dead_letters(1).await.unwrap().remove(0)
}

#[test]
fn two_requeues_push_a_letter_once_however_they_overlap() {
    for lag in 0..20 {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (one, other) = (stage.client().await.queue("q"), stage.client().await.queue("q"));
            let letter = dead_letter(&one).await;
            stage.proxy.calls(Method::ALL).delay(millis(100));
            let later = async {
                sleep(millis(lag * 50)).await;
                other.requeue(&letter).await
            };
            let outcomes = <[_; 2]>::from(tokio::join!(one.requeue(&letter), later));
            let outcomes = outcomes.map(|outcome| outcome.map_err(|error| error.kind()));
            assert!(outcomes.contains(&Ok(letter.id)), "{outcomes:?}");
            assert!(outcomes.contains(&Err(ErrorKind::Conflict)), "{outcomes:?}");
            assert_eq!(drain(&one).await, ["job"]);
            assert_eq!(one.dead_letters(1).await.unwrap(), []);
        });
    }
}

#[test]
fn a_requeue_that_stops_at_any_step_is_completed_by_the_next() {
    for (lag, wait) in (0..8).flat_map(|lag| [(lag, 1), (lag, 4000)]) {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let client = stage.client().await;
            let letter = dead_letter(&client.queue("q")).await;
            stage.proxy.calls(Method::ALL).delay(millis(100));
            drop(timeout(millis(lag * 100 + 50), client.queue("q").requeue(&letter)).await);
            client.close().await;
            sleep(seconds(wait)).await;
            let other = stage.direct().await.queue("q");
            // This clears an old draft away.
            let early = drain(&other).await.len();
            drop(other.requeue(&letter).await);
            let copies = early + drain(&other).await.len();
            assert!(copies == 1 || (wait, early, copies) == (4000, 1, 2), "{copies} at {lag}");
            assert_eq!(other.dead_letters(1).await.unwrap(), []);
        });
    }
}

#[test]
fn a_slow_second_burial_brings_no_letter_back() {
    for (lag, is_requeued) in (0..12).flat_map(|lag| [(lag, false), (lag, true)]) {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let slow = stage.client().await.queue("q").max_attempts(1);
            let other = stage.direct().await.queue("q");
            other.push("job").await.unwrap();
            let job = take(&slow).await;
            stage.proxy.calls(Method::ALL).delay_requests(millis(200));
            let overtake = async {
                sleep(millis(250 + lag * 100)).await;
                assert!(drain(&other).await.is_empty());
                let letter = other.dead_letters(1).await.unwrap().remove(0);
                match is_requeued {
                    true => assert_eq!(other.requeue(&letter).await.unwrap(), letter.id),
                    false => assert!(other.discard(&letter).await.unwrap()),
                }
            };
            tokio::join!(job.give_back(millis(0)), overtake).0.unwrap();
            sleep(seconds(60)).await;
            assert_eq!(drain(&other).await.len(), usize::from(is_requeued));
            let letters = stage.direct().await.list().prefix("/oxeye/queue/v1/q/dead");
            assert!(letters.collect().await.unwrap().is_empty(), "a letter is back at {lag}");
        });
    }
}
