//! Finding a namespace's key order (W5).

use std::sync::atomic::Ordering::Relaxed;

use oxeye_proto::hash::HashRange;
use oxeye_proto::method::Method;

use super::direct::{finds_internal_keys, hidden};
use crate::context::Context;
use crate::routing::retry;
use crate::sync::lock;
use crate::{Error, ErrorKind, KeyOrder, Result};

/// What the server shows, or else what the user has stated.
pub(crate) async fn find_order(context: &Context) -> Result<KeyOrder> {
    let Some(stated) = context.config.key_order else { return ask_server(context).await };
    let named = context.router.current().and_then(|map| map.order);
    let shown = match named {
        None if context.hides_key_order.load(Relaxed) => return Ok(stated),
        _ => ask_server(context).await,
    };
    match shown {
        Ok(shown) if shown != stated => Err(Error::config(format_args!(
            "`key_order` is {stated:?}, but the server says that it is {shown:?}"
        ))),
        Err(error) if error.is_transient() || error.kind() == ErrorKind::ShardNotFound => {
            Err(error)
        }
        shown => {
            context.hides_key_order.store(shown.is_err(), Relaxed);
            Ok(stated)
        }
    }
}

/// v0.17.1 does not name the order. But `__oxia/term-options`, which every shard has, lies between
/// two keys with one more slash only under the natural order.
async fn ask_server(context: &Context) -> Result<KeyOrder> {
    let Context { router, config, .. } = context;
    let named = router.map(config.request_timeout).await?.order;
    if let Some(order) = named.or(*lock(&router.probed_order)) {
        return Ok(order);
    }
    // Any shard can tell, so one that is down need not be waited for.
    let shards = router.owners(HashRange::ALL, config.request_timeout).await?;
    let step = shards.len().div_ceil(3);
    let probes = shards.into_iter().step_by(step).map(|shard| {
        Box::pin(retry(context, shard, config.request_timeout, move |address| async move {
            let finds =
                |range| finds_internal_keys(context, (&address, shard), Method::List, range);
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
