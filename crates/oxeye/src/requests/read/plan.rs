//! Which ranges of a shard hold the keys that a scan selects.
//!
//! Under the natural order a prefix is one range. Under the hierarchical order it is one range for
//! each level, that is, for each number of slashes.

use bytes::Bytes;
use oxeye_proto::internal::{self, INDEX_SEPARATOR};
use oxeye_proto::order::{MAX_SLASHES, level, slashes};

use super::entries;
use crate::requests::request;
use crate::types::{Error, KeyOrder, Result};

/// Sorts like `/` under the hierarchical order, but does not count towards a key's level.
const TOP: u8 = 0xFF;
/// v0.17.1 returns a byte 0xFF of a key as a slash, so a key can look deeper than it is. This many
/// levels are not skipped on the word of any key.
const DOUBT: usize = 8;
/// The keys of stored notification batches, in either order.
const BATCHES: Span = Span {
    start: Bytes::from_static(b"__oxia/notifications/0000000000000000"),
    end: Bytes::from_static(b"__oxia/notifications/g"),
};

impl request::Scan {
    pub(crate) fn validate(&self) -> Result<()> {
        if self.atomic && self.depends_on_order() {
            return Err(Error::invalid("an atomic scan takes a range, and no prefix or index"));
        }
        match (&self.index, &self.secondary_key) {
            (Some(name), _) => super::check_index_name(name),
            (None, Some(_)) => Err(Error::invalid("a secondary key needs an index")),
            (None, None) => Ok(()),
        }
    }

    /// Whether a key that lies in a planned range is wanted. Such ranges can be a little too wide.
    pub(super) fn keeps(&self, key: &[u8]) -> bool {
        let Some(rest) = key.strip_prefix(&*self.prefix) else { return false };
        !self.children_only || (!rest.is_empty() && !rest.contains(&b'/'))
    }

    /// The same for an index. The server cannot apply its bounds exactly, since it compares them
    /// with whole entries.
    pub(super) fn keeps_entry(&self, secondary: &[u8], order: KeyOrder) -> bool {
        let compare = |bound| entries::compare_with_bound(order, secondary, bound);
        self.keeps(secondary)
            && self.secondary_key.as_ref().is_none_or(|only| only == secondary)
            && compare(&self.start).is_ge()
            && (self.end.is_empty() || compare(&self.end).is_lt())
    }

    /// Whether even one shard's rows cannot be picked without knowing the key order.
    pub(super) fn depends_on_order(&self) -> bool {
        !self.prefix.is_empty() || self.index.is_some()
    }

    /// Whether it asks for stored notification batches. If not, no planned range covers any.
    pub(super) fn selects_batches(&self, order: KeyOrder) -> bool {
        let Span { start: first, end } = BATCHES;
        self.internal_keys
            && self.index.is_none()
            && (self.keeps(&first) || self.prefix.starts_with(internal::NOTIFICATIONS.as_bytes()))
            && is_below(order, &self.start, &end)
            && is_below(order, &first, &self.end)
    }

    /// Whether the bounds alone describe it, in either order.
    fn is_plain(&self) -> bool {
        self.secondary_key.is_some() || (self.prefix.is_empty() && self.index.is_none())
    }

    /// Stored keys that take in the range.
    fn bounds(&self, order: KeyOrder) -> Span {
        let (start, end) = (self.stored(&self.start), &self.end);
        let end = match (&self.index, &self.secondary_key) {
            (Some(name), Some(only)) => {
                let bound = |byte| entries::bound(name, only, byte);
                return Span { start: bound(INDEX_SEPARATOR), end: bound(INDEX_SEPARATOR + 1) };
            }
            _ if end.is_empty() => Bytes::new(),
            // After the slash that ends the index's name, this would count as `//`.
            (Some(name), None) if end == "/" => entries::bound(name, end, 0),
            (Some(name), None) => entries::end_of(order, name, end, self.stored(end)),
            (None, _) => self.stored(end),
        };
        Span { start, end }
    }

