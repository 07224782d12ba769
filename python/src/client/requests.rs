//! Keyword arguments as the client's plain requests.

use oxeye::request::{self, Comparison, Ephemeral, Target};
use oxeye::{Cursor, Key};
use pyo3::prelude::*;

use super::session::BaseSession;
use crate::convert::arguments::{
    Argument, choice, entries, flag, halves, integer, items, key, pair, value, wrong_type,
};
use crate::convert::{Keywords, Options, Result, shown};

const COMPARISONS: [(&str, Comparison); 5] = [
    ("equal", Comparison::Equal),
    ("floor", Comparison::Floor),
    ("ceiling", Comparison::Ceiling),
    ("lower", Comparison::Lower),
    ("higher", Comparison::Higher),
];

#[inline]
fn target(options: &Options<'_, '_>) -> Result<Target> {
    match (options.take("partition_key", key)?, options.take("shard", integer)?) {
        (None, None) => Ok(Target::Auto),
        (Some(key), None) => Ok(Target::PartitionKey(key)),
        (None, Some(id)) => Ok(Target::Shard(id)),
        (Some(_), Some(_)) => Err(options.not_both("partition_key", "shard")),
    }
}

fn bound(options: &Options<'_, '_>, name: &str) -> Result<Key> {
    Ok(options.take(name, key)?.unwrap_or_default())
}

pub(crate) fn indexes(options: &Options<'_, '_>) -> Result<Vec<(Key, Key)>> {
    let read = |it: &Argument<'_>, name: &str| entries(it, name, |it| pair(it, "an index", key));
    Ok(options.take("indexes", read)?.unwrap_or_default())
}

/// A put that lacks only its key and value.
pub(super) fn put(function: &'static str, options: Option<&Keywords<'_>>) -> Result<request::Put> {
    Options::read(function, options, |options| {
        let mut put = request::Put::default();
        put.target = target(options)?;
        put.if_version = options.take("if_version", integer)?;
        if options.flag("if_absent")? && put.if_version.replace(request::Put::ABSENT).is_some() {
            return Err(options.not_both("if_absent", "if_version"));
        }
        put.ephemeral = options.take("ephemeral", ephemeral)?.unwrap_or_default();
        put.sequence =
            options.take("sequence", |it, name| items(it, name, |it| integer(it, "a delta")))?;
        put.indexes = indexes(options)?;
        put.override_version_id = options.take("override_version_id", integer)?;
        put.override_modifications = options.take("override_modifications", integer)?;
        put.repeatable = options.flag("repeatable")?;
        Ok(put)
    })
}

fn ephemeral(it: &Argument<'_>, name: &str) -> Result<Ephemeral> {
    match (it.cast::<BaseSession>(), flag(it, name)) {
        (Ok(session), _) => session.get().0.with(|it| Ok(Ephemeral::In(it.clone()))),
        (_, Ok(true)) => Ok(Ephemeral::Current),
        (_, Ok(false)) => Ok(Ephemeral::No),
        _ => Err(wrong_type(it, name, "bool or a session")),
    }
}

/// A get that lacks only its key.
pub(super) fn get(function: &'static str, options: Option<&Keywords<'_>>) -> Result<request::Get> {
    Options::read(function, options, |options| {
        let mut get = request::Get::default();
        get.target = target(options)?;
        let comparison = options.take("comparison", |it, name| choice(it, name, &COMPARISONS))?;
        get.comparison = comparison.unwrap_or_default();
        get.index = options.take("index", key)?;
        get.without_value = options.flag("without_value")?;
        Ok(get)
    })
}

/// A delete that lacks only its key.
pub(super) fn delete(
    function: &'static str,
    options: Option<&Keywords<'_>>,
) -> Result<request::Delete> {
    Options::read(function, options, |options| {
        let mut delete = request::Delete::default();
        delete.target = target(options)?;
        delete.if_version = options.take("if_version", integer)?;
        delete.repeatable = options.flag("repeatable")?;
        Ok(delete)
    })
}

pub(super) fn delete_range(
    start: &Argument<'_>,
    end: &Argument<'_>,
    options: Option<&Keywords<'_>>,
) -> Result<request::DeleteRange> {
    Options::read("delete_range", options, |options| {
        let mut delete = request::DeleteRange::new(key(start, "start")?, key(end, "end")?);
        (delete.target, delete.repeatable) = (target(options)?, options.flag("repeatable")?);
        Ok(delete)
    })
}

