//! Live configuration: one record, or those under a prefix, as parsed values.
//!
//! The client follows the records. A parser is Python code, so it runs when they are read, on the
//! reader's thread.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use oxeye::{ErrorKind, Key, LiveEvent, Record, StatusWatch};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::bridge::interpreter::call;
use crate::bridge::{Close, Face, Outcome, Owned, faces, lock};
use crate::convert::arguments::{self, Argument};
use crate::convert::{Failure, Result, ToPython, object, shown, unknown};
use crate::streams::{BaseStream, summary};

enum Source {
    Key(oxeye::LiveValue<Record>),
    Prefix(oxeye::LiveMap<Record>),
}

macro_rules! either {
    ($source:expr, $it:ident => $action:expr) => {
        match &$source {
            Source::Key($it) => $action,
            Source::Prefix($it) => $action,
        }
    };
}

struct Live {
    source: Source,
    /// The key or the prefix.
    name: Key,
    parse: Py<PyAny>,
    cache: Mutex<Cache>,
    /// An event whose parser was interrupted, as by Ctrl-C.
    undelivered: Mutex<Option<LiveEvent<Record>>>,
}

#[derive(Default)]
struct Cache {
    entries: BTreeMap<Key, Arc<Parsed>>,
    /// At this size the keys that are gone are dropped.
    limit: usize,
}

struct Parsed {
    record: Arc<Record>,
    /// The value of this version of the record, or else of the last one that parsed.
    good: Option<Py<PyAny>>,
    /// Only the text, since an exception would keep the frames of whoever was reading.
    failure: Option<String>,
}

impl Parsed {
    fn good(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.good.as_ref().map(|value| value.clone_ref(py))
    }

    fn error(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let Some(cause) = &self.failure else { return Ok(None) };
        let why = format_args!("the value of {:?} does not parse: {cause}", self.record.key);
        let error = Failure::new(ErrorKind::InvalidValue, why).to_python(py)?;
        error.setattr("key", self.record.key.clone().to_python(py)?)?;
        Ok(Some(error.unbind()))
    }
}

impl Live {
    /// What is there at the start is parsed at once, so that a good value is not missed.
    fn start(face: &Face, source: Source, name: Key, parse: Py<PyAny>) -> Result<BaseWatch> {
        let live =
            Self { source, name, parse, cache: Mutex::default(), undelivered: Mutex::default() };
        Python::attach(|py| live.all(py))?;
        Ok(BaseWatch(face.own(live)))
    }

    /// No Python code may run while it is held, not even a destructor.
    fn cache(&self) -> MutexGuard<'_, Cache> {
        lock(&self.cache)
    }

    fn record(&self, key: &Key) -> Result<Option<Arc<Record>>> {
        Ok(match &self.source {
            Source::Key(value) => value.get()?,
            Source::Prefix(map) => map.get(key)?,
        })
    }

    fn all(&self, py: Python<'_>) -> Result<Vec<Arc<Parsed>>> {
        let records: Vec<_> = match &self.source {
            Source::Key(value) => value.get()?.into_iter().collect(),
            Source::Prefix(map) => map.entries()?.into_iter().map(|(_, record)| record).collect(),
        };
        records.into_iter().map(|record| self.parsed(py, record)).collect()
    }

    fn parsed(&self, py: Python<'_>, record: Arc<Record>) -> Result<Arc<Parsed>> {
        let known = self.cache().entries.get(&record.key).cloned();
        if let Some(known) = known.as_ref().filter(|it| Arc::ptr_eq(&it.record, &record)) {
            return Ok(known.clone());
        }
        let (good, failure) = match call(self.parse.bind(py), (record.value.as_bytes(),)) {
            Ok(value) => (Some(value.unbind()), None),
            Err(error) if error.is_instance_of::<PyException>(py) => {
                let (key, why) = (&record.key, error.to_string());
                tracing::warn!(target: "oxeye", %key, ?why, "a watched value does not parse");
                // A record that was deleted took its value with it.
                let created = record.version.created_ms;
                let earlier = known.as_ref().filter(|it| it.record.version.created_ms == created);
                (earlier.and_then(|it| it.good(py)), Some(why))
            }
            Err(interruption) => return Err(interruption.into()),
        };
        let parsed = Arc::new(Parsed { record, good, failure });
        drop(self.remember(parsed.clone()));
        Ok(parsed)
    }

    /// Returns what it displaces.
    fn remember(&self, parsed: Arc<Parsed>) -> Vec<Arc<Parsed>> {
        let Cache { entries, limit } = &mut *self.cache();
        let mut old = Vec::from_iter(entries.insert(parsed.record.key.clone(), parsed));
        if entries.len() > *limit {
            let gone = entries.extract_if(.., |key, _| matches!(self.record(key), Ok(None)));
            old.extend(gone.map(|(_, parsed)| parsed));
            *limit = 2 * entries.len();
        }
        old
    }

    fn get(&self, py: Python<'_>, key: &Key) -> Result<Option<Py<PyAny>>> {
        let Some(record) = self.record(key)? else { return Ok(None) };
        let parsed = self.parsed(py, record)?;
        match parsed.good(py) {
            None => Err(PyErr::from_value(parsed.error(py)?.to_python(py)?).into()),
            good => Ok(good),
        }
    }

    fn event<'py>(&self, py: Python<'py>, event: &LiveEvent<Record>) -> Outcome<'py> {
        match event {
            LiveEvent::Set { key, value, .. } => {
                let parsed = self.parsed(py, value.clone())?;
                match parsed.error(py)? {
                    None => object!(py, ValueSet { key: key.clone(), value: parsed.good(py) }),
                    Some(error) => object!(py, ValueInvalid { key: key.clone(), error: error }),
                }
            }
            LiveEvent::Removed { key, .. } => object!(py, ValueRemoved { key: key.clone() }),
            other => unknown(other),
        }
    }

    fn watch_status(&self) -> StatusWatch {
        either!(self.source, it => it.watch_status())
    }
}