    /// A key as it is stored. An index is read as the internal keys of its entries.
    fn stored(&self, key: &[u8]) -> Bytes {
        match &self.index {
            Some(name) => internal::index_bound(name, key).into(),
            None => Bytes::copy_from_slice(key),
        }
    }
}

/// Stored keys from `start` up to `end`. An empty bound is open.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Span {
    pub(super) start: Bytes,
    pub(super) end: Bytes,
}

impl Span {
    /// Its parts above and below the stored notification batches.
    fn around_batches(self, order: KeyOrder) -> Vec<Self> {
        let (Self { start, end }, batches) = (self, BATCHES);
        if !is_below(order, &start, &batches.end) || !is_below(order, &batches.start, &end) {
            return vec![Self { start, end }];
        }
        let parts = [Self { start: batches.end, end }, Self { start, end: batches.start }];
        parts.into_iter().filter(|it| is_below(order, &it.start, &it.end)).collect()
    }
}

/// The ranges of one shard, in rising order.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    order: KeyOrder,
    bounds: Span,
    prefix: Bytes,
    /// The ranges that are known to be needed, last first.
    spans: Vec<Span>,
    /// The last level that was planned, if the next depends on what the shard holds.
    level: Option<usize>,
}

impl Plan {
    pub(super) fn new(selection: &request::Scan, order: KeyOrder) -> Self {
        let bounds = selection.bounds(order);
        if selection.is_plain() {
            return Self { order, ..Self::plain(bounds) };
        }
        let prefix = selection.stored(&selection.prefix);
        let mut plan = Self::of_prefix(prefix, selection.children_only, bounds, order);
        if selection.internal_keys && !selection.selects_batches(order) {
            plan.spans = plan.spans.into_iter().flat_map(|it| it.around_batches(order)).collect();
        }
        plan
    }

    /// One range, which is passed on as it is.
    pub(super) fn plain(span: Span) -> Self {
        let (bounds, prefix) = Default::default();
        Self { order: KeyOrder::Hierarchical, bounds, prefix, spans: vec![span], level: None }
    }

    /// The entries of an index within `bounds`.
    pub(super) fn of_index(name: &[u8], bounds: Span, order: KeyOrder) -> Self {
        Self::of_prefix(internal::index_bound(name, b"").into(), false, bounds, order)
    }

    fn of_prefix(prefix: Bytes, children_only: bool, bounds: Span, order: KeyOrder) -> Self {
        let depth = usize::from(level(&prefix)) & MAX_SLASHES;
        let mut plan = Self { order, bounds, prefix, spans: Vec::new(), level: None };
        if order == KeyOrder::Natural {
            plan.spans.push(natural_span(&plan.prefix));
        } else if children_only {
            plan.spans.push(level_span(&plan.prefix, slashes(&plan.prefix)).unwrap_or_default());
        } else if let Some(span) = level_span(&plan.prefix, depth) {
            if internal::is_internal(&plan.prefix) {
                // Gets cannot find the next internal level. Few internal keys are deeper.
                let deeper = level_span(&plan.prefix, depth + 1).unwrap_or_default();
                plan.spans.push(Span { end: Bytes::new(), ..deeper });
            } else {
                plan.level = Some(depth);
            }
            plan.spans.push(span);
        } else {
            plan.spans.push(Span::default());
        }
        plan
    }

    /// The order of a plain range may be unknown, and then counts as hierarchical.
    pub(super) fn may_be_hierarchical(&self) -> bool {
        self.order == KeyOrder::Hierarchical
    }

