"""The exceptions."""

import builtins
from collections.abc import Sequence
from typing import Any, ClassVar


class Error(Exception):
    """The base of every exception of oxeye. A failure behind it is its `__cause__`."""

    key: str | None = None
    """The key of the operation."""
    shard: int | None = None
    """The shard that was asked."""
    address: str | None = None
    """The `host:port` that was asked."""
    reason: str | None = None
    """What exactly is wrong with the way to the server, such as `certificate_name`."""

    _by_kind: ClassVar[dict[str, type["Error"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        # The kinds are the names of the Rust client's `ErrorKind`.
        if kind is not None:
            cls.__module__ = "oxeye"
            cls._by_kind[kind] = cls


Error.__module__ = "oxeye"


class InvalidConfigError(Error, ValueError, kind="invalid_config"):
    """An option of a client or a server is wrong."""


class InvalidArgumentError(Error, ValueError, kind="invalid_argument"):
    """An argument is out of range, or the request would harm the server."""


class InvalidCursorError(Error, ValueError, kind="invalid_cursor"):
    """A cursor is damaged, too new, or from another namespace."""


class InvalidValueError(Error, ValueError, kind="invalid_value"):
    """A stored value is not what the operation needs, as for a counter."""


class TooLargeError(Error, ValueError, kind="too_large"):
    """A key, a value, a reply or a mirror is past its limit."""


class ConflictError(Error, kind="conflict"):
    """The record's version is not the expected one, or it exists although it must not."""


class OutcomeUnknownError(Error, kind="outcome_unknown"):
    """The write was sent, and may or may not have been applied.

    It is no `TimeoutError` or `ConnectionError`, so that a retry loop does not repeat the write by
    accident.
    """


class UnavailableError(Error, ConnectionError, kind="unavailable"):
    """No server could be reached, or none was ready. Nothing was changed."""


class TimeoutError(Error, builtins.TimeoutError, kind="timeout"):
    """The request timeout or the call's own `timeout` has passed. Nothing was changed."""


class NamespaceNotFoundError(Error, kind="namespace_not_found"):
    """The namespace does not exist."""


class ShardNotFoundError(Error, kind="shard_not_found"):
    """The shard does not exist, or was split during the request."""


class NotificationsDisabledError(Error, kind="notifications_disabled"):
    """The namespace keeps no notifications."""


class SessionLostError(Error, kind="session_lost"):
    """The session has ended, and its ephemeral records with it."""


class LockLostError(Error, kind="lock_lost"):
    """A lock, a lead or a job was lost, so somebody else may have had it meanwhile."""


class UnauthenticatedError(Error, PermissionError, kind="unauthenticated"):
    """The server wants a token, or refused this one."""


class PermissionDeniedError(Error, PermissionError, kind="permission_denied"):
    """The server knows the caller but refused the request, or the address it was sent to."""


class TlsError(Error, ConnectionError, kind="tls"):
    """The TLS handshake failed."""


class UnsupportedError(Error, kind="unsupported"):
    """The server does not offer what was asked for, or would get it wrong."""


class ClosedError(Error, kind="closed"):
    """The client or the subscription is closed, is not connected, or was made before a fork."""


class ServerError(Error, kind="server"):
    """The server failed, could not start, or sent something that makes no sense."""


class InternalError(Error, kind="internal"):
    """A bug in oxeye. A write that ends with it may have been applied."""


class BulkError(Error, kind="bulk"):
    """Some items of a bulk call failed. The others have taken effect."""

    results: Sequence[Any] = ()
    """For each item, in order, its result or its `Error`."""