/// The builder, since it knows what `children` means.
pub(super) fn scan<T: oxeye::Row>(
    function: &'static str,
    options: Option<&Keywords<'_>>,
    execute: impl FnOnce(request::Scan) -> oxeye::Scan<T>,
) -> Result<oxeye::Scan<T>> {
    Options::read(function, options, |options| {
        let mut scan = request::Scan::default();
        (scan.start, scan.end) = (bound(options, "start")?, bound(options, "end")?);
        scan.index = options.take("index", key)?;
        scan.secondary_key = options.take("secondary_key", key)?;
        scan.target = target(options)?;
        scan.internal_keys = options.flag("include_internal_keys")?;
        scan.atomic = options.flag("atomic")?;
        match (options.take("prefix", key)?, options.take("children", key)?) {
            (prefix, None) => Ok(execute(scan).prefix(prefix.unwrap_or_default())),
            (None, Some(parent)) => Ok(execute(scan).children(parent)),
            (Some(_), Some(_)) => Err(options.not_both("prefix", "children")),
        }
    })
}

pub(super) fn subscribe(options: Option<&Keywords<'_>>) -> Result<request::Subscribe> {
    Options::read("notifications", options, |options| {
        let mut subscribe = request::Subscribe::default();
        subscribe.prefix = bound(options, "prefix")?;
        (subscribe.start, subscribe.end) = (bound(options, "start")?, bound(options, "end")?);
        subscribe.target = target(options)?;
        let cursor = |it: &Argument<'_>, name: &str| {
            Ok(value(it, name)?.to_string_lossy().parse::<Cursor>()?)
        };
        subscribe.cursor = options.take("resume", cursor)?;
        Ok(subscribe)
    })
}

/// An item of `put_many` that has options of its own. It takes the arguments of `put`.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct Put(pub(super) request::Put);

#[pymethods]
impl Put {
    #[new]
    #[pyo3(signature = (key, value, **options))]
    pub(super) fn new(
        key: &Argument<'_>,
        value: &Argument<'_>,
        options: Option<&Keywords<'_>>,
    ) -> Result<Self> {
        filled(put("put", options)?, key, value).map(Self)
    }

    fn __repr__(&self) -> String {
        format!("<oxeye.Put {}, {} bytes>", shown(self.0.key.clone()), self.0.value.len())
    }
}

fn filled(mut put: request::Put, name: &Argument<'_>, data: &Argument<'_>) -> Result<request::Put> {
    (put.key, put.value) = (key(name, "key")?, value(data, "value")?);
    Ok(put)
}

/// An item of `delete_many` that has options of its own. It takes the arguments of `delete`.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct Delete(pub(super) request::Delete);

#[pymethods]
impl Delete {
    #[new]
    #[pyo3(signature = (key, **options))]
    pub(super) fn new(key: &Argument<'_>, options: Option<&Keywords<'_>>) -> Result<Self> {
        let mut delete = delete("delete", options)?;
        delete.key = self::key(key, "key")?;
        Ok(Self(delete))
    }

    fn __repr__(&self) -> String {
        format!("<oxeye.Delete {}>", shown(self.0.key.clone()))
    }
}

pub(super) fn gets(
    keys: &Argument<'_>,
    options: Option<&Keywords<'_>>,
) -> Result<Vec<request::Get>> {
    let common = get("get_many", options)?;
    items(keys, "keys", |it| {
        let mut get = common.clone();
        get.key = key(it, "a key")?;
        Ok(get)
    })
}

fn has_any(options: Option<&Keywords<'_>>) -> bool {
    options.is_some_and(|options| options.iter().any(|(_, value)| !value.is_none()))
}

pub(super) fn puts(
    pairs: &Argument<'_>,
    options: Option<&Keywords<'_>>,
) -> Result<Vec<request::Put>> {
    let has_options = has_any(options);
    let common = put("put_many", options)?;
    entries(pairs, "items", |it| match it.cast::<Put>() {
        Ok(_) if has_options => Err(wrong_type(it, "with options for all, an item", "a pair")),
        Ok(put) => Ok(put.get().0.clone()),
        Err(_) => halves(it, "an item").and_then(|it| filled(common.clone(), &it.0, &it.1)),
    })
}

pub(super) fn deletes(
    keys: &Argument<'_>,
    options: Option<&Keywords<'_>>,
) -> Result<Vec<request::Delete>> {
    let has_options = has_any(options);
    let common = delete("delete_many", options)?;
    items(keys, "keys", |it| match it.cast::<Delete>() {
        Ok(_) if has_options => Err(wrong_type(it, "with options for all, an item", "a key")),
        Ok(delete) => Ok(delete.get().0.clone()),
        Err(_) => {
            let mut delete = common.clone();
            delete.key = key(it, "a key")?;
            Ok(delete)
        }
    })
}
