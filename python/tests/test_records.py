"""Reads and writes, on both faces."""

import dataclasses
import pickle
from datetime import datetime, timedelta, timezone
from typing import Any

import pytest
from support import Connect, eventually, value

import oxeye


def test_a_record_comes_back_as_it_was_put(client: oxeye.Client) -> None:
    put = client.put("/a", "é")
    record = client.get("/a")
    assert record == oxeye.Record("/a", "é".encode(), put.version, put.shard, None)
    assert put == oxeye.PutResult("/a", record.version, record.shard)
    assert abs(put.version.created - datetime.now(timezone.utc)) < timedelta(minutes=5)
    assert (put.version.modified, put.version.is_ephemeral) == (put.version.created, False)
    assert client.get("/b") is None
    assert (client.delete("/a"), client.delete("/a")) == (True, False)


def test_results_are_plain_frozen_data(client: oxeye.Client) -> None:
    client.put("/a", "1")
    record: Any = client.get("/a")
    assert {pickle.loads(pickle.dumps(record))} == {record}
    assert repr(record).startswith("Record(key='/a', value=b'1', version=Version(id=")
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.key = "/b"


def test_keys_and_values_are_any_bytes(client: oxeye.Client) -> None:
    for data in (b"\0\xff", bytearray(b"\0\xff"), memoryview(b"\0\xff"), "\0\udcff"):
        assert client.put(b"odd\xfe", data).key == "odd\udcfe"
        assert value(client, "odd\udcfe") == b"\0\xff"
    assert list(client.list()) == ["odd\udcfe"]


def test_a_value_may_be_larger_than_4_mib(client: oxeye.Client) -> None:
    client.put("/big", bytes(9 << 20))
    assert value(client, "/big") == bytes(9 << 20)


def test_conditions(client: oxeye.Client) -> None:
    first = client.put("/a", "1", if_absent=True)
    with pytest.raises(oxeye.ConflictError) as conflict:
        client.put("/a", "2", if_absent=True)
    assert (conflict.value.key, conflict.value.shard) == ("/a", first.shard)
    second = client.put("/a", "2", if_version=first.version.id)
    with pytest.raises(oxeye.ConflictError):
        client.put("/a", "3", if_version=first.version.id)
    with pytest.raises(oxeye.ConflictError):
        client.delete("/a", if_version=first.version.id)
    assert client.delete("/a", if_version=second.version.id)


def test_options_of_a_put(client: oxeye.Client) -> None:
    options: oxeye.PutOptions = {"partition_key": "p", "sequence": [5, 1]}
    assert client.put("/q", "", **options).key == f"/q-{5:020}-{1:020}"
    assert client.put("/q", "", **options).key == f"/q-{10:020}-{2:020}"
    assert [client.put("/s", "", shard=shard).shard for shard in range(3)] == [0, 1, 2]
    assert client.delete("/s", shard=1)
    assert [client.get("/s", shard=shard) is None for shard in range(3)] == [False, True, False]
    version = client.put("/o", "", override_version_id=70, override_modifications=7).version
    assert (version.id, version.modifications) == (70, 7)
    assert client.put("/o", "", if_version=None, ephemeral=None).version.modifications == 8


def test_nearest_keys(client: oxeye.Client) -> None:
    client.put_many(dict.fromkeys(["/a", "/c", "/e"], "v"))
    cases: Any = {"equal": "/c", "floor": "/c", "ceiling": "/c", "lower": "/a", "higher": "/e"}
    for comparison, key in cases.items():
        found = client.get("/c", comparison=comparison, without_value=True)
        assert found is not None
        assert (found.key, found.value) == (key, b"")
    near = client.get_many(["/b", "/d"], comparison="ceiling")
    assert [record and record.key for record in near] == ["/c", "/e"]


def test_indexes(client: oxeye.Client) -> None:
    client.put("/1", "x", indexes={"owner": "bob"})
    client.put("/2", "y", indexes=[("owner", "bobby"), ("owner", "ada")])
    found = client.get("ada", index="owner")
    assert found is not None
    assert (found.key, found.index_key) == ("/2", "ada")
    assert list(client.list(index="owner")) == ["/2", "/1", "/2"]
    assert list(client.list(index="owner", secondary_key="bob")) == ["/1"]


def test_scans_and_range_deletes(client: oxeye.Client) -> None:
    client.put_many((key, key) for key in ["/app/b", "/app/a/deep", "/app/a", "/other"])
    assert client.key_order() == "hierarchical"
    assert list(client.list(prefix="/app/")) == ["/app/a", "/app/b", "/app/a/deep"]
    assert list(client.list(children="/app")) == ["/app/a", "/app/b"]
    rows = client.range_scan(start="/app/b", end="/app/c", atomic=True)
    assert [record.value for record in rows] == [b"/app/b"]
    assert any(key.startswith("__oxia/") for key in client.list(include_internal_keys=True))
    client.delete_range("/app/a", "/app/c")
    assert list(client.list()) == ["/other", "/app/a/deep"]


