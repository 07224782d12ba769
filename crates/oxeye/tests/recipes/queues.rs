//! Work queues.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use oxeye::{Client, ErrorKind, Job, MAX_JOB_BYTES, Queue, Value};
use oxeye_testkit::{KeyOrder, Method, TestServer, run, simulate};
use tokio::time::{Instant, sleep, timeout};

use crate::shared::soon;
use crate::support::{Stage, millis, seconds};

pub(crate) async fn take(queue: &Queue) -> Job {
    soon(queue.take()).await.unwrap()
}

pub(crate) async fn push_numbers(queue: &Queue, count: usize) {
    try_join_all((0..count).map(|number| queue.push(number.to_string()))).await.unwrap();
}

/// Acknowledges every job, and returns their values.
pub(crate) async fn drain(queue: &Queue) -> Vec<Value> {
    let mut values = Vec::new();
    while let Some(job) = soon(queue.take_unless_empty()).await.unwrap() {
        values.push(job.value().clone());
        job.ack().await.unwrap();
    }
    values
}

/// Waiting, delayed, held and dead.
async fn counts(queue: &Queue) -> [u64; 4] {
    let counts = queue.counts().await.unwrap();
    [counts.waiting, counts.delayed, counts.held, counts.dead]
}

async fn records(client: &Client) -> usize {
    client.list().prefix("/oxeye/queue/").collect().await.unwrap().len()
}

#[test]
fn jobs_come_oldest_first_in_either_key_order_and_leave_one_record() {
    for order in [KeyOrder::Hierarchical, KeyOrder::Natural] {
        run(async |network| {
            let stage =
                Stage::with(&network, TestServer::builder().shards(3).key_order(order)).await;
            let (producer, worker) = (stage.client().await, stage.client().await);
            let queue = producer.queue("a/b");
            assert!(soon(queue.take_unless_empty()).await.unwrap().is_none());
            push_numbers(&queue, 300).await;
            assert_eq!((queue.len().await.unwrap(), queue.is_empty().await.unwrap()), (300, false));
            assert!(producer.queue("a").is_empty().await.unwrap());

            let values = drain(&worker.queue("a/b")).await;
            assert_eq!(values, Vec::from_iter((0..300).map(|number| number.to_string())));
            assert_eq!((queue.len().await.unwrap(), records(&producer).await), (0, 1));
        });
    }
}

#[test]
fn a_waiting_worker_gets_any_bytes_at_once_and_a_job_past_the_limit_is_refused() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let (producer, worker) = (stage.client().await.queue("q"), stage.client().await.queue("q"));
        for value in [&b""[..], b"done 0 0\n\xff\0", &vec![7; MAX_JOB_BYTES]] {
            let (job, id) = tokio::join!(take(&worker), producer.push(value));
            assert!(job.value() == value && (job.id(), job.attempt()) == (id.unwrap(), 1));
            job.ack().await.unwrap();
            job.ack().await.unwrap();
            assert!(job.is_lost());
            assert_eq!(
                job.give_back(millis(0)).await.unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
        }
        let refused = producer.push(vec![0; MAX_JOB_BYTES + 1]).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::TooLarge);
    });
}

#[test]
fn a_job_that_is_given_back_keeps_its_place_and_its_delay_outlasts_its_worker() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, other) = (stage.client().await, stage.client().await.queue("q"));
        let queue = client.queue("q");
        push_numbers(&queue, 2).await;
        take(&queue).await.give_back(Duration::ZERO).await.unwrap();
        let (job, since) = (take(&queue).await, Instant::now());
        assert!(job.value() == "0" && job.attempt() == 2);
        assert_eq!(counts(&queue).await, [1, 0, 1, 0]);
        job.give_back(seconds(2)).await.unwrap();
        client.close().await;

        take(&other).await.give_back(Duration::MAX).await.unwrap();
        let job = take(&other).await;
        assert!(job.value() == "0" && job.attempt() == 3 && since.elapsed() >= seconds(2));
        assert_eq!(counts(&other).await, [0, 1, 1, 0]);
        drop(job);
        assert_eq!(take(&other).await.attempt(), 4);
    });
}

