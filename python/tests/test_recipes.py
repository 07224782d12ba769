"""Locks, elections and mirrors, on both faces."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, Connect, claims, eventually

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
    connect: Connect, proxy: oxeye.Proxy, raised: type[BaseException] | None
) -> None:
    def work() -> None:
        with connect(proxy.address, session_timeout=2).lock("a") as guard:
            with proxy.calls().mute():
                guard.lost()
            if raised:
                raise raised

    with pytest.raises(KeyboardInterrupt if raised is KeyboardInterrupt else oxeye.LockLostError):
        work()


def test_an_election(client: oxeye.Client, other: oxeye.Client) -> None:
    election = client.election("e")
    with election.observe() as leaders:
        assert next(leaders) is election.leader() is None
        with election.campaign("me") as lead:
            assert next(leaders) == election.leader() == oxeye.Leader(b"me", lead.token)
            with pytest.raises(TimeoutError):
                other.election("e").campaign("you", timeout=0.05)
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
