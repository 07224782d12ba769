//! The namespaces of a store, and which shards each has.

use std::io;
use std::sync::Arc;

use oxeye_proto::hash::HashRange;
use prost::Message;

use crate::store::{Snapshot, Transaction, Unusable};
use crate::{ErrorKind, limits};

pub(crate) const DEFAULT_NAMESPACE: &str = "default";

/// A namespace that is asked for.
#[derive(Clone, Debug)]
pub(crate) struct Namespace {
    pub(crate) name: String,
    pub(crate) shards: u32,
}

impl Namespace {
    /// Reads each `NAME` or `NAME:SHARDS`. A name alone gets `shards`.
    pub(crate) fn parse_all(specs: &[String], shards: u32) -> Result<Vec<Self>, String> {
        let mut all = Vec::<Self>::new();
        for spec in specs {
            let namespace = Self::parse(spec.trim(), shards)?;
            if all.iter().any(|it| it.name == namespace.name) {
                return Err(format!("the namespace {} is given twice", namespace.name));
            }
            all.push(namespace);
        }
        if all.is_empty() {
            return Err("there must be at least one namespace".into());
        }
        Catalog::default().add(&all).map_err(|Unusable(_, reason)| reason)?;
        Ok(all)
    }

    fn parse(spec: &str, shards: u32) -> Result<Self, String> {
        let (name, count) = spec.split_once(':').map_or((spec, None), |(a, b)| (a, Some(b)));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || !name.bytes().all(is_allowed)
            || name.contains("..")
            || name.len() > limits::NAMESPACE_BYTES
        {
            return Err(format!(
                "{name:?} cannot name a namespace: use up to {} letters, digits, `_`, `-` and \
                 single dots, starting with a letter or a digit",
                limits::NAMESPACE_BYTES
            ));
        }
        let (least, most) = limits::SHARDS.into_inner();
        let shards = count.map_or(Some(shards), |count| count.parse().ok()).ok_or_else(|| {
            format!("{spec:?} is not NAME or NAME:SHARDS, with {least} to {most} shards")
        })?;
        if !limits::SHARDS.contains(&shards) {
            return Err(format!("the number of shards must be {least} to {most}, not {shards}"));
        }
        Ok(Self { name: name.into(), shards })
    }
}

/// A shard that is served.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub(crate) namespace: Arc<str>,
    pub(crate) id: u16,
    pub(crate) range: HashRange,
}

pub(crate) type Layout = Vec<Placement>;

/// Every namespace that a store has ever had. It is part of the data directory's format.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Catalog {
    #[prost(message, repeated, tag = 1)]
    namespaces: Vec<Listed>,
}

/// A namespace's shards have consecutive ids, and equal shares of the hashes in that order.
#[derive(Clone, PartialEq, Message)]
struct Listed {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(uint32, tag = 2)]
    first_shard: u32,
    #[prost(uint32, tag = 3)]
    shards: u32,
}

impl Catalog {
    /// It sorts before the keys of every shard.
    pub(crate) const KEY: &[u8] = b"";

    /// Format 1 had only the default namespace.
    pub(crate) fn of_format_1(shards: u32) -> Self {
        Self { namespaces: vec![Listed { name: DEFAULT_NAMESPACE.into(), first_shard: 0, shards }] }
    }

    /// Gives each of these rising ids that it lacks a namespace of its own, named `shard-ID`. Says
    /// whether there was any.
    pub(crate) fn adopt(&mut self, ids: &[u16]) -> bool {
        let (known, before) = (self.shards(), self.namespaces.len());
        let orphans = ids.iter().filter(|id| known.binary_search(id).is_err());
        let listed =
            |&id| Listed { name: format!("shard-{id}"), first_shard: u32::from(id), shards: 1 };
        self.namespaces.extend(orphans.map(listed));
        self.namespaces.len() > before
    }

    /// It is empty in a new store.
    pub(crate) fn read(store: &Snapshot) -> io::Result<Self> {
        Ok(store.get(Self::KEY, |value| Ok(Self::decode(&*value.bytes()?)?))?.unwrap_or_default())
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }

    pub(crate) fn write(&self, transaction: &mut Transaction) {
        transaction.put(Self::KEY, |_| (), &self.to_bytes());
    }

    /// Takes in those of `wanted` that are new, and returns the shards of all of `wanted`.
    pub(crate) fn add(&mut self, wanted: &[Namespace]) -> Result<Layout, Unusable> {
        let refuse = |reason| Err(Unusable(ErrorKind::IncompatibleDirectory, reason));
        let mut layout = Vec::new();
        for &Namespace { ref name, shards } in wanted {
            let first_shard = match self.namespaces.iter().find(|it| &it.name == name) {
                Some(it) if it.shards == shards => it.first_shard,
                Some(Listed { shards: stored, .. }) => {
                    let counts = format!("its shard count is {stored}, not {shards}");
                    return refuse(format!("{counts}, in the namespace {name}"));
                }
                None => {
                    let first_shard =
                        self.namespaces.last().map_or(0, |it| it.first_shard + it.shards);
                    if first_shard + shards > limits::ALL_SHARDS {
                        let limit = limits::ALL_SHARDS;
                        return refuse(format!("the namespaces have over {limit} shards in all"));
                    }
                    self.namespaces.push(Listed { name: name.clone(), first_shard, shards });
                    first_shard
                }
            };
            let namespace = Arc::<str>::from(&**name);
            layout.extend((0..shards).map(|index| Placement {
                namespace: namespace.clone(),
                id: (first_shard + index) as u16,
                range: HashRange::of_shard(index, shards),
            }));
        }
        Ok(layout)
    }

    pub(crate) fn shards(&self) -> Vec<u16> {
        let ids = self.namespaces.iter().flat_map(|it| it.first_shard..it.first_shard + it.shards);
        ids.map(|id| id as u16).collect()
    }

    /// Each namespace, as `NAME:SHARDS`.
    pub(crate) fn specs(&self) -> Vec<String> {
        self.namespaces.iter().map(|it| format!("{}:{}", it.name, it.shards)).collect()
    }
}