#[test]
fn a_job_that_keeps_failing_or_killing_its_worker_becomes_a_dead_letter() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let queue = stage.client().await.queue("q").max_attempts(2);
        let failing = queue.push("fails").await.unwrap();
        queue.push("kills").await.unwrap();
        for _ in 0..2 {
            take(&queue).await.give_back(Duration::ZERO).await.unwrap();
        }
        for attempt in 1..=2 {
            let doomed = stage.client().await;
            let job = take(&doomed.queue("q")).await;
            assert!(job.value() == "kills" && job.attempt() == attempt);
            doomed.close().await;
        }
        assert!(drain(&queue).await.is_empty());
        assert_eq!(counts(&queue).await, [0, 0, 0, 2]);

        let letters = queue.dead_letters(10).await.unwrap();
        assert_eq!(letters[..1], queue.dead_letters(1).await.unwrap());
        assert!(
            (letters[0].id, letters[0].attempts) == (failing, 2) && letters[1].value == "kills"
        );
        let foreign = stage.client().await.queue("other").discard(&letters[0]).await;
        assert_eq!(foreign.unwrap_err().kind(), ErrorKind::InvalidArgument);
        queue.requeue(&letters[0]).await.unwrap();
        assert_eq!(queue.requeue(&letters[0]).await.unwrap_err().kind(), ErrorKind::Conflict);
        assert!(queue.discard(&letters[1]).await.unwrap());
        assert_eq!(counts(&queue).await, [1, 0, 0, 0]);
        let job = take(&queue).await;
        assert_eq!((job.id(), job.attempt()), (failing, 1));
    });
}

#[test]
fn racing_workers_do_each_job_once() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let mut workers = Vec::new();
        for _ in 0..4 {
            workers.extend(std::iter::repeat_n(stage.client().await.queue("q"), 3));
        }
        push_numbers(&workers[0], 300).await;
        let done = join_all(workers.iter().map(drain)).await.concat();
        assert_eq!((done.len(), BTreeSet::from_iter(&done).len()), (300, 300));
    });
}

#[test]
fn a_take_that_is_dropped_at_any_moment_costs_the_job_no_attempt() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        stage.proxy.calls(Method::ALL).delay(millis(2));
        let queue = stage.client().await.queue("q");
        for wait in 0..40 {
            queue.push("job").await.unwrap();
            let job = match timeout(millis(wait / 2), queue.take()).await {
                Ok(job) => job.unwrap(),
                Err(_) => take(&queue).await,
            };
            assert_eq!(job.attempt(), 1);
            job.ack().await.unwrap();
        }
    });
}

#[test]
fn delayed_jobs_come_back_when_they_are_due_in_any_order() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (queue, start) = (stage.direct().await.queue("q"), Instant::now());
        let delay = |job: &Job| seconds(20) - millis(job.value().to_string().parse().unwrap());
        push_numbers(&queue, 300).await;
        for _ in 0..300 {
            let job = take(&queue).await;
            job.give_back(delay(&job)).await.unwrap();
        }
        for _ in 0..300 {
            let job = take(&queue).await;
            assert!((delay(&job)..delay(&job) + millis(100)).contains(&start.elapsed()));
            job.ack().await.unwrap();
        }
    });
}

#[test]
fn an_unused_worker_leaves_nothing_open() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.queue("q").push("job").await.unwrap();
        let job = take(&client.queue("q")).await;
        sleep(seconds(60)).await;
        job.ack().await.unwrap();
        drop(job);
        sleep(seconds(11)).await;
        assert_eq!(stage.proxy.open_calls(Method::GetNotifications).count(), 0);
        assert!(crate::shared::claims(&client).await.is_empty());
    });
}

#[test]
fn a_foreign_record_among_the_jobs_is_named_and_closing_ends_a_take() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let key = "/oxeye/queue/v1/q/job-00000000000000000001";
        client.put(key, "mine").partition_key("/oxeye/holder/v1/q/entry").await.unwrap();
        let error = soon(client.queue("q").take()).await.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidValue && error.key().unwrap() == key);

        let empty = client.queue("empty");
        let close = async {
            sleep(millis(100)).await;
            client.close().await;
        };
        assert_eq!(tokio::join!(empty.take(), close).0.unwrap_err().kind(), ErrorKind::Closed);
    });
}
