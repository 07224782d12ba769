//! Finding a namespace's key order (W5).

use bytes::Bytes;
use oxeye_proto::frame;
use oxeye_proto::hash::HashRange;
use oxeye_proto::messages::RangeRequest;
use oxeye_proto::method::Method;

use crate::context::Context;
use crate::routing::retry;
use crate::sync::lock;
use crate::{Error, ErrorKind, KeyOrder, Result};

/// v0.17.1 does not name the order. But `__oxia/term-options`, which every shard has, lies between
/// two keys with one more slash only under the natural order.
pub(crate) async fn find_order(context: &Context) -> Result<KeyOrder> {
    let Context { router, pool, config, .. } = context;
    let named = router.map(config.request_timeout).await?.order;
    if let Some(order) = named.or(*lock(&router.probed_order)) {
        return Ok(order);
    }
    // Any shard can tell, so one that is down need not be waited for.
    let shards = router.owners(HashRange::ALL, config.request_timeout).await?;
    let step = shards.len().div_ceil(3);
    let probes = shards.into_iter().step_by(step).map(|shard| {
        Box::pin(retry(context, shard, config.request_timeout, move |address| async move {
            let finds = |start: &'static [u8], end: &'static [u8]| {
                let request = frame::encode(&RangeRequest {
                    shard: Some(shard.id),
                    start_inclusive: Bytes::from_static(start),
                    end_exclusive: Bytes::from_static(end),
                    secondary_index_name: None,
                    include_internal_keys: true,
                    end_inclusive: false,
                });
                let call = pool.call(&address, Method::List, request);
                async {
                    Ok::<_, Error>(
                        call.await?.message().await?.is_some_and(|keys| !keys.is_empty()),
                    )
                }
            };
            if finds(b"__oxia/term-/", b"__oxia/term./").await? {
                Ok(KeyOrder::Natural)
            } else if finds(b"__oxia/term-", b"__oxia/term.").await? {
                Ok(KeyOrder::Hierarchical)
            } else {
                Err(Error::new(ErrorKind::Unsupported, "the server lists no internal keys"))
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
