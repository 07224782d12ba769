//! Ranges of keys that were deleted whole.

use std::sync::Arc;

use super::scan::Span;

/// What a layer or a table hides of everything older. The spans are in order and do not touch.
#[derive(Clone, Default)]
pub(super) struct Erased(Option<Arc<Vec<Span>>>);

impl Erased {
    pub(super) fn spans(&self) -> &[Span] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn add(&mut self, mut span: Span) {
        let spans = Arc::make_mut(self.0.get_or_insert_default());
        let first = spans.partition_point(|it| it.end < span.start);
        let after = spans.partition_point(|it| it.start <= span.end);
        for touched in spans.drain(first..after) {
            span = span.start.min(touched.start)..span.end.max(touched.end);
        }
        spans.insert(first, span);
    }

    #[inline]
    pub(super) fn covers(&self, key: &[u8]) -> bool {
        let spans = self.spans();
        let next = spans.get(spans.partition_point(|it| &it.end[..] <= key));
        next.is_some_and(|it| &it.start[..] <= key)
    }

    /// The parts of `spans` that are not erased.
    pub(super) fn leaves(&self, spans: Vec<Span>) -> Vec<Span> {
        if self.is_empty() {
            return spans;
        }
        let mut left = Vec::new();
        for mut span in spans {
            let first = self.spans().partition_point(|it| it.end <= span.start);
            for erased in self.spans()[first..].iter().take_while(|it| it.start < span.end) {
                left.push(span.start..erased.start.clone());
                span.start = erased.end.clone();
            }
            left.push(span);
        }
        left.retain(|span| !span.is_empty());
        left
    }
}

impl FromIterator<Span> for Erased {
    fn from_iter<T: IntoIterator<Item = Span>>(spans: T) -> Self {
        let mut erased = Self::default();
        spans.into_iter().for_each(|span| erased.add(span));
        erased
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_covers_the_keys_of_its_spans_and_leaves_the_rest() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in (0..6).cycle().take(600) {
            let mut span = || {
                let start = random.u8(..30);
                vec![start]..vec![start + random.u8(1..12)]
            };
            let (asked, spans): (_, Vec<_>) = (span(), (0..count).map(|_| span()).collect());
            let erased: Erased = spans.iter().cloned().collect();
            let left = erased.leaves(vec![asked.clone()]);
            for key in (0..45).map(|key| vec![key]) {
                let is_erased = spans.iter().any(|span| span.contains(&key));
                assert_eq!(erased.covers(&key), is_erased);
                let times = left.iter().filter(|span| span.contains(&key)).count();
                assert_eq!(times, usize::from(asked.contains(&key) && !is_erased));
            }
        }
    }
}
