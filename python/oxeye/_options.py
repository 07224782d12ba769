"""The keyword arguments that several calls share. None stands for any option's default."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from os import PathLike
from typing import Literal, TypeAlias, TypedDict

from ._native import (
    AsyncLeadership,
    AsyncLockGuard,
    AsyncSession,
    Leadership,
    LockGuard,
    Session,
    Tls,
)
from ._types import KeyOrder

Data: TypeAlias = str | bytes | bytearray | memoryview
Seconds: TypeAlias = float | timedelta
Path: TypeAlias = str | PathLike[str]
Indexes: TypeAlias = Mapping[str, Data] | Iterable[tuple[Data, Data]]


class ClientOptions(TypedDict, total=False):
    """The options of `Client`, `AsyncClient` and `SharedResources`."""

    namespace: str | None
    identity: str | None
    lazy: bool | None
    key_order: KeyOrder | None
    metrics: bool | None
    tls: Tls | bool | None
    token: str | Callable[[], str] | None
    token_file: Path | None
    authority: str | None
    leaders: Mapping[str, str] | None
    request_timeout: Seconds | None
    connect_timeout: Seconds | None
    session_timeout: Seconds | None
    heartbeat_interval: Seconds | None
    retry_backoff: tuple[Seconds, Seconds] | None
    keepalive: tuple[Seconds, Seconds] | None
    health_check_interval: Seconds | None
    connections_per_node: int | None
    subscription_max_age: Seconds | None
    liveness_interval: Seconds | None
    subscription_buffer_bytes: int | None
    max_batch_operations: int | None
    max_batch_bytes: int | None
    max_pending_bytes: int | None
    read_batches_in_flight: int | None
    write_batches_in_flight: int | None
    random_seed: int | None


class TlsOptions(TypedDict, total=False):
    """The options of `Tls`."""

    ca: Data | None
    ca_file: Path | None
    identity: tuple[Data, Data] | None
    identity_files: tuple[Path, Path] | None
    server_name: str | None


class ServerOptions(TypedDict, total=False):
    """The options of `Server`."""

    data_dir: Path | None
    shards: int | None
    namespaces: Iterable[str] | None
    key_order: KeyOrder | None
    bind: str | None
    notifications_enabled: bool | None
    notifications_retention: Seconds | None
    auth_token: str | None
    tls_files: tuple[Path, Path] | None
    tls_client_ca_file: Path | None
    cache_size: int | None
    request_memory: int | None


class _Target(TypedDict, total=False):
    partition_key: Data | None
    shard: int | None


class DeleteRangeOptions(_Target, total=False):
    """The options of `delete_range`."""

    repeatable: bool | None


class DeleteOptions(DeleteRangeOptions, total=False):
    """The options of `delete`."""

    if_version: int | None


class PutOptions(DeleteOptions, total=False):
    """The options of `put`."""

    if_absent: bool | None
    ephemeral: bool | Session | AsyncSession | None
    sequence: Iterable[int] | None
    indexes: Indexes | None
    override_version_id: int | None
    override_modifications: int | None


class GetOptions(_Target, total=False):
    """The options of `get`."""

    comparison: Literal["equal", "floor", "ceiling", "lower", "higher"] | None
    index: Data | None
    without_value: bool | None


class UpdateOptions(TypedDict, total=False):
    """The options of `update` and `try_update`."""

    partition_key: Data | None
    indexes: Indexes | None
    fence: LockGuard | Leadership | AsyncLockGuard | AsyncLeadership | None


class _Range(_Target, total=False):
    prefix: Data | None
    start: Data | None
    end: Data | None


class ScanOptions(_Range, total=False):
    """The options of `list` and `range_scan`."""

    children: Data | None
    index: Data | None
    secondary_key: Data | None
    include_internal_keys: bool | None
    atomic: bool | None


class NotificationOptions(_Range, total=False):
    """The options of `notifications`."""

    resume: Data | None
