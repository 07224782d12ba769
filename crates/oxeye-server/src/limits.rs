//! Every limit that the server enforces. `docs/server.md` lists them for users.

use std::ops::RangeInclusive;
use std::time::Duration;

/// The largest request message. Oxia cannot log a larger write either.
pub(crate) const MESSAGE_BYTES: usize = 64 << 20;
/// The most operations in one request.
pub(crate) const OPERATIONS: usize = 250_000;
/// The longest key, index name or secondary key in a write.
pub(crate) const KEY_BYTES: usize = 64 << 10;
/// The most index entries of one record.
pub(crate) const INDEX_ENTRIES: usize = 1024;
/// The most numbers in a sequence key.
pub(crate) const SEQUENCE_DELTAS: usize = 1024;
/// The most bytes of index entries and sequence numbers that one request makes.
pub(crate) const EXPANSION_BYTES: usize = 64 << 20;
/// The most memory that a request's lists of index entries and deltas decode to.
pub(crate) const LIST_BYTES: usize = 64 << 20;
/// A notification batch of ended sessions is cut after about this many bytes of keys.
pub(crate) const EXPIRY_BATCH_BYTES: usize = 16 << 20;
/// The most memory for the index entries that a request's range deletes remove one by one.
pub(crate) const UNLINKED_BYTES: usize = 128 << 20;
/// The possible sizes of the memory for requests and replies.
pub(crate) const REQUEST_MEMORY: RangeInclusive<u64> = 1 << 20..=64 << 30;
/// A request or reply up to this size never waits for that memory behind larger ones.
pub(crate) const SMALL_MESSAGE_BYTES: usize = 256 << 10;
/// Nor does one up to this size behind those. Such a reply never waits.
pub(crate) const TINY_MESSAGE_BYTES: usize = 16 << 10;
/// A request up to this size never waits.
pub(crate) const FREE_MESSAGE_BYTES: usize = 1 << 10;
/// How long a call waits for that memory.
pub(crate) const MEMORY_TIMEOUT: Duration = Duration::from_secs(30);
/// A call that has waited this long makes slow peers give theirs up.
pub(crate) const MEMORY_PRESSURE: Duration = Duration::from_secs(5);
/// A peer is slow with a message after this long, and a millisecond more for so many bytes.
pub(crate) const SLOW_PEER: Duration = Duration::from_secs(10);
pub(crate) const SLOW_PEER_RATE: usize = 4 << 10;
/// How long the replies of a call that has given way may stay, before their connection is closed.
pub(crate) const STUCK_SOCKET: Duration = Duration::from_secs(2);
/// The most open calls on one connection.
pub(crate) const CALLS_PER_CONNECTION: usize = 4096;
/// The most open connections.
pub(crate) const CONNECTIONS: usize = 10_000;
/// The most unanswered requests that a write stream reads ahead.
pub(crate) const UNANSWERED_WRITES: usize = 1024;
/// The most bytes of such requests, unless there is only one.
pub(crate) const UNANSWERED_BYTES: usize = 8 << 20;
/// The memory for decoded writes that wait for their turn, and for what they expand to.
pub(crate) const QUEUED_WRITE_BYTES: usize = 2 << 20;
/// The file descriptors that connections leave to the data directory.
#[cfg(unix)]
pub(crate) const RESERVED_DESCRIPTORS: u64 = 32;
/// The most tables. A checkpoint that would make more waits for a merge.
pub(crate) const TABLES: usize = 16;
/// The most threads that read from tables at once.
pub(crate) const READ_THREADS: usize = 8;
/// How many checkpoints a scan may sit out while its caller takes nothing. Its snapshot keeps
/// replaced tables on the disk.
pub(crate) const STALLED_CHECKPOINTS: usize = 64;
/// A disk hangs if the thread that commits makes no step in this time.
pub(crate) const HANGING_DISK: Duration = Duration::from_secs(30);
/// The possible cache sizes.
pub(crate) const CACHE_BYTES: RangeInclusive<u64> = 64 << 10..=64 << 30;
/// The longest name of a namespace.
pub(crate) const NAMESPACE_BYTES: usize = 255;
/// The most shards of all namespaces, served or not.
pub(crate) const ALL_SHARDS: u32 = 16_384;
/// The possible numbers of shards in a namespace.
pub(crate) const SHARDS: RangeInclusive<u32> = 1..=1024;
/// The possible session timeouts.
pub(crate) const SESSION_TIMEOUT_MS: RangeInclusive<u32> = 2_000..=300_000;
/// How long a new connection may take to speak TLS and HTTP/2.
pub(crate) const HANDSHAKE: Duration = Duration::from_secs(20);
/// How long a connection may be silent before TCP probes its peer, and the time between probes.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(15);
/// How long a stopping server waits for peers to take their last statuses.
pub(crate) const GRACE: Duration = Duration::from_millis(500);