    /// The next range that is known to be needed.
    pub(super) fn next(&mut self) -> Option<Span> {
        loop {
            let Span { start, end } = self.spans.pop()?;
            let is_below = |key: &Bytes, end: &Bytes| is_below(self.order, key, end);
            let (floor, ceiling) = (&self.bounds.start, &self.bounds.end);
            let start =
                if !floor.is_empty() && is_below(&start, floor) { floor.clone() } else { start };
            let end =
                if !ceiling.is_empty() && is_below(ceiling, &end) { ceiling.clone() } else { end };
            // A plain range is passed on as it is, since its order may not be known.
            if self.bounds == Span::default() || is_below(&start, &end) {
                return Some(Span { start, end });
            }
        }
    }

    /// If there may be deeper levels: the key from which the shard's next key tells.
    pub(super) fn frontier(&self) -> Option<Bytes> {
        Some(level_span(&self.prefix, self.level?)?.end)
    }

    /// Whether [`extend`](Self::extend) would leave out levels, given this key.
    pub(super) fn skips_levels_for(&self, next_key: &[u8]) -> bool {
        self.level.is_some_and(|done| usize::from(level(next_key)) > done + 1 + DOUBT)
    }

    /// Plans the next level, given the shard's first key from the [`frontier`](Self::frontier).
    pub(super) fn extend(&mut self, next_key: Option<&[u8]>) {
        self.level = (self.level.zip(next_key))
            .map(|(done, key)| usize::from(level(key)).saturating_sub(DOUBT).max(done + 1))
            .filter(|&next| next <= MAX_SLASHES);
        self.spans.extend(self.level.and_then(|next| level_span(&self.prefix, next)));
    }
}

/// An empty `end` is open.
fn is_below(order: KeyOrder, key: &[u8], end: &[u8]) -> bool {
    end.is_empty() || order.compare(key, end).is_lt()
}

fn natural_span(prefix: &Bytes) -> Span {
    let mut end = prefix.to_vec();
    while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    if internal::is_internal(prefix) && !internal::is_internal(&end) {
        end.clear();
    }
    Span { start: prefix.clone(), end: end.into() }
}

