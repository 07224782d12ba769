//! Merges the shards' rows into the namespace's key order.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use super::shard_scan::{Row, ShardScan};
use crate::cluster::{Cluster, ShardKey, direct};
use crate::requests::request;
use crate::types::{Error, KeyOrder, Result};

const ROWS_PER_CHUNK: usize = 1000;

/// A shard's next row. The greatest `Head` is the least key, as a max-heap needs.
struct Head {
    key: Bytes,
    shard: usize,
    order: KeyOrder,
}

/// Sends the rows in chunks, of which none is empty.
pub(super) async fn run<T: Row>(
    cluster: &Arc<Cluster>,
    selection: &Arc<request::Scan>,

    chunks: &mpsc::Sender<Result<Vec<T>>>,
) -> Result<()> {
    selection.validate()?;
    let (mut scans, order) = super::on_shards(cluster, &selection.target, |shards| async move {
        let reads_batches = |order| T::VALUES && selection.selects_batches(order);
        let matters = shards.len() > 1
            || selection.depends_on_order()
            || reads_batches(KeyOrder::Hierarchical) != reads_batches(KeyOrder::Natural);
        let order = if matters { cluster.key_order().await? } else { KeyOrder::Hierarchical };
        if reads_batches(order) {
            try_join_all(shards.iter().map(|shard| check_batches_are_safe(cluster, *shard)))
                .await?;
        }
        let scan = |shard| ShardScan::<T>::new(cluster.clone(), shard, selection.clone(), order);
        let mut scans: Vec<_> = shards.into_iter().map(scan).collect();
        try_join_all(scans.iter_mut().map(ShardScan::fill)).await?;
        Ok((scans, order))
    })
    .await?;
    let head =
        |scan: &ShardScan<T>, shard| Some(Head { key: scan.rows.front()?.0.clone(), shard, order });
    let mut heads: BinaryHeap<_> =
        scans.iter().zip(0..).filter_map(|(scan, i)| head(scan, i)).collect();
    let mut chunk = Vec::new();
    while let Some(Head { shard, .. }) = heads.pop() {
        let scan = &mut scans[shard];
        chunk.extend(scan.rows.pop_front().map(|(_, row)| row));
        if scan.rows.is_empty() || chunk.len() == ROWS_PER_CHUNK {
            let _ = chunks.send(Ok(std::mem::take(&mut chunk))).await;
            scan.fill().await?;
        }
        heads.extend(head(scan, shard));
    }
    scans.into_iter().try_for_each(ShardScan::finish)
}

/// v0.17.1 sends the values of stored batches from memory that it has freed.
async fn check_batches_are_safe(cluster: &Cluster, shard: ShardKey) -> Result<()> {
    let why = "a scan of the values under `__oxia/notifications/` can crash Oxia: list those keys, \
        or keep the scan's range or prefix clear of them";
    if direct::is_oxeye(cluster, shard).await? { Ok(()) } else { Err(Error::invalid(why)) }
}

impl Ord for Head {
    fn cmp(&self, other: &Self) -> Ordering {
        self.order.compare(&other.key, &self.key).then(other.shard.cmp(&self.shard))
    }
}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Head {}
