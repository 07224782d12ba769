//! A position in every shard, and its text.

use std::fmt::{self, Write as _};
use std::str::FromStr;

use oxeye_proto::hash::HashRange;

use super::continuity::{Lineage, Position};
use crate::cluster::ShardKey;
use crate::transport::without_bom;
use crate::types::{Error, ErrorKind, Result};

const MAGIC: &str = "oxeye-cursor";
const VERSION: u32 = 1;
const LINEAGES: [(&str, Lineage); 3] =
    [("p", Lineage::Plain), ("c", Lineage::Child), ("r", Lineage::Rewound)];

/// Where a subscription stands, to be resumed later or in another process.
///
/// It displays as one line of ASCII, and parses from it. The line has a format version and a
/// checksum; every later version of this crate reads it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let saved = client.notifications().await?.cursor().to_string();
/// client.put("/written/meanwhile", "1").await?;
///
/// let mut events = client.notifications().resume(saved.parse()?).await?;
/// assert_eq!(events.try_next().await?.unwrap().key().unwrap(), "/written/meanwhile");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    namespace: String,
    /// Oldest first. A parent stays until the gaps of all its children have been handed over.
    shards: Vec<(ShardKey, Position)>,
}

/// Where a watcher starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Start {
    /// At the shard's present end.
    Now,
    At(Position),
    /// In a shard whose keys were followed elsewhere, up to this offset, or not at all.
    Inherited(Option<i64>),
}

impl Cursor {
    /// The namespace that it belongs to.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Each shard's id, with the offset after which it resumes.
    pub fn offsets(&self) -> impl Iterator<Item = (i64, i64)> {
        self.shards.iter().map(|(shard, position)| (shard.id, position.offset))
    }

    pub(super) fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into(), shards: Vec::new() }
    }

    /// The hashes of the shard `id`, if it has a position there or only in newer shards, its children.
    pub(super) fn hashes_of(&self, id: i64) -> Option<HashRange> {
        let shards = || self.shards.iter().map(|(shard, _)| *shard);
        let join =
            |a: HashRange, b: HashRange| HashRange { min: a.min.min(b.min), max: a.max.max(b.max) };
        match shards().all(|shard| shard.id > id) {
            true => shards().map(|shard| shard.hashes).reduce(join),
            false => shards().rfind(|shard| shard.id == id).map(|shard| shard.hashes),
        }
    }

    /// The shards that no newer one has touched, with their positions.
    pub(super) fn positions(&self) -> impl Iterator<Item = (ShardKey, Position)> {
        self.shards.iter().copied().filter(|&(shard, at)| self.start(shard) == Start::At(at))
    }

    /// Where to resume `shard`.
    pub(super) fn start(&self, shard: ShardKey) -> Start {
        let overlaps =
            |(other, _): &&(ShardKey, Position)| other.hashes.intersection(shard.hashes).is_some();
        match self.shards.iter().rfind(overlaps) {
            Some((newest, position)) if *newest == shard => Start::At(*position),
            newest => Start::Inherited(newest.map(|(_, position)| position.offset)),
        }
    }

    /// Moves a shard that the cursor has.
    pub(super) fn advance(&mut self, shard: ShardKey, position: Position) {
        if let Some(entry) = self.shards.iter_mut().find(|(other, _)| *other == shard) {
            entry.1 = position;
        }
    }

    /// Adds a shard, and drops those whose share of `followed` newer ones have wholly taken over.
    pub(super) fn add(&mut self, shard: ShardKey, position: Position, followed: HashRange) {
        self.shards.retain(|(other, _)| *other != shard);
        self.shards.push((shard, position));
        let mut index = 0;
        while let Some((old, _)) = self.shards.get(index) {
            let newer = &self.shards[index + 1..];
            let touched =
                old.hashes.intersection(shard.hashes).and(old.hashes.intersection(followed));
            if touched.is_some_and(|hashes| is_covered(hashes, newer)) {
                self.shards.remove(index);
            } else {
                index += 1;
            }
        }
    }
}

fn is_covered(hashes: HashRange, shards: &[(ShardKey, Position)]) -> bool {
    let mut next = hashes.min;
    while let Some((shard, _)) = shards.iter().find(|(shard, _)| shard.hashes.contains(next)) {
        if shard.hashes.max >= hashes.max {
            return true;
        }
        next = shard.hashes.max + 1;
    }
    false
}

fn checksum(text: &str) -> String {
    format!("#{:08x}", oxeye_proto::hash::key_hash(text.as_bytes()))
}