def test_a_scan_that_is_closed_does_not_look_whole(client: oxeye.Client) -> None:
    client.put_many((f"/{n}", "") for n in range(10))
    with client.list() as keys:
        assert next(keys) == "/0"
    with pytest.raises(oxeye.ClosedError):
        list(keys)


def test_bulk_calls_give_a_result_for_each_item_in_order(client: oxeye.Client) -> None:
    keys = [f"/k{n}" for n in range(2500)]
    assert [put.key for put in client.put_many((key, key) for key in keys)] == keys
    records = client.get_many(["/none", *keys])
    assert [it and it.value.decode() for it in records] == [None, *keys]
    assert client.delete_many(iter(["/k1", "/none", "/k1"])) == [True, False, False]
    assert client.get_many([]) == []


def test_a_bulk_call_that_fails_tells_of_every_item(client: oxeye.Client) -> None:
    taken = client.put("/b", "old")
    with pytest.raises(oxeye.BulkError, match=r"1 of 3 items failed.* index 1") as failure:
        client.put_many({"/a": "new", "/b": "new", "/c": "new"}, if_absent=True)
    kinds = [type(result) for result in pickle.loads(pickle.dumps(failure.value)).results]
    assert kinds == [oxeye.PutResult, oxeye.ConflictError, oxeye.PutResult]
    assert [value(client, key) for key in ("/a", "/b", "/c")] == [b"new", b"old", b"new"]

    puts = client.put_many(
        [oxeye.Put("/b", "2", if_version=taken.version.id), ("/d", "")], partition_key=None
    )
    with pytest.raises(oxeye.BulkError) as failure:
        client.delete_many(
            [oxeye.Delete(it.key, if_version=it.version.id) for it in (taken, *puts)]
        )
    assert failure.value.results[1:] == [True, True]


def test_a_lost_reply_is_an_unknown_outcome(connect: Connect, proxy: oxeye.Proxy) -> None:
    client = connect(proxy.address)
    client.put("/a", "0")
    proxy.calls("writes").drop_reply()
    with pytest.raises(oxeye.OutcomeUnknownError) as unknown:
        client.put("/a", "1")
    assert not isinstance(unknown.value, TimeoutError | ConnectionError)
    assert isinstance(unknown.value.__cause__, oxeye.Error)
    assert value(client, "/a") == b"1"
    proxy.calls("writes").drop_reply()
    assert client.put("/a", "2", repeatable=True).version.modifications == 3


def test_a_read_without_an_answer_is_a_timeout(connect: Connect, proxy: oxeye.Proxy) -> None:
    client = connect(proxy.address, request_timeout=timedelta(seconds=1))
    with proxy.calls("reads").mute(), pytest.raises(TimeoutError) as timeout:
        client.get("/a")
    assert isinstance(timeout.value, oxeye.TimeoutError)


def test_ephemeral_records_go_with_their_client(client: oxeye.Client, other: oxeye.Client) -> None:
    session = client.session("/a")
    with session.lease():
        put = client.put("/a", "", ephemeral=session)
    assert (put.version.session_id, put.shard) == (session.id, session.shard)
    assert client.put("/b", "", ephemeral=True).version.client_identity == client.identity
    client.close()
    assert other.get_many(["/a", "/b"]) == [None, None]
    assert session.is_lost()
    with pytest.raises(oxeye.ClosedError):
        client.get("/a")


def test_a_lost_session_is_announced(connect: Connect, proxy: oxeye.Proxy) -> None:
    client = connect(proxy.address, session_timeout=2)
    session, losses = client.session("/a"), client.session_losses()
    with pytest.raises(TimeoutError):
        session.lost(timeout=0)
    with proxy.calls().mute():
        assert isinstance(session.lost(), oxeye.SessionLostError)
    match next(losses):
        case oxeye.SessionLoss(id, shard, cause):
            assert (id, shard, type(cause)) == (session.id, session.shard, oxeye.SessionLostError)
    with pytest.raises(oxeye.SessionLostError):
        client.put("/a", "", ephemeral=session)


def test_metrics(address: str, connect: Connect, client: oxeye.Client) -> None:
    with pytest.raises(ValueError, match="metrics=True"):
        client.metrics()
    client = connect(address, metrics=True)
    client.put_many(dict.fromkeys("abc", ""))
    puts = {"operation": "put", "outcome": "ok"}
    eventually(
        lambda: (
            ("oxeye.operation.duration", 3)
            in [(it.name, it.count) for it in client.metrics() if it.labels == puts]
        )
    )
