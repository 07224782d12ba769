"""Notifications, sequence updates and shard updates, on both faces."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, Connect

import oxeye


def keys(events: list[oxeye.Event]) -> list[str]:
    return [event.key for event in events if isinstance(event, oxeye.Created)]


def test_every_kind_of_event_can_be_matched(client: oxeye.Client) -> None:
    with client.notifications(prefix="/a", partition_key="p") as events:
        client.put("/other", "", partition_key="p")
        puts = [client.put("/a", value, partition_key="p") for value in "12"]
        client.delete("/a", partition_key="p")
        client.delete_range("/a", "/b", partition_key="p")
        seen: list[object] = []
        for event in events:
            assert event.shard == puts[0].shard
            match event:
                case oxeye.Created(key, version) | oxeye.Modified(key=key, version_id=version):
                    seen.append((type(event).__name__, key, version))
                case oxeye.Deleted(key):
                    seen.append(key)
                case oxeye.RangeDeleted(start, end):
                    seen.append((start, end))
                    events.close()
    first, second = (put.version.id for put in puts)
    assert seen == [("Created", "/a", first), ("Modified", "/a", second), "/a", ("/a", "/b")]


def test_a_timeout_loses_nothing(client: oxeye.Client) -> None:
    events = client.notifications(start="/a", end="/b")
    with pytest.raises(TimeoutError):
        events.next(timeout=0.01)
    client.put_many({"/b": "", "/a": ""})
    assert keys([events.next(timeout=PATIENCE)]) == ["/a"]
    assert repr(events) == "<oxeye.Notifications live>"
    events.close()
    with pytest.raises(oxeye.ClosedError):
        events.next()


def test_a_cursor_resumes_after_what_was_acknowledged(
    client: oxeye.Client, other: oxeye.Client
) -> None:
    with client.notifications() as events:
        client.put("/1", "", shard=0)
        assert keys(events.receive()) == keys(events.receive()) == ["/1"]
        events.acknowledge()
        client.put("/2", "", shard=0)
        assert keys(events.receive()) == ["/2"]
    other.put("/cursor", events.cursor(), shard=0)
    [stored] = other.range_scan(prefix="/cursor")
    with client.notifications(resume=stored.value) as events:
        assert keys(events.next_batch()) == ["/2"]


def test_history_that_is_gone_is_a_gap(connect: Connect) -> None:
    with oxeye.Server() as wiped:
        client = connect(wiped.address)
        with client.notifications() as events:
            client.put("/a", "")
            next(events)
    with oxeye.Server() as server:
        assert next(connect(server.address).notifications(resume=events.cursor())) == oxeye.Gap(
            0, "rewound"
        )


@pytest.mark.parametrize("fault", ["mute", "cut"])
def test_events_come_through_a_muted_or_cut_call(
    connect: Connect, proxy: oxeye.Proxy, other: oxeye.Client, fault: str
) -> None:
    events = connect(proxy.address, liveness_interval=0.5).notifications()
    fired = getattr(proxy.open_calls("notifications"), fault)()
    other.put("/a", "")
    assert keys([events.next(timeout=PATIENCE)]) == ["/a"]
    assert fired.count() == 3


def test_status_shows_an_outage(connect: Connect, proxy: oxeye.Proxy) -> None:
    events = connect(proxy.address).notifications()
    statuses = events.watch_status()
    assert next(statuses).is_live
    with proxy.calls().cut():
        trouble = next(status for status in statuses if not status.is_live)
    assert any(isinstance(it.last_error, oxeye.Error) for it in trouble.shards.values())
    assert next(status for status in statuses if status.is_live).shards.keys() == {0, 1, 2}
    assert "state='live'" in repr(events.status())
    events.close()
    assert list(statuses)[-1].closed


def test_many_threads_share_a_subscription_and_any_may_close_it(client: oxeye.Client) -> None:
    events = client.notifications()
    with ThreadPoolExecutor(4) as threads:
        readers = [threads.submit(events.next, PATIENCE) for _ in range(3)]
        client.put_many(dict.fromkeys("abc", ""))
        assert sorted(keys([reader.result() for reader in readers])) == ["a", "b", "c"]
        rests = [threads.submit(lambda: list(events)) for _ in range(3)]
        events.close()
        assert [rest.result() for rest in rests] == [[], [], []]


def test_sequence_updates(client: oxeye.Client) -> None:
    with client.sequence_updates("/q", partition_key="p") as updates:
        for _ in range(2):
            put = client.put("/q", "", partition_key="p", sequence=[1])
            assert next(updates) == oxeye.SequenceKey(put.key)
        client.delete_range("/q-", "/q.", partition_key="p")
        put = client.put("/q", "", partition_key="p", sequence=[1])
        assert [next(updates), next(updates)] == [
            oxeye.SequenceRestarted(),
            oxeye.SequenceKey(put.key),
        ]
        assert updates.status().is_healthy


def test_closing_the_client_ends_its_subscriptions(client: oxeye.Client) -> None:
    updates, events = client.shard_updates(), client.notifications()
    assert next(updates) == client.shards()
    client.close()
    assert (list(updates), list(events)) == ([], [])


def test_a_dropped_subscription_cancels_its_calls(connect: Connect, proxy: oxeye.Proxy) -> None:
    client, calls = connect(proxy.address), proxy.open_calls("notifications", "sequence_updates")
    opened = [client.notifications(), client.sequence_updates("/q", partition_key="p")]
    calls.wait_for(4)
    opened.clear()
    calls.wait_for(0)
    assert not client.is_closed()


def test_a_client_lives_as_long_as_its_subscription(
    proxy: oxeye.Proxy, other: oxeye.Client
) -> None:
    events = oxeye.Client(proxy.address).notifications()
    other.put("/a", "")
    assert keys([next(events)]) == ["/a"]
    del events
    proxy.open_calls().wait_for(0)
