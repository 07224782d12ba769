//! The methods that stay open and report changes.

use std::future::pending;

use oxeye_proto::messages::{GetSequenceUpdatesRequest, GetSequenceUpdatesResponse};
use oxeye_proto::messages::{HealthCheckRequest, HealthCheckResponse, ServingStatus};
use oxeye_proto::messages::{
    Int32HashRange, KeySorting, NamespaceShardsAssignment, ShardAssignment,
};
use oxeye_proto::messages::{NotificationBatch, NotificationsRequest};
use oxeye_proto::messages::{ShardAssignments, ShardAssignmentsRequest, ShardKeyRouter};
use oxeye_proto::method::Method;
use oxeye_proto::order::KeyOrder;
use oxeye_proto::refusal::{Reason, Refusal};
use tonic::Status;

use super::admission;
use super::call::{Call, while_open};
use super::methods::{health_report, is_known_service};
use crate::budget::Room;
use crate::machine::View;
use crate::node::Node;
use crate::store::catalog::DEFAULT_NAMESPACE;

/// So many namespaces are named to a caller who asks for another.
const NAMED_NAMESPACES: usize = 10;

pub(super) async fn assignments(
    call: &Call<'_>,
    request: ShardAssignmentsRequest,
) -> Result<(), Status> {
    let name = if request.namespace.is_empty() { DEFAULT_NAMESPACE } else { &request.namespace };
    let served = || call.node.settings.namespaces.iter().map(|namespace| &*namespace.name);
    if !served().any(|served| served == name) {
        let some: Vec<_> = served().take(NAMED_NAMESPACES).collect();
        let more = if served().len() > some.len() { " and others" } else { "" };
        let message = format!("this server's namespaces are {}{more}", some.join(", "));
        return Err(Refusal::from(Reason::NamespaceNotFound).into_status(message));
    }
    let leader = admission::authority(call.head)?;
    while !call.term.is_cancelled() {
        let changed = call.node.layout_changed.notified();
        call.replies.send(&current_assignments(call.node, name, leader)).await?;
        changed.await;
    }
    Ok(())
}

fn current_assignments(node: &Node, name: &str, leader: &str) -> ShardAssignments {
    let live = node.live();
    let shards = live.shards.values().filter(|shard| *shard.placement.namespace == *name);
    let assignments = shards.map(|shard| ShardAssignment {
        shard: shard.id(),
        leader: leader.to_owned(),
        int32_hash_range: Some(Int32HashRange {
            min_hash_inclusive: shard.placement.range.min,
            max_hash_inclusive: shard.placement.range.max,
        }),
    });
    let key_sorting = match node.settings.order {
        _ if !node.settings.features.newer_fields => KeySorting::Unknown,
        KeyOrder::Hierarchical => KeySorting::Hierarchical,
        KeyOrder::Natural => KeySorting::Natural,
    };
    let namespace = NamespaceShardsAssignment {
        assignments: assignments.collect(),
        shard_key_router: ShardKeyRouter::Xxhash3.into(),
        key_sorting: key_sorting.into(),
    };
    ShardAssignments { namespaces: [(name.into(), namespace)].into(), ..Default::default() }
}

/// Each subscriber reads from the store at its own pace, so a slow one holds up nobody.
pub(super) async fn notifications(
    call: &Call<'_>,
    request: NotificationsRequest,
) -> Result<(), Status> {
    let (node, shard) = (call.node, call.node.shard(request.shard)?);
    if !node.settings.notifications {
        return Err(
            Refusal::from(Reason::NotificationsNotEnabled).into_status("notifications are off")
        );
    }
    while_open(&shard, Method::GetNotifications, async {
        let mut offset = match request.start_offset_exclusive {
            Some(offset) => offset,
            None => node.read(node.snapshot(), shard.keys, |view| view.latest_offset()).await?,
        };
        if request.start_offset_exclusive.is_none() || node.settings.features.confirms_resumed_calls
        {
            let confirmation =
                NotificationBatch { shard: shard.id(), offset, ..Default::default() };
            call.replies.send(&confirmation).await?;
        }
        let mut room = Room::new(node.budget.clone());
        loop {
            let committed = shard.committed.notified();
            let step = move |view: View<'_>| Ok((view.batches(offset, &mut room)?, room));
            let batches;
            (batches, room) = node.read(node.snapshot(), shard.keys, step).await?;
            if room.is_short() {
                room.wait().await?;
                continue;
            }
            let charge = std::mem::replace(&mut room, Room::new(node.budget.clone())).into_charge();
            offset = batches.through;
            match batches.frames.is_empty() {
                true => drop(charge),
                false => call.replies.push(batches.frames.into(), charge)?,
            }
            call.replies.room().await?;
            if !batches.has_more {
                committed.await;
            }
        }
    })
    .await
}

pub(super) async fn sequence(
    call: &Call<'_>,
    request: GetSequenceUpdatesRequest,
) -> Result<(), Status> {
    let (shard, prefix) = (call.node.shard(request.shard)?, request.key);
    while_open(&shard, Method::GetSequenceUpdates, async {
        // Under one lock, so that every key is either in the snapshot or announced later.
        let (store, mut watch) = {
            let live = call.node.live();
            (live.store.clone(), shard.watch_sequence(prefix.clone()))
        };
        let highest =
            call.node.read(store, shard.keys, move |view| view.highest_in_sequence(&prefix));
        let mut highest_sequence_key = match highest.await? {
            Some(key) => key.into(),
            None => watch.next().await,
        };
        loop {
            call.replies.send(&GetSequenceUpdatesResponse { highest_sequence_key }).await?;
            highest_sequence_key = watch.next().await;
        }
    })
    .await
}

pub(super) async fn health(call: &Call<'_>, request: HealthCheckRequest) -> Result<(), Status> {
    if !is_known_service(&request) {
        let status = ServingStatus::ServiceUnknown.into();
        call.replies.send(&HealthCheckResponse { status }).await?;
        return pending().await;
    }
    let mut is_good = call.node.health.is_good();
    loop {
        call.replies.send(&health_report(is_good)).await?;
        match call.term.run_until_cancelled(call.node.health.until(!is_good)).await {
            Some(_) => is_good = !is_good,
            None if is_good => return call.replies.send(&health_report(false)).await,
            None => return Ok(()),
        }
    }
}