/// `oxeye-cursor VERSION NAMESPACE SHARD… #CHECKSUM`, where a shard is
/// `id:min-hash:max-hash:offset:mark:timestamp:lineage:epoch`. A sealed timestamp starts with `+`.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = format!("{MAGIC} {VERSION} {}", self.namespace);
        for (ShardKey { id, hashes }, position) in &self.shards {
            let Position { offset, mark, timestamp, sealed, lineage, leader_epoch } = position;
            let seal = if *sealed && *timestamp != Some(0) { "+" } else { "" };
            let timestamp = timestamp.map(|time| format!("{seal}{time}")).unwrap_or_default();
            let lineage = LINEAGES[*lineage as usize].0;
            write!(
                text,
                " {id}:{}:{}:{offset}:{mark}:{timestamp}:{lineage}:{leader_epoch}",
                hashes.min, hashes.max
            )?;
        }
        write!(f, "{text} {}", checksum(&text))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    /// Blank space, line ends and a byte-order mark make no difference.
    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| Error::new(ErrorKind::InvalidCursor, why);
        let damaged = || refuse("the cursor is damaged");
        let words: Vec<_> = without_bom(text).split_whitespace().collect();
        match words[..] {
            [] => return Err(refuse("the cursor is empty")),
            [MAGIC, version, ..] if version.parse().is_ok_and(|version: u32| version > VERSION) => {
                return Err(refuse(&format!(
                    "the cursor has format {version}; this version reads up to {VERSION}"
                )));
            }
            [first, ..] if first != MAGIC => return Err(refuse("this is not an oxeye cursor")),
            _ => {}
        }
        let [_, _, namespace, shards @ .., sum] = &words[..] else { return Err(damaged()) };
        if *sum != checksum(&words[..words.len() - 1].join(" ")) {
            return Err(refuse("the cursor is damaged: its checksum does not match"));
        }
        let shards = shards.iter().map(|shard| parse_shard(shard)).collect::<Option<_>>();
        Ok(Self { namespace: (*namespace).into(), shards: shards.ok_or_else(damaged)? })
    }
}

/// As the line that it displays.
#[cfg(feature = "serde")]
impl serde::Serialize for Cursor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Cursor {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

fn parse_shard(text: &str) -> Option<(ShardKey, Position)> {
    let [id, min, max, offset, mark, timestamp, lineage, leader_epoch] =
        text.split(':').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let hashes = HashRange { min: min.parse().ok()?, max: max.parse().ok()? };
    let position = Position {
        offset: offset.parse().ok()?,
        mark: mark.parse().ok()?,
        timestamp: Some(timestamp)
            .filter(|text| !text.is_empty())
            .map(str::parse)
            .transpose()
            .ok()?,
        sealed: timestamp.starts_with('+') || timestamp == "0",
        lineage: LINEAGES.iter().find(|(name, _)| *name == lineage)?.1,
        leader_epoch: leader_epoch.parse().ok()?,
    };
    let sound =
        -1 <= position.offset && position.offset <= position.mark && position.mark < i64::MAX;
    sound.then_some((ShardKey { id: id.parse().ok()?, hashes }, position))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Saved cursors must open for ever, so this text never changes.
    const FORMAT_1: &str =
        "oxeye-cursor 1 default 0:0:9:-1:-1:0:p:0 4:10:4294967295:7:12::r:31 #80bfcbeb";

    fn key(id: i64, min: u32, max: u32) -> ShardKey {
        ShardKey { id, hashes: HashRange { min, max } }
    }

    fn after(offset: i64) -> Position {
        let lineage = Lineage::Plain;
        Position { offset, mark: offset, timestamp: None, sealed: false, lineage, leader_epoch: 0 }
    }

    #[test]
    fn the_seal_of_a_timestamp_is_saved() {
        for sealed in [false, true] {
            let mut cursor = Cursor::new("default");
            let position = Position { timestamp: Some(5), sealed, ..after(3) };
            cursor.add(key(0, 0, 9), position, HashRange::ALL);
            assert_eq!(cursor.to_string().parse::<Cursor>().unwrap(), cursor);
        }
    }

    #[test]
    fn format_1_opens_however_it_was_saved() {
        let cursor: Cursor = FORMAT_1.parse().unwrap();
        let rewound =
            Position { mark: 12, lineage: Lineage::Rewound, leader_epoch: 31, ..after(7) };
        assert_eq!(cursor.start(key(4, 10, u32::MAX)), Start::At(rewound));
        assert_eq!(cursor.offsets().collect::<Vec<_>>(), [(0, -1), (4, 7)]);
        assert_eq!(cursor.to_string(), FORMAT_1);
        assert_eq!(format!("\u{feff}\r\n{FORMAT_1}\r\n\r\n").parse::<Cursor>().unwrap(), cursor);
    }

    #[test]
    fn what_is_wrong_with_a_cursor_is_named() {
        for (text, cause) in [
            ("", "empty"),
            ("{}", "not an oxeye cursor"),
            ("oxeye-cursor 2 whatever", "format 2"),
            (&FORMAT_1.replace(":7:", ":8:"), "checksum"),
            (&FORMAT_1[..FORMAT_1.len() - 12], "damaged"),
            ("oxeye-cursor", "damaged"),
        ] {
            let error = text.parse::<Cursor>().unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidCursor && error.to_string().contains(cause),
                "{error}"
            );
        }
    }

    #[test]
    fn a_parent_stays_until_both_children_have_had_their_gap() {
        let (parent, left, right) = (key(0, 0, 9), key(1, 0, 4), key(2, 5, 9));
        let mut cursor = Cursor::new("default");
        cursor.add(parent, after(20), HashRange::ALL);
        cursor.add(left, after(30), HashRange::ALL);
        assert_eq!(cursor.start(left), Start::At(after(30)));
        assert_eq!(cursor.start(right), Start::Inherited(Some(20)));
        assert_eq!(cursor.start(key(3, 10, 19)), Start::Inherited(None));
        cursor.add(right, after(40), HashRange::ALL);
        assert_eq!(cursor.offsets().collect::<Vec<_>>(), [(1, 30), (2, 40)]);
    }
}
