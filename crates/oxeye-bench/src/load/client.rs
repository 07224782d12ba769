//! Loads through oxeye's ordinary API, with default settings.

use std::iter::repeat_with;
use std::time::{Duration, Instant};

use oxeye::{Bulk, Client};

use super::{KEYS, Options, VALUE, Workload, count, measure, or_exit};
use crate::Result;

/// One task in this many times its operations.
const TIMED_EVERY: usize = 64;

pub(crate) async fn run(
    Options { address, workload, outstanding, seconds }: Options,
) -> Result<()> {
    let client = Client::connect(&address).await?;
    match workload {
        Workload::Read => operate(client, 100, outstanding).await?,
        Workload::Mixed => operate(client, 80, outstanding).await?,
        Workload::Write => operate(client, 0, outstanding).await?,
        Workload::BulkRead => {
            store_keys(&client).await?;
            drain(client.get_many(repeat_with(random_key)));
        }
        Workload::BulkWrite => drain(client.put_many(repeat_with(|| (random_key(), VALUE)))),
        Workload::Events | Workload::Idle => {
            let mut events = client.notifications().await?;
            tokio::spawn(async move {
                while or_exit(events.try_next().await).is_some() {
                    count(1, None);
                }
            });
        }
        Workload::Lag => {
            time_events(client, Client::builder(address).disable_subscription_max_age()).await?
        }
        Workload::LagRenewing => {
            time_events(
                client,
                Client::builder(address).subscription_max_age(Duration::from_secs(2)),
            )
            .await?;
        }
    }
    measure(seconds).await
}

#[inline]
fn random_key() -> &'static String {
    &KEYS[fastrand::usize(..KEYS.len())]
}

async fn store_keys(client: &Client) -> Result<()> {
    client.put_many(KEYS.iter().map(|key| (key, VALUE))).await?;
    Ok(())
}

fn drain<T: Send + 'static>(mut results: Bulk<'static, T>) {
    tokio::spawn(async move {
        while let Some(result) = results.next().await {
            or_exit(result);
            count(1, None);
        }
    });
}

/// Keeps `outstanding` operations going, each with a task and a future of its own.
async fn operate(client: Client, read_percent: u8, outstanding: usize) -> Result<()> {
    store_keys(&client).await?;
    for task in 0..outstanding {
        let client = client.clone();
        tokio::spawn(async move {
            loop {
                let key = random_key();
                let start = task.is_multiple_of(TIMED_EVERY).then(Instant::now);
                if fastrand::u8(..100) < read_percent {
                    or_exit(client.get(key).await);
                } else {
                    or_exit(client.put(key, VALUE).await);
                }
                count(1, start.map(|start| start.elapsed()));
            }
        });
    }
    Ok(())
}

/// Writes one key at a time. An event that comes before its write's reply counts as no lag.
async fn time_events(writer: Client, subscriber: oxeye::ClientBuilder) -> Result<()> {
    let mut events = subscriber.connect().await?.notifications().await?;
    tokio::spawn(async move {
        loop {
            let key = random_key();
            or_exit(writer.put(key, VALUE).await);
            let replied = Instant::now();
            while or_exit(events.try_next().await)
                .is_some_and(|event| event.key().is_none_or(|own| own != key))
            {}
            count(1, Some(replied.elapsed()));
        }
    });
    Ok(())
}
