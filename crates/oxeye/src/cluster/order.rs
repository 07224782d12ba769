//! Finding a namespace's key order.

use std::sync::atomic::Ordering::Relaxed;

use oxeye_proto::hash::HashRange;
use oxeye_proto::method::Method;

use super::direct::{finds_internal_keys, hidden};
use crate::cluster::{Cluster, on_leader};
use crate::runtime::lock;
use crate::types::{Error, ErrorKind, KeyOrder, Result};

/// What the server shows, or else what the user has stated.
pub(crate) async fn find_order(cluster: &Cluster) -> Result<KeyOrder> {
    let Some(stated) = cluster.config.key_order else { return ask_server(cluster).await };
    let named = cluster.router.current().and_then(|map| map.order);
    let shown = match named {
        None if cluster.hides_key_order.load(Relaxed) => return Ok(stated),
        _ => ask_server(cluster).await,
    };
    match shown {
        Ok(shown) if shown != stated => Err(Error::config(format_args!(
            "`key_order` is {stated:?}, but the server says that it is {shown:?}"
        ))),
        Err(error) if error.is_transient_or_split() => Err(error),
        shown => {
            cluster.hides_key_order.store(shown.is_err(), Relaxed);
            Ok(stated)
        }
    }
}

/// v0.17.1 does not name the order. But `__oxia/term-options`, which every shard has, lies between
/// two keys with one more slash only under the natural order.
async fn ask_server(cluster: &Cluster) -> Result<KeyOrder> {
    let Cluster { router, config, .. } = cluster;
    let named = router.map(config.request_timeout).await?.order;
    if let Some(order) = named.or(*lock(&router.probed_order)) {
        return Ok(order);
    }
    // Any shard can tell, so one that is down need not be waited for.
    let shards = cluster.owners(HashRange::ALL).await?;
    let step = shards.len().div_ceil(3);
    let probes = shards.into_iter().step_by(step).map(|shard| {
        Box::pin(on_leader(cluster, shard, config.request_timeout, move |address| async move {
            let finds =
                |range| finds_internal_keys(cluster, (&address, shard), Method::List, range);
            // Finding nothing in the first range means something only if the second has the key.
            if finds((b"__oxia/term-/", b"__oxia/term./")).await? {
                Ok(KeyOrder::Natural)
            } else if finds((b"__oxia/term-", b"__oxia/term.")).await? {
                Ok(KeyOrder::Hierarchical)
            } else {
                Err(hidden())
            }
        }))
    });
    let order = match futures_util::future::select_ok(probes).await {
        Ok((order, _)) => order,
        Err(error)
            if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported) =>
        {
            let advice = "cannot find the key order; state it with `ClientBuilder::key_order`";
            return Err(Error::new(error.kind(), advice).because(error));
        }
        Err(error) => return Err(error),
    };
    Ok(*lock(&router.probed_order).insert(order))
}
