//! Hands a write to its lane, at once or when there is room for it.

use super::job::WriteJob;
use crate::reply::{Decode, Receiver};
use crate::{Client, Reply, Result};

/// Fixes the place of `job` in the order, whether or not the reply is polled.
#[inline]
pub(super) fn submit<T: Decode>(client: Client, job: WriteJob, receiver: Receiver) -> Reply<T> {
    let (context, key, size) = (client.context(), job.key.clone(), job.size());
    match context.writes.submit(context, job, size) {
        None => Reply::queued(client, key, receiver),
        Some(admission) => Reply::boxed(async move {
            admission.wait().await.map_err(|error| error.for_key(&key))?;
            Reply::queued(client, key, receiver).await
        }),
    }
}

/// The same, but it returns only when the job has its room.
pub(super) async fn send<T: Decode>(
    client: Client,
    job: WriteJob,
    receiver: Receiver,
) -> Result<Reply<T>> {
    let (context, key, size) = (client.context(), job.key.clone(), job.size());
    if let Some(admission) = context.writes.submit(context, job, size) {
        admission.wait().await.map_err(|error| error.for_key(&key))?;
    }
    Ok(Reply::queued(client, key, receiver))
}
