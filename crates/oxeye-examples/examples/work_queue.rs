//! A producer appends jobs under sequence keys, and two workers share them.
//!
//! A worker takes a job by an ephemeral record, and deletes the job when it is done. If the worker
//! dies first, that record goes and another worker takes the job: each is done at least once.

mod common;

use std::time::Duration;

use oxeye::{Client, ErrorKind, Key, Record};
use tokio::task::JoinSet;

/// The partition key of all records, and what their keys start with.
const QUEUE: &str = "/work-queue/";
const JOBS: &str = "/work-queue/job";

fn taken(job: &Record) -> Key {
    format!("{QUEUE}taken{}", job.key).into()
}

async fn work(client: Client, name: &'static str) -> common::Result {
    let queue = client.mirror(QUEUE).await?;
    loop {
        let mut free = None;
        let has_free_job = |now: &oxeye::Snapshot| {
            let mut jobs = now.iter().filter(|record| record.key.starts_with(JOBS.as_bytes()));
            free = jobs.find(|job| now.get(taken(job)).is_none()).cloned();
            free.is_some()
        };
        queue.wait_until(has_free_job).await?;
        let Some(job) = free else { continue };
        match client.put(taken(&job), name).partition_key(QUEUE).ephemeral().if_absent().await {
            Ok(_) => finish(&client, name, &job).await?,
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            Err(error) => return Err(error.into()),
        }
        tokio::try_join!(queue.refresh(&job.key), queue.refresh(taken(&job)))?;
    }
}

async fn finish(client: &Client, name: &str, job: &Record) -> common::Result {
    // The mirror may be behind: the job can be done already, and its number be in use again.
    if let Some(job) = client.get(&job.key).partition_key(QUEUE).await? {
        tokio::time::sleep(Duration::from_millis(50)).await;
        println!("{name} has done {} ({})", job.value, job.key);
        client.delete(&job.key).partition_key(QUEUE).await?;
    }
    client.delete(taken(job)).partition_key(QUEUE).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    let (producer, mut workers) = (Client::connect(&address).await?, JoinSet::new());
    for name in ["ash", "birch"] {
        workers.spawn(work(Client::connect(&address).await?, name));
    }
    for number in 1..=6 {
        let job = format!("thumbnail {number}");
        producer.put(JOBS, job).partition_key(QUEUE).sequence([1]).await?;
    }

    let queue = producer.mirror(QUEUE).await?;
    tokio::select! {
        Some(failure) = workers.join_next() => failure??,
        empty = queue.wait_until(|now| now.is_empty()) => drop(empty?),
    }
    println!("the queue is empty");
    workers.shutdown().await;
    producer.close().await;
    Ok(())
}
