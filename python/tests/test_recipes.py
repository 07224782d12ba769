"""Locks, elections, mirrors, watches, registrations and updates, on both faces."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, Connect, claims, eventually, value

import oxeye


def test_a_lock_has_one_holder(client: oxeye.Client, other: oxeye.Client) -> None:
    with ThreadPoolExecutor() as threads, other.lock("a") as first:
        assert client.try_lock("a") is None
        with pytest.raises(TimeoutError):
            client.lock("a", timeout=0.05)
        eventually(lambda: claims(other) == 1)
        waiter = threads.submit(client.lock, "a")
        eventually(lambda: claims(other) == 2)
        assert not waiter.done()
        first.unlock()
    with waiter.result() as second:
        assert second.token > first.token
        assert 0 < second.time_left() <= 15
        assert repr(second) == f"<oxeye.LockGuard token={second.token} lost=False>"
    assert second.is_lost()
    assert other.try_lock("a") is not None


def test_an_exception_releases_the_lock(client: oxeye.Client, other: oxeye.Client) -> None:
    for exception in (KeyError, KeyboardInterrupt):
        with pytest.raises(exception), client.lock("a", timeout=PATIENCE) as guard:
            raise exception
        other.lock("a", timeout=PATIENCE).unlock()
        assert guard.is_lost()


@pytest.mark.parametrize("raised", [None, KeyError, KeyboardInterrupt])
def test_leaving_a_block_whose_lock_was_lost(
    connect: Connect,
    proxy: oxeye.Proxy,
    caplog: pytest.LogCaptureFixture,
    raised: type[BaseException] | None,
) -> None:
    def work() -> None:
        with connect(proxy.address, session_timeout=2).lock("a") as guard:
            with proxy.calls().mute():
                guard.lost()
            if raised:
                raise raised

    with pytest.raises(KeyboardInterrupt if raised is KeyboardInterrupt else oxeye.LockLostError):
        work()
    if raised is KeyboardInterrupt:
        eventually(lambda: "a block that was interrupted" in caplog.text)


def test_an_election(client: oxeye.Client, other: oxeye.Client) -> None:
    election = client.election("e")
    with election.observe() as leaders:
        assert next(leaders) is election.leader() is None
        with election.campaign("me") as lead:
            assert next(leaders) == election.leader() == oxeye.Leader(b"me", lead.token)
            with pytest.raises(TimeoutError):
                other.election("e").campaign("you", timeout=0.05)
            lead.set_value("still me")
            assert next(leaders) == oxeye.Leader(b"still me", lead.token)
            lead.resign()
        eventually(lambda: next(leaders) is None)


def test_a_blocking_job_runs_again_after_a_loss(proxy: oxeye.Proxy) -> None:
    tokens = []

    def job(lead: oxeye.Leadership) -> int:
        tokens.append(lead.token)
        if len(tokens) == 1:
            with proxy.calls().mute():
                lead.lost()
        return lead.token

    with oxeye.Client(proxy.address, session_timeout=2) as client:
        assert client.election("e").lead("me", job) == tokens[1] > tokens[0]
        with pytest.raises(ZeroDivisionError):
            client.election("e").lead("me", lambda _: 1 / 0)
        assert client.election("e").leader() is None


def test_a_mirror(client: oxeye.Client, other: oxeye.Client) -> None:
    other.put_many({"/m/a": "1", "/m/b": "2", "/n": "3"})
    with client.mirror("/m/") as mirror:
        before, changes = mirror.changes()
        assert {key: record.value for key, record in before.items()} == {"/m/a": b"1", "/m/b": b"2"}
        assert before.range("/m/b") == [other.get("/m/b")] == [mirror.get("/m/b")]
        mirror.wait_for(other.put("/m/c", "4"))
        assert next(changes) == oxeye.RecordPut(mirror.snapshot()["/m/c"])
        other.delete("/m/a")
        assert list(mirror.wait_until(lambda now: "/m/a" not in now)) == ["/m/b", "/m/c"]
        assert next(changes) == oxeye.RecordDeleted(before["/m/a"])
        other.delete_range("/m/a", "/m/z")
        mirror.reload()
        assert (len(mirror.snapshot()), len(before)) == (0, 2)
        assert mirror.status().is_healthy
        assert mirror.confirmed_ago() is not None
    with pytest.raises(oxeye.ClosedError):
        mirror.get("/m/a")


def test_a_mirrors_errors(client: oxeye.Client) -> None:
    mirror = client.mirror("/m/")
    with pytest.raises(ValueError, match="prefix"):
        mirror.get("/n")
    with pytest.raises(TimeoutError):
        mirror.wait_until(len, timeout=0.01)
    with pytest.raises(KeyError):
        mirror.wait_until(lambda now: now["/m/absent"])
    client.put("/m/big", bytes(5000))
    with pytest.raises(oxeye.TooLargeError):
        client.mirror("/m/", max_bytes=1000)


def test_a_watch_keeps_its_last_good_value(client: oxeye.Client, other: oxeye.Client) -> None:
    other.put("/limit", "1")
    with client.watch("/limit", int) as limit:
        events = limit.events()
        other.put("/limit", "many")
        invalid = next(events)
        assert isinstance(invalid, oxeye.ValueInvalid)
        assert (invalid.error.key, "ValueError" in str(invalid.error)) == ("/limit", True)
        assert (limit.get(), len(limit.errors())) == (1, 1)
        other.put("/limit", "2")
        assert (next(events), limit.get(), limit.errors()) == (oxeye.ValueSet("/limit", 2), 2, [])
        other.delete("/limit")
        assert (next(events), limit.get()) == (oxeye.ValueRemoved("/limit"), None)
        other.put("/limit", "few")
        next(events)
        with pytest.raises(oxeye.InvalidValueError, match="few"):
            limit.get()
    assert list(events) == []
    with pytest.raises(oxeye.ClosedError):
        limit.get()


def test_a_watch_of_a_prefix_parses_each_version_once(client: oxeye.Client) -> None:
    client.put_many({"/c/a": "[1]", "/c/b": "{", "/d": "3"})
    with client.watch_prefix("/c/", json.loads) as config:
        assert config.entries() == {"/c/a": [1]}
        assert config.get("/c/a") is config.get("/c/a")
        assert [error.key for error in config.errors()] == ["/c/b"]
        with pytest.raises(ValueError, match="needs a key"):
            config.get()
        assert client.delete_prefix("/c/") == 2
        eventually(lambda: not config.entries())


def test_a_watch_outlasts_ctrl_c_and_goes_with_its_owner(proxy: oxeye.Proxy) -> None:
    class Owner:
        def __init__(self) -> None:
            self.is_interrupted = False
            self.watch = client.watch("/a", self.parse)

        def parse(self, data: bytes) -> int:
            if not self.is_interrupted:
                self.is_interrupted = True
                raise KeyboardInterrupt
            return int(data)

    with oxeye.Client(proxy.address) as client:
        events = Owner().watch.events()
        client.put("/a", "1")
        with pytest.raises(KeyboardInterrupt):
            next(events)
        assert events.next(PATIENCE) == oxeye.ValueSet("/a", 1)
        del events
        gc.collect()
        proxy.open_calls("notifications").wait_for(0, timeout=PATIENCE)


def test_a_job_that_resigns_by_itself_runs_once(address: str) -> None:
    runs: list[bool] = []

    def job(lead: oxeye.Leadership) -> str:
        assert not runs
        lead.resign()
        runs.append(lead.has_lasted())
        return "done"

    with oxeye.Client(address) as client:
        assert (client.election("e").lead("me", job), runs) == ("done", [True])


def test_a_mirror_waits_for_a_put_on_its_shard_alone(connect: Connect) -> None:
    with oxeye.Server(shards=2) as server, oxeye.Proxy(server.address) as proxy:
        client = connect(proxy.address)
        with client.mirror("/m/") as mirror, proxy.calls("reads").shard(1).mute():
            put = client.put("/m/a", "1", shard=0)
            mirror.wait_for(put)
            assert mirror.snapshot()["/m/a"].version == put.version


def test_a_jobs_result_outlasts_a_failure_to_resign(proxy: oxeye.Proxy) -> None:
    with oxeye.Client(proxy.address, request_timeout=2) as client:
        client.election("e").lead("me", lambda _: proxy.calls("writes").mute()).lift()


def test_a_registration_puts_its_record_back(client: oxeye.Client, other: oxeye.Client) -> None:
    with client.register("/api/1", "a") as registration:
        with pytest.raises(oxeye.ConflictError):
            other.register("/api/1", "b", if_absent=True)
        registration.update("c")
        events = registration.events()
        other.delete("/api/1")
        assert isinstance(next(events), oxeye.RegistrationLost)
        assert next(events) == oxeye.RegistrationRestored()
        assert (value(other, "/api/1"), registration.is_registered()) == (b"c", True)
    assert (value(other, "/api/1"), registration.is_registered()) == (None, False)


def test_an_update_runs_again_after_a_conflict(client: oxeye.Client, other: oxeye.Client) -> None:
    def append(old: oxeye.Record | None) -> bytes:
        if old is None:
            other.put("/a", "theirs", partition_key="p")
        return (old.value if old else b"") + b"+mine"

    new = client.update("/a", append, partition_key="p", indexes={"by": "me"})
    assert new == other.get("/a", partition_key="p")
    assert (new.value, list(other.list(index="by"))) == (b"theirs+mine", ["/a"])


def test_an_update_that_raises_or_declines_writes_nothing(client: oxeye.Client) -> None:
    with pytest.raises(ZeroDivisionError):
        client.update("/a", lambda _: str(1 / 0))
    with pytest.raises(TypeError, match="the result of change must be str or bytes, not NoneType"):
        client.update("/a", lambda _: None)  # type: ignore[arg-type,return-value]
    assert client.try_update("/a", lambda _: None) is client.get("/a") is None


def test_a_fenced_write_needs_its_lock(client: oxeye.Client) -> None:
    with client.lock("a") as guard, client.election("e").campaign("me") as lead:
        guard.put("/a", "1")
        client.update("/a", lambda _: "2", fence=lead)
    with pytest.raises(oxeye.LockLostError):
        guard.put("/a", "3")
    with pytest.raises(oxeye.LockLostError):
        client.update("/a", lambda _: "4", fence=lead)
    assert value(client, "/a") == b"2"


def test_a_counter(client: oxeye.Client) -> None:
    counter = client.counter("/n")
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(counter.add, [1] * 20)) == list(range(1, 21))
    assert (counter.add(-25), counter.get()) == (-5, -5)
