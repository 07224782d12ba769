//! Results, as the classes of `_types.py`.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use oxeye::{
    Change, Event, Health, Key, KeyOrder, Leader, Metric, PutResult, Record, RegistrationEvent,
    SequenceUpdate, SessionLoss, Shard, Status, Value, Version,
};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};

use super::Failure;
use crate::bridge::Outcome;

/// Like `IntoPyObject`, which cannot be implemented here for the client's types.
pub(crate) trait ToPython {
    fn to_python(self, py: Python<'_>) -> Outcome<'_>;
}

/// An instance of the dataclass with this name.
macro_rules! object {
    ($py:ident, $class:ident { $($field:ident: $value:expr),* $(,)? }) => {
        $crate::bridge::interpreter::instance(
            $crate::bridge::interpreter::package!($py, stringify!($class)),
            &[$((pyo3::intern!($py, stringify!($field)), $value.to_python($py)?)),*],
        )
    };
}
pub(crate) use object;

macro_rules! conversions {
    ($py:ident; $($it:ident: $type:ty => $conversion:expr;)*) => {$(
        impl ToPython for $type {
            #[inline]
            fn to_python(self, $py: Python<'_>) -> Outcome<'_> {
                let $it = self;
                $conversion
            }
        }
    )*};
}

macro_rules! plain {
    ($($type:ty),*) => {
        conversions! { py; $(it: $type => it.into_bound_py_any(py);)* }
    };
}

plain!(bool, u32, i64, u64, usize, f64, &str, String, (i32, String), Py<PyAny>);

conversions! { py;
    _it: () => Ok(py.None().into_bound(py));
    it: Duration => it.as_secs_f64().to_python(py);
    it: Value => Ok(PyBytes::new(py, &it).into_any());
    it: Key => match it.as_str() {
        Some(text) => text.to_python(py),
        None => PyBytes::new(py, &it).call_method1("decode", ("utf-8", "surrogateescape")),
    };
    it: KeyOrder => snake_case(it).to_python(py);
    it: Version => object!(py, Version {
        id: it.id,
        modifications: it.modifications,
        created_ms: it.created_ms,
        modified_ms: it.modified_ms,
        session_id: it.session_id,
        client_identity: it.client_identity.as_deref(),
    });
    it: Record => object!(py, Record {
        key: it.key,
        value: it.value,
        version: it.version,
        shard: it.shard,
        index_key: it.index_key,
    });
    it: PutResult => object!(py, PutResult { key: it.key, version: it.version, shard: it.shard });
    it: Event => match it {
        Event::Created { key, version_id, shard, offset, .. } => {
            object!(py, Created { key: key, version_id: version_id, shard: shard, offset: offset })
        }
        Event::Modified { key, version_id, shard, offset, .. } => {
            object!(py, Modified { key: key, version_id: version_id, shard: shard, offset: offset })
        }
        Event::Deleted { key, shard, offset, .. } => {
            object!(py, Deleted { key: key, shard: shard, offset: offset })
        }
        Event::RangeDeleted { start, end, shard, offset, .. } => {
            object!(py, RangeDeleted { start: start, end: end, shard: shard, offset: offset })
        }
        Event::Gap { shard, reason, .. } => {
            object!(py, Gap { shard: shard, reason: reason.to_string() })
        }
        other => unknown(other),
    };
    it: SequenceUpdate => match it {
        SequenceUpdate::Key(key) => object!(py, SequenceKey { key: key }),
        SequenceUpdate::Restarted => object!(py, SequenceRestarted {}),
        other => unknown(other),
    };
    it: Change => match it {
        Change::Put(record) => object!(py, RecordPut { record: record }),
        Change::Delete(record) => object!(py, RecordDeleted { record: record }),
        other => unknown(other),
    };
    it: RegistrationEvent => match it {
        RegistrationEvent::Lost(cause) => object!(py, RegistrationLost { cause: cause }),
        RegistrationEvent::Restored => object!(py, RegistrationRestored {}),
        other => unknown(other),
    };
    it: SessionLoss => {
        object!(py, SessionLoss { session_id: it.session_id, shard: it.shard, cause: it.cause })
    };
    it: Leader => object!(py, Leader { value: it.value, token: it.token });
    it: Shard => object!(py, Shard {
        id: it.id,
        leader: it.leader,
        min_hash: *it.hashes.start(),
        max_hash: *it.hashes.end(),
    });
    it: Health => object!(py, Health {
        state: snake_case(it.state),
        offset: it.offset,
        confirmed_ago: it.confirmed_ago(),
        troubled_for: it.troubled_for(),
        last_error: it.last_error,
        renewals: it.renewals,
        failures: it.failures,
        assumptions: it.assumptions,
        unchecked: it.unchecked,
    });
    it: Status => object!(py, Status {
        is_healthy: it.is_healthy(),
        is_live: it.is_live(),
        closed: it.closed,
        failure: it.failure,
        shards: it.shards,
    });
    it: Metric => {
        object!(py, Metric { name: it.name, labels: it.labels, sum: it.sum, count: it.count })
    };
}

impl<T: ToPython> ToPython for Option<T> {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        self.map_or_else(|| ().to_python(py), |it| it.to_python(py))
    }
}

impl<T: ToPython> ToPython for Vec<T> {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        let list = PyList::empty(py);
        self.into_iter().try_for_each(|item| list.append(item.to_python(py)?))?;
        Ok(list.into_any())
    }
}

impl<K: ToPython, V: ToPython> ToPython for BTreeMap<K, V> {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        let dict = PyDict::new(py);
        for (key, value) in self {
            dict.set_item(key.to_python(py)?, value.to_python(py)?)?;
        }
        Ok(dict.into_any())
    }
}

/// For a variant that the Rust client has gained.
pub(crate) fn unknown<'py>(variant: impl fmt::Debug) -> Outcome<'py> {
    Err(Failure::Panic(format!("a bug in oxeye: the package has no class for {variant:?}")).into())
}

/// The name of a variant without fields.
pub(super) fn snake_case(variant: impl fmt::Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        name.extend((letter.is_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_lowercase());
    }
    name
}

/// Python's `repr` of a value.
pub(crate) fn shown(value: impl ToPython) -> String {
    let text = |text: Bound<'_, PyString>| text.to_string();
    Python::attach(|py| value.to_python(py)?.repr().map(text)).unwrap_or_default()
}