/// The keys of one level that start with `prefix`. There is no such range if no key sorts below
/// the prefix.
///
/// A bound needs as many slashes as its level. They are put behind a byte that sorts like one, so
/// the start lies just below every key with the prefix, and the end just above.
fn level_span(prefix: &[u8], depth: usize) -> Option<Span> {
    let head = if internal::is_internal(prefix) { internal::PREFIX } else { b"" };
    let raise = |&byte: &u8| if byte == b'/' { TOP } else { byte };
    let above: Vec<u8> = prefix[head.len()..].iter().map(raise).collect();
    let mut below = above[..=above.iter().rposition(|&byte| byte != 0)?].to_vec();
    let last = below.last_mut()?;
    *last -= if *last == b'/' + 1 { 2 } else { 1 };
    let padding =
        [&[TOP; 4][..], &vec![b'/'; depth.saturating_sub(slashes(head))], &[TOP]].concat();
    let bound = |body: &[u8]| Bytes::from([head, body, &padding].concat());
    Some(Span { start: bound(&below), end: bound(&above) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Key;

    /// Runs a plan against sorted keys, as a shard would answer it.
    fn run(selection: &request::Scan, order: KeyOrder, keys: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let (mut plan, mut found) = (Plan::new(selection, order), Vec::new());
        let from = |start: Bytes| keys.iter().filter(move |key| order.compare(key, &start).is_ge());
        loop {
            while let Some(Span { start, end }) = plan.next() {
                let inside =
                    from(start).filter(|key| end.is_empty() || order.compare(key, &end).is_lt());
                found.extend(inside.filter(|key| selection.keeps(key)).cloned());
            }
            let Some(frontier) = plan.frontier() else { return found };
            plan.extend(from(frontier).next().map(Vec::as_slice));
        }
    }

    #[test]
    fn a_plan_finds_exactly_the_selected_keys_in_order() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut word = |most| -> Vec<u8> {
            let pieces = ["a", "b", "/", "/", "//", "0", ".", "\0", "é", "__oxia"];
            (0..rng.usize(..=most))
                .flat_map(|_| pieces[rng.usize(..pieces.len())].bytes())
                .collect()
        };
        for order in [KeyOrder::Hierarchical, KeyOrder::Natural] {
            let mut keys: Vec<_> = (0..400).map(|_| word(6)).collect();
            keys.push(b"a/".repeat(100));
            keys.retain(|key| !internal::is_internal(key));
            keys.sort_by(|a, b| order.compare(a, b));
            keys.dedup();
            for round in 0..400 {
                let bounded = round % 3 == 0;
                let mut bound = || Key::from(if bounded { word(4) } else { Vec::new() });
                let (start, end) = (bound(), bound());
                let children_only = round % 4 == 0;
                let prefix =
                    [word(3), if children_only { b"/".into() } else { vec![] }].concat().into();
                let selection =
                    request::Scan { start, end, prefix, children_only, ..request::Scan::default() };
                let wanted = keys.iter().filter(|key| {
                    selection.keeps(key)
                        && order.compare(key, &selection.start).is_ge()
                        && (selection.end.is_empty() || order.compare(key, &selection.end).is_lt())
                });
                let wanted: Vec<_> = wanted.cloned().collect();
                assert_eq!(run(&selection, order, &keys), wanted, "{selection:?} {order:?}");
            }
        }
    }

    #[test]
    fn a_plan_covers_stored_batches_only_if_they_are_selected() {
        let words = " \0 a __oxia __oxia/ __oxia/c __oxia/idx __oxia/idx/ __oxia/n __oxia/session/ \
            __oxia/notifications/ __oxia/notifications/00 __oxia/term __oxia/idx/a/b";
        let words: Vec<Key> = words.split(' ').map(Key::from).collect();
        let batch = internal::notification_key(7);
        for order in [KeyOrder::Hierarchical, KeyOrder::Natural] {
            let mut keys: Vec<_> = words[1..].iter().map(|word| word.to_vec()).collect();
            keys.push(batch.clone());
            keys.sort_by(|a, b| order.compare(a, b));
            let mut rng = fastrand::Rng::with_seed(7);
            for round in 0..2000 {
                let mut word = || words[rng.usize(..words.len()) * usize::from(rng.bool())].clone();
                let (start, end, prefix) = (word(), word(), word());
                let children_only = round % 2 == 0 && prefix.ends_with(b"/");
                let selection = request::Scan { start, end, prefix, ..request::Scan::default() };
                let selection = request::Scan { internal_keys: true, children_only, ..selection };
                let is_inside = |key: &[u8], start: &[u8], end: &[u8]| {
                    order.compare(key, start).is_ge() && is_below(order, key, end)
                };
                let mut plan = Plan::new(&selection, order);
                while let Some(Span { start, end }) = plan.next() {
                    let is_safe = !is_inside(&batch, &start, &end);
                    assert!(is_safe || selection.selects_batches(order), "{selection:?} {order:?}");
                }
                if internal::is_internal(&selection.prefix) {
                    let mut wanted = keys.clone();
                    wanted.retain(|key| {
                        selection.keeps(key) && is_inside(key, &selection.start, &selection.end)
                    });
                    assert_eq!(run(&selection, order, &keys), wanted, "{selection:?} {order:?}");
                }
            }
        }
    }

    #[test]
    fn a_level_of_a_prefix_takes_in_no_neighbours() {
        let Span { start, end } = level_span(b"/a/", 3).unwrap();
        let is_inside = |key: &str| {
            let compare = |bound| KeyOrder::Hierarchical.compare(key, bound);
            compare(&start).is_ge() && compare(&end).is_lt()
        };
        assert!(["/a/b/c", "/a/\0/", "/a///"].into_iter().all(is_inside));
        assert!(!["/a/b", "/az/b/c", "/b/a/a", "/a/b/c/d"].into_iter().any(is_inside));
    }
}
