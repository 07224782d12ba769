"""Wrong types and bad values raise at the call, and name their cause."""

import asyncio
import math
import typing
from collections.abc import Callable
from typing import Any

import pytest

import oxeye

Call = Callable[[Any], object]

WRONG_TYPES: list[tuple[Call, str]] = [
    (lambda c: c.get(7), "key must be str or bytes, not int"),
    (lambda c: c.put("/a", None), "value must be str or bytes, not NoneType"),
    (lambda c: c.put("/a", [1, 2]), "value must be str or bytes, not list"),
    (lambda c: c.put("/a", "", if_version="1"), "if_version must be int, not str"),
    (lambda c: c.put("/a", "", if_version=True), "if_version must be int, not bool"),
    (lambda c: c.put("/a", "", if_absent="no"), "if_absent must be bool, not str"),
    (lambda c: c.put("/a", "", ephemeral=1), "ephemeral must be bool or a session"),
    (lambda c: c.put("/a", "", if_missing=True), "unexpected keyword argument 'if_missing'"),
    (lambda c: c.put("/a", "", sequence=1), "sequence must be a list"),
    (lambda c: c.put("/a", "", indexes=["ab"]), "an index must be a pair, not str"),
    (lambda c: c.get_many("/a"), "keys must be a list or another iterable, not str"),
    (lambda c: c.put_many(["ab"]), "an item must be a pair, not str"),
    (lambda c: c.put_many([oxeye.Put("/a", "")], if_absent=True), "with options for all"),
    (lambda c: c.lock("a", timeout="5"), "timeout must be seconds or a timedelta, not str"),
    (lambda c: c.notifications(prefix=1), "prefix must be str or bytes"),
]

BAD_VALUES: list[tuple[Call, str]] = [
    (lambda c: c.get("\ud800"), "key is not text"),
    (lambda c: c.get("/a", comparison="near"), "comparison must be one of"),
    (lambda c: c.get("/a", shard=0, partition_key="p"), "partition_key or shard, not both"),
    (lambda c: c.put("/a", "", if_absent=True, if_version=1), "if_absent or if_version"),
    (lambda c: c.put("/a", "", if_version=2**70), "if_version is out of range"),
    (lambda c: c.put("/a", "", sequence=[-1]), "a delta is out of range: -1"),
    (lambda c: c.put_many([("a", "b", "c")]), "an item must be a pair, not 3 items"),
    (lambda c: c.list(prefix="/a", children="/a"), "prefix or children, not both"),
    (lambda c: c.range_scan(secondary_key="a"), "a secondary key needs an index"),
    (lambda c: c.list(prefix="/a", atomic=True), "an atomic scan takes a range"),
    (lambda c: c.lock("a", timeout=-1), "timeout must be 0 or more"),
    (lambda c: c.lock("a", timeout=math.nan), "timeout must be 0 or more"),
    (lambda c: c.notifications(resume="nonsense"), "cursor"),
]


@pytest.mark.parametrize("face", [oxeye.Client, oxeye.AsyncClient])
def test_arguments_are_refused_before_anything_is_awaited(address: str, face: Any) -> None:
    client = face(address, lazy=True)
    for call, message in WRONG_TYPES:
        with pytest.raises(TypeError, match=message):
            call(client)
    for call, message in BAD_VALUES:
        with pytest.raises(ValueError, match=message) as refusal:
            call(client)
        assert isinstance(refusal.value, oxeye.Error)


def test_the_clients_own_rules_hold(client: oxeye.Client) -> None:
    with pytest.raises(oxeye.TooLargeError):
        client.put("k" * (oxeye.MAX_KEY_BYTES + 1), "")
    with pytest.raises(oxeye.InvalidArgumentError, match="partition key"):
        client.put("/q", "", sequence=[1])
    with pytest.raises(oxeye.ShardNotFoundError):
        client.get("/a", shard=99)
    with pytest.raises(TypeError):
        client.put_many([("/a", "1"), ("/b", 2)])  # type: ignore[list-item]
    assert client.get("/a") is None


def test_every_option_in_the_types_is_read(other: oxeye.Client, address: str) -> None:
    calls: dict[Any, Callable[..., object]] = {
        oxeye.ClientOptions: lambda **options: oxeye.Client(address, **options),
        oxeye.ServerOptions: oxeye.Server,
        oxeye.TlsOptions: oxeye.Tls,
        oxeye.PutOptions: lambda **options: other.put("/a", "", **options),
        oxeye.GetOptions: lambda **options: other.get("/a", **options),
        oxeye.DeleteOptions: lambda **options: other.delete("/a", **options),
        oxeye.DeleteRangeOptions: lambda **options: other.delete_range("/a", "/b", **options),
        oxeye.UpdateOptions: lambda **options: other.update("/a", repr, **options),
        oxeye.ScanOptions: other.range_scan,
        oxeye.NotificationOptions: other.notifications,
    }
    for options, call in calls.items():
        for name in typing.get_type_hints(options):
            with pytest.raises(TypeError, match=f"^{name} must be .*, not object$"):
                call(**{name: object()})


def test_the_longest_times_overflow_nothing(other: oxeye.Client) -> None:
    with other.lock("a", timeout=math.inf), other.shard_updates() as updates:
        assert len(updates.next(timeout=1e300)) == 3


def test_a_panic_is_an_ordinary_error() -> None:
    with pytest.raises(oxeye.InternalError, match="a bug in oxeye: on purpose"):
        oxeye._native._panic(is_async=False)
    with pytest.raises(oxeye.InternalError, match="a bug in oxeye: on purpose"):
        asyncio.run(oxeye._native._panic(is_async=True))
