//! The options of a client.

use std::time::Duration;

use oxeye::{ClientBuilder as Builder, KeyOrder};
use pyo3::prelude::*;
use pyo3::types::PyString;
use tokio_util::sync::CancellationToken;

use super::security;
use crate::bridge::Face;
use crate::convert::arguments::{
    Argument, FOR_EVER, choice, duration, entries, integer, items, pair, text, wrong_type,
};
use crate::convert::{Options, Result};

/// One address or several, as the builder takes them.
pub(super) fn addresses(it: &Argument<'_>) -> Result<String> {
    if it.is_instance_of::<PyString>() {
        return text(it, "address");
    }
    it.try_iter().map_err(|_| wrong_type(it, "address", "str or a list of them"))?;
    Ok(items(it, "address", |it| text(it, "an address"))?.join(","))
}

pub(crate) fn key_order<T: Copy>(
    [hierarchical, natural]: [T; 2],
) -> impl Fn(&Argument<'_>, &str) -> Result<T> {
    move |it, name| choice(it, name, &[("hierarchical", hierarchical), ("natural", natural)])
}

/// Sets what `options` has, and says whether that makes the client lazy.
pub(super) fn configure(
    mut builder: Builder,
    options: &Options<'_, '_>,
    face: &Face,
    closed: &CancellationToken,
) -> Result<(Builder, bool)> {
    macro_rules! set {
        ($($read:expr => $($name:ident)*;)*) => {$($(
            builder = options.apply(builder, stringify!($name), $read, Builder::$name)?;
        )*)*};
    }
    set! {
        text => namespace identity authority;
        duration => request_timeout connect_timeout session_timeout heartbeat_interval
            health_check_interval;
        integer => subscription_buffer_bytes max_batch_operations max_batch_bytes max_pending_bytes
            read_batches_in_flight write_batches_in_flight connections_per_node random_seed;
        key_order([KeyOrder::Hierarchical, KeyOrder::Natural]) => key_order;
    }
    let durations = |it: &Argument<'_>, name: &str| pair(it, name, duration);
    builder = options.apply(builder, "retry_backoff", durations, |builder, (min, max)| {
        builder.retry_backoff(min, max)
    })?;
    builder = options.apply(builder, "keepalive", durations, |builder, (interval, timeout)| {
        builder.keepalive(interval, timeout)
    })?;
    let age = or_off(Builder::subscription_max_age, Builder::disable_subscription_max_age);
    builder = options.apply(builder, "subscription_max_age", duration, age)?;
    let liveness = or_off(Builder::liveness_interval, Builder::disable_liveness_checks);
    builder = options.apply(builder, "liveness_interval", duration, liveness)?;
    let leaders = |it: &Argument<'_>, name: &str| entries(it, name, |it| pair(it, name, text));
    for (advertised, reachable) in options.take("leaders", leaders)?.unwrap_or_default() {
        builder = builder.map_leader(advertised, reachable);
    }
    if let Some(tls) = options.take("tls", security::tls)?.flatten() {
        builder = builder.tls(tls);
    }
    if let Some(token) = security::token(options, face.runtime(), closed)? {
        builder = builder.token(token);
    }
    if options.flag("metrics")? {
        builder = builder.collect_metrics();
    }
    let is_lazy = options.flag("lazy")?;
    Ok((if is_lazy { builder.lazy() } else { builder }, is_lazy))
}

/// A time that `math.inf` turns off.
fn or_off(
    set: fn(Builder, Duration) -> Builder,
    turn_off: fn(Builder) -> Builder,
) -> impl Fn(Builder, Duration) -> Builder {
    move |builder, time| if time < FOR_EVER { set(builder, time) } else { turn_off(builder) }
}
