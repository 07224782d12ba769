//! One moment of each shard, in a temporary table.
//!
//! With it a slow reader holds no snapshot open, a scan that is cut can start again, and Oxia's
//! index entries find their records, all in little memory.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use oxeye::{ErrorKind, KeyOrder, Shard};
use prost::Message;
use redb::{
    BackendError, Database, ReadOnlyTable, ReadableDatabase, ReadableTable, StorageBackend,
    TableDefinition,
};
use tempfile::SpooledTempFile;

use super::item::{Hashes, Index, Item};
use super::source::{Row, Source};
use super::{UNSPILLED_BYTES, no_temporary_file};

/// A record's [`sort_key`] and shard.
type Place = (&'static [u8], i64);
/// Its key and shard, with an index's name and a secondary key.
type Entry = (&'static [u8], i64, &'static [u8], &'static [u8]);

const ITEMS: TableDefinition<Place, &[u8]> = TableDefinition::new("items");
const ENTRIES: TableDefinition<Entry, ()> = TableDefinition::new("entries");
pub(super) const CACHE_BYTES: usize = 16 << 20;
/// How often one shard's scan is started.
const ATTEMPTS: u32 = 5;

pub(super) struct Staging {
    items: ReadOnlyTable<Place, &'static [u8]>,
    entries: ReadOnlyTable<Entry, ()>,
    order: KeyOrder,
    _database: Database,
}

impl Staging {
    /// Reads all shards. `on_record` is called for each record that comes.
    pub(super) async fn read(source: &Source, on_record: impl Fn()) -> Result<Self> {
        let spool = Spool(Mutex::new(SpooledTempFile::new(UNSPILLED_BYTES)));
        let database =
            Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(spool)?;
        // The order is a courtesy, and a gateway may keep it back.
        let order = source.client.key_order().await.unwrap_or(KeyOrder::Natural);
        let mut shards: Vec<_> = source.client.shards().into_iter().map(|it| (it, 1)).collect();
        ensure_cover(shards.iter().map(|(shard, _)| shard), Hashes::ALL)?;
        while let Some((shard, attempt)) = shards.pop() {
            let Err(error) = read_shard(&database, source, (&shard, order), &on_record).await
            else {
                continue;
            };
            match error.downcast_ref().map(oxeye::Error::kind) {
                Some(ErrorKind::Unavailable | ErrorKind::ShardNotFound) if attempt < ATTEMPTS => {
                    tracing::info!(shard = shard.id, %error, "reading a shard anew");
                    let (hashes, mut heirs) = (Hashes::from(&shard.hashes), source.client.shards());
                    heirs.retain(|heir| hashes.contains((&heir.hashes).into()));
                    ensure_cover(heirs.iter(), hashes)?;
                    shards.extend(heirs.into_iter().map(|heir| (heir, attempt + 1)));
                }
                _ => return Err(error),
            }
        }
        let tables = database.begin_read()?;
        let (items, entries) = (tables.open_table(ITEMS)?, tables.open_table(ENTRIES)?);
        Ok(Self { items, entries, order, _database: database })
    }

    /// The records, in the namespace's key order.
    pub(super) fn items(&self) -> Result<impl Iterator<Item = Result<Item>>> {
        Ok(self.items.iter()?.map(|row| {
            let mut item = Item::decode(Bytes::copy_from_slice(row?.1.value()))?;
            let on = |shard| (&*item.key, shard, &[][..], &[][..]);
            let mut indexes = Vec::new();
            for entry in self.entries.range(on(item.shard)..on(item.shard + 1))? {
                let (entry, _) = entry?;
                let (.., name, key) = entry.value();
                let [name, key] = [name, key].map(Bytes::copy_from_slice);
                indexes.push(Index { name, key });
            }
            item.indexes.append(&mut indexes);
            Ok(item)
        }))
    }

    pub(super) fn contains(&self, key: &[u8]) -> Result<bool> {
        let key = &*sort_key(self.order, key);
        Ok(self.items.range((key, i64::MIN)..=(key, i64::MAX))?.next().transpose()?.is_some())
    }
}

/// After an error the table holds nothing of the shard.
async fn read_shard(
    database: &Database,
    source: &Source,
    (shard, order): (&Shard, KeyOrder),
    on_record: impl Fn(),
) -> Result<()> {
    let transaction = database.begin_write()?;
    let (mut items, mut entries) =
        (transaction.open_table(ITEMS)?, transaction.open_table(ENTRIES)?);
    let keep = |row| {
        match row {
            Row::Item(item) => {
                on_record();
                items
                    .insert((&*sort_key(order, &item.key), shard.id), &*item.encode_to_vec())
                    .map(drop)
            }
            Row::Entry(key, index) => {
                entries.insert((&*key, shard.id, &*index.name, &*index.key), ()).map(drop)
            }
        }
        .with_context(no_temporary_file)
    };
    source.scan(shard, keep).await?;
    drop((items, entries));
    transaction.commit().with_context(no_temporary_file)
}

/// Bytes that sort as `key` does, and that no other key has.
fn sort_key(order: KeyOrder, key: &[u8]) -> Vec<u8> {
    if order != KeyOrder::Hierarchical {
        return key.into();
    }
    let level =
        key.iter().filter(|&&byte| byte == b'/').count() - usize::from(key.ends_with(b"//"));
    let mut bytes = Vec::from((level as u32).to_be_bytes());
    for &byte in key {
        match byte {
            b'/' => bytes.extend([u8::MAX, 1]),
            u8::MAX => bytes.extend([u8::MAX, 0]),
            _ => bytes.push(byte),
        }
    }
    bytes
}

fn ensure_cover<'a>(shards: impl Iterator<Item = &'a Shard>, hashes: Hashes) -> Result<()> {
    let count = |hashes: Hashes| u64::from(hashes.max - hashes.min) + 1;
    let covered: u64 = shards.map(|shard| count((&shard.hashes).into())).sum();
    ensure!(covered == count(hashes), "the namespace's shards are being replaced; try again");
    Ok(())
}

/// A file that nobody else sees, and that need not survive a crash.
#[derive(Debug)]
struct Spool(Mutex<SpooledTempFile>);

impl Spool {
    fn at<T>(
        &self,
        place: SeekFrom,
        work: impl FnOnce(&mut SpooledTempFile) -> io::Result<T>,
    ) -> Result<T, BackendError> {
        let mut file = self.0.lock().expect("no panic unwinds through it");
        file.seek(place)?;
        Ok(work(&mut file)?)
    }
}

impl StorageBackend for Spool {
    fn len(&self) -> Result<u64, BackendError> {
        self.at(SeekFrom::End(0), Seek::stream_position)
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), BackendError> {
        self.at(SeekFrom::Start(offset), |file| file.read_exact(bytes))
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.at(SeekFrom::Start(0), |file| file.set_len(length))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.at(SeekFrom::Start(offset), |file| file.write_all(bytes))
    }
}
