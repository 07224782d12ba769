"""Results and events. The native module fills their slots without calling `__init__`."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Generic, Literal, TypeAlias, TypeVar

from ._errors import Error

_T_co = TypeVar("_T_co", covariant=True)
_EPOCH = datetime.fromtimestamp(0, timezone.utc)

KeyOrder: TypeAlias = Literal["hierarchical", "natural"]
GapReason: TypeAlias = Literal["trimmed", "rewound", "split", "unknown_event", "unproved"]
State: TypeAlias = Literal["connecting", "live", "recovering", "unhealthy", "paused"]


@dataclass(frozen=True, slots=True)
class Version:
    """The version of a record. `id` is what `if_version` takes."""

    id: int
    modifications: int
    created_ms: int
    modified_ms: int
    session_id: int | None
    client_identity: str | None

    @property
    def created(self) -> datetime:
        """When the record was created, by the server's clock."""
        return _EPOCH + timedelta(milliseconds=self.created_ms)

    @property
    def modified(self) -> datetime:
        """When the record was last written, by the server's clock."""
        return _EPOCH + timedelta(milliseconds=self.modified_ms)

    @property
    def is_ephemeral(self) -> bool:
        """Whether the record goes with its session."""
        return self.session_id is not None


@dataclass(frozen=True, slots=True)
class Record:
    """A stored record. `index_key` is the secondary key by which it was found."""

    key: str
    value: bytes
    version: Version
    shard: int
    index_key: str | None


@dataclass(frozen=True, slots=True)
class PutResult:
    """What a put stored. For a sequence, `key` is the one that the server made."""

    key: str
    version: Version
    shard: int


@dataclass(frozen=True, slots=True)
class Created:
    """A record was created."""

    key: str
    version_id: int
    shard: int
    offset: int


@dataclass(frozen=True, slots=True)
class Modified:
    """A record was overwritten. It may have been created in the same batch."""

    key: str
    version_id: int
    shard: int
    offset: int


@dataclass(frozen=True, slots=True)
class Deleted:
    """A record was deleted, or its session ended."""

    key: str
    shard: int
    offset: int


@dataclass(frozen=True, slots=True)
class RangeDeleted:
    """A shard's records from `start` to just before `end` were deleted. An empty `end` is open."""

    start: str
    end: str
    shard: int
    offset: int


@dataclass(frozen=True, slots=True)
class Gap:
    """Changes on a shard may have been missed. Read what you need from it again."""

    shard: int
    reason: GapReason


Event: TypeAlias = Created | Modified | Deleted | RangeDeleted | Gap


@dataclass(frozen=True, slots=True)
class SequenceKey:
    """The highest key of a sequence."""

    key: str


@dataclass(frozen=True, slots=True)
class SequenceRestarted:
    """A sequence's highest keys were deleted, so the keys that follow can be old ones."""


SequenceUpdate: TypeAlias = SequenceKey | SequenceRestarted


@dataclass(frozen=True, slots=True)
class RecordPut:
    """A mirror's record is new, or has a new version."""

    record: Record


@dataclass(frozen=True, slots=True)
class RecordDeleted:
    """A mirror's record is gone. This is its last version that was seen."""

    record: Record


Change: TypeAlias = RecordPut | RecordDeleted


@dataclass(frozen=True, slots=True)
class ValueSet(Generic[_T_co]):
    """A watched key has a new good value."""

    key: str
    value: _T_co


@dataclass(frozen=True, slots=True)
class ValueRemoved:
    """A watched record is gone, and its value with it."""

    key: str


@dataclass(frozen=True, slots=True)
class ValueInvalid:
    """A watched record does not parse. Its last good value stays."""

    key: str
    error: Error


@dataclass(frozen=True, slots=True)
class QueueCounts:
    """How many of a queue's jobs are in each state."""

    waiting: int
    delayed: int
    held: int
    dead: int


@dataclass(frozen=True, slots=True)
class RegistrationLost:
    """A registration's record is gone, or may be. It is being put back."""

    cause: Error


@dataclass(frozen=True, slots=True)
class RegistrationRestored:
    """A registration's record is back."""


RegistrationEvent: TypeAlias = RegistrationLost | RegistrationRestored


@dataclass(frozen=True, slots=True)
class SessionLoss:
    """A session has ended, or may have, and its ephemeral records with it."""

    session_id: int
    shard: int
    cause: Error


@dataclass(frozen=True, slots=True)
class Leader:
    """Who leads an election, as the store has it. Only a `Leadership` proves that one leads."""

    value: bytes
    token: int


@dataclass(frozen=True, slots=True)
class Shard:
    """A shard, with the `host:port` of its leader and the key hashes that it owns, inclusive."""

    id: int
    leader: str | None
    min_hash: int
    max_hash: int


@dataclass(frozen=True, slots=True)
class Health:
    """The health of a subscription on one shard."""

    state: State
    offset: int | None
    """Up to where notifications have been received."""
    confirmed_ago: float | None
    """Seconds since a message or a check last showed that the subscription is current."""
    troubled_for: float | None
    """Seconds that the present trouble has lasted."""
    last_error: Error | None
    """The last failure. It stays after a recovery."""
    renewals: int
    failures: int
    assumptions: int
    """How many gaps were raised because nothing was left to prove the history whole."""
    unchecked: bool
    """Whether the server refuses or hides its internal keys, which makes gaps more frequent."""


@dataclass(frozen=True, slots=True)
class Status:
    """The health of a subscription, by shard id."""

    is_healthy: bool
    """Whether it is open and no shard is unhealthy."""
    is_live: bool
    """Whether it is open and every shard is live."""
    closed: bool
    failure: Error | None
    """The permanent failure that ended it."""
    shards: dict[int, Health]


@dataclass(frozen=True, slots=True)
class Metric:
    """One series: a counter's value, or the `sum` and `count` of a histogram's samples."""

    name: str
    labels: dict[str, str]
    sum: float
    count: int | None