impl Close for Live {
    async fn close(&self) -> Result<()> {
        either!(self.source, it => it.close().await);
        Ok(())
    }
}

/// Opens a watch of the key `name`, or of every key that starts with it.
pub(crate) async fn watch(
    face: Face,
    client: oxeye::Client,
    (name, is_prefix): (Key, bool),
    parse: Py<PyAny>,
) -> Result<BaseWatch> {
    let keep = |record: &Record| Ok(record.clone());
    let source = match is_prefix {
        true => Source::Prefix(client.mirror_with(name.clone(), keep).await?),
        false => Source::Key(client.watch_with(name.clone(), keep).await?),
    };
    Live::start(&face, source, name, parse)
}

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Watch")]
pub(crate) struct BaseWatch(Owned<Live>);

faces! {
    /// Records as parsed values, whose reads never wait. A value that does not parse is logged, and
    /// the last one that did stays. In an outage reads give what was last known, and the `status`
    /// says so. They raise once the watch has ended.
    BaseWatch => Watch, AsyncWatch [generic], with: leave
}

#[pymethods]
impl BaseWatch {
    /// The last good value of `key`, which is the watched one by default, or None if there is no
    /// record. If there is one, but none that parsed, it raises `InvalidValueError`.
    #[pyo3(signature = (key=None))]
    fn get<'py>(&self, py: Python<'py>, key: Option<&Argument<'py>>) -> Outcome<'py> {
        let key = key.map(|key| arguments::key(key, "key")).transpose()?;
        self.0.read(py, |it| match (&it.source, key) {
            (Source::Prefix(_), Some(key)) => it.get(py, &key),
            (Source::Prefix(_), None) => Err(Failure::invalid("a watch of a prefix needs a key")),
            (Source::Key(_), Some(key)) if key != it.name => {
                Err(Failure::invalid(format_args!("only {:?} is watched", it.name)))
            }
            (Source::Key(_), _) => it.get(py, &it.name),
        })
    }

    /// A dictionary of the last good value of each key that has one.
    fn entries<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        let entry = |it: &Arc<Parsed>| Some((it.record.key.clone(), it.good(py)?));
        self.0.read(py, |it| Ok(it.all(py)?.iter().filter_map(entry).collect::<BTreeMap<_, _>>()))
    }

    /// Why values that are stored now do not parse. Each error has its `key`.
    fn errors<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        let error = |it: &Arc<Parsed>| it.error(py).transpose();
        self.0.read(py, |it| {
            Ok(it.all(py)?.iter().filter_map(error).collect::<PyResult<Vec<_>>>()?)
        })
    }

    /// A stream of the changes. A slow reader skips versions but misses no key.
    fn events<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        BaseStream::repeat(&self.0, py, |live| async move {
            let mut event = lock(&live.undelivered).take();
            if event.is_none() {
                event = either!(live.source, it => it.try_next().await?);
            }
            let convert = |event| Python::attach(|py| live.event(py, event).map(Bound::unbind));
            let converted = event.as_ref().map(convert).transpose();
            if converted.is_err() {
                *lock(&live.undelivered) = event;
            }
            Ok(converted?)
        })
    }

    /// The health of the subscription and of the reads behind it.
    fn status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.watch_status().current()))
    }

    /// A stream of the status: the present one, then one for each change of a shard's state.
    fn watch_status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(BaseStream::statuses(self.0.face(), it.watch_status())))
    }

    /// Ends the watch.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    /// The parser is often a method of what holds the watch. An open stream of events keeps both.
    fn __traverse__(
        &self,
        visit: pyo3::PyVisit<'_>,
    ) -> std::result::Result<(), pyo3::PyTraverseError> {
        visit.call(self.0.unshared().map(|live| &live.parse))
    }

    fn __repr__(&self) -> String {
        self.0.repr("Watch", |it| {
            format!("{} {}", shown(it.name.clone()), summary(&it.watch_status().current()))
        })
    }
}
