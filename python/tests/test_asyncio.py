"""Tasks, cancellation and event loops."""

import asyncio
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import Any

import pytest
import uvloop
from support import PATIENCE, claims, eventually

import oxeye


def test_calls_are_coroutines_and_writes_keep_their_order(address: str) -> None:
    async def main() -> None:
        async with oxeye.AsyncClient(address) as client:
            puts = await asyncio.gather(*(client.put("/a", str(n)) for n in range(3000)))
            assert [put.version.modifications for put in puts] == list(range(3000))
            assert await asyncio.create_task(client.delete("/a"))
            await (await asyncio.create_task(client.lock("a"))).unlock()

    asyncio.run(main())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_tasks_that_one_batch_resumes_keep_their_order_and_context(address: str, run: Any) -> None:
    own: ContextVar[int] = ContextVar("own")
    order = itertools.count()

    async def work(client: oxeye.AsyncClient, n: int) -> None:
        own.set(n)
        await client.get("/a")
        place = next(order)
        [put] = await client.put_many({"/a": ""}) if n % 7 == 0 else [await client.put("/a", "")]
        assert (put.version.modifications, own.get()) == (place, n)
        with pytest.raises(ValueError, match="partition key"):
            await client.put("/q", "", sequence=[1])

    async def main() -> None:
        async with oxeye.AsyncClient(address) as client:
            await asyncio.gather(*(work(client, n) for n in range(2000)))

    run(main())


def test_a_task_that_stops_the_loop_strands_no_other(address: str) -> None:
    async def work(n: int) -> int:
        await client.get("/a")
        if n == 50:
            raise SystemExit
        await client.get("/a")
        return n

    client = oxeye.AsyncClient(address, lazy=True)
    with closing(asyncio.new_event_loop()) as loop:
        tasks = [loop.create_task(work(n)) for n in range(100)]
        with pytest.raises(SystemExit):
            loop.run_forever()
        assert isinstance(tasks.pop(50).exception(), SystemExit)
        assert len(loop.run_until_complete(asyncio.gather(*tasks))) == 99


def test_a_call_that_is_never_awaited_warns_and_does_nothing(address: str) -> None:
    client = oxeye.AsyncClient(address, lazy=True)
    with pytest.warns(RuntimeWarning, match="never awaited"):
        client.put("/a", "")  # type: ignore[unused-coroutine]
    assert asyncio.run(client.put("/a", "", if_absent=True))


def test_a_client_that_is_not_connected_says_so(address: str) -> None:
    client = oxeye.AsyncClient(address)
    with pytest.raises(oxeye.ClosedError, match="async with"):
        client.shards()
    asyncio.run(client.close())
    with pytest.raises(oxeye.ClosedError, match="is closed"):
        asyncio.run(client.__aenter__())


def test_cancelling_a_wait_loses_no_event(address: str, other: oxeye.Client) -> None:
    async def main() -> None:
        async with oxeye.AsyncClient(address) as client, client.notifications() as events:
            for turns in range(5):
                waiter = asyncio.ensure_future(anext(events))
                await asyncio.sleep(0)
                # The event arrives while the loop stands still. Then it is cancelled at each step
                # of its way to the task.
                put = other.put(f"/{turns}", "", shard=0)
                offset = put.version.id
                eventually(lambda: events.status().shards[0].offset == offset)  # noqa: B023
                for _ in range(turns):
                    await asyncio.sleep(0)
                event = await events.next(PATIENCE) if waiter.cancel() else waiter.result()
                assert event == oxeye.Created(put.key, put.version.id, 0, offset)

    asyncio.run(main())


@pytest.mark.parametrize("limiter", ["timeout", "wait_for"])
def test_a_time_limit_loses_no_event(address: str, limiter: str) -> None:
    if not (limited := getattr(asyncio, limiter, None)):
        pytest.skip("asyncio.timeout is new in 3.11")

    async def within(limit: float, events: oxeye.AsyncNotifications) -> object:
        with suppress(asyncio.TimeoutError):
            if limiter == "wait_for":
                return await limited(anext(events), limit)
            async with limited(limit):
                return await anext(events)
        return None

    async def main() -> None:
        async with oxeye.AsyncClient(address) as client, client.notifications() as events:
            for n in range(200):
                put, event = asyncio.create_task(client.put(f"/{n}", "")), None
                for limit in (0.0001, 0.0005, 0.001, PATIENCE):
                    event = event or await within(limit, events)
                assert isinstance(event, oxeye.Created)
                assert event.key == (await put).key

    asyncio.run(main())


@pytest.mark.parametrize("is_won", [False, True])
def test_a_cancelled_wait_gives_up_its_lock(
    address: str, other: oxeye.Client, is_won: bool
) -> None:
    async def main() -> None:
        async with oxeye.AsyncClient(address) as client:
            held = other.lock("a")
            waiter = asyncio.create_task(client.lock("a"))
            await asyncio.to_thread(eventually, lambda: claims(other) == 2)
            if is_won:
                held.unlock()
            waiter.cancel()
            # This keeps the exception, with its frames.
            [kept] = await asyncio.gather(waiter, return_exceptions=True)
            eventually(lambda: claims(other) == (not is_won))
            assert isinstance(kept, asyncio.CancelledError)

    asyncio.run(main())


def test_a_cancelled_holder_does_not_wait_for_the_server(
    proxy: oxeye.Proxy, other: oxeye.Client
) -> None:
    async def main() -> None:
        async def hold() -> None:
            async with client.lock("a"):
                held.set()
                await asyncio.Future()

        async with oxeye.AsyncClient(proxy.address) as client:
            held, holder = asyncio.Event(), asyncio.create_task(hold())
            await held.wait()
            with proxy.calls().mute():
                holder.cancel()
                assert (await asyncio.wait([holder], timeout=5))[0] == {holder}
            assert holder.cancelled()
            eventually(lambda: claims(other) == 0)

    asyncio.run(main())


def test_a_flood_of_events_lets_other_tasks_run(address: str, other: oxeye.Client) -> None:
    async def main() -> None:
        async with oxeye.AsyncClient(address) as client, client.notifications() as events:
            other.put_many(((f"/{n}", "") for n in range(1000)), shard=0)
            later = other.notifications()
            other.put("/last", "", shard=0)
            offset = getattr(next(later), "offset", None)
            eventually(lambda: events.status().shards[0].offset == offset)
            await anext(events)
            bystander = asyncio.create_task(asyncio.sleep(0))
            for _ in range(900):
                await anext(events)
            assert bystander.done()

    asyncio.run(main())


def test_a_client_and_its_subscription_outlive_a_loop(address: str) -> None:
    client = asyncio.run(oxeye.AsyncClient(address).__aenter__())
    events = asyncio.run(client.notifications())

    async def main(key: str) -> "weakref.ref[asyncio.AbstractEventLoop]":
        await client.put(key, "")
        assert getattr(await anext(events), "key", None) == key
        asyncio.ensure_future(anext(events)).add_done_callback(lambda it: it.cancelled())
        await asyncio.sleep(0)
        return weakref.ref(asyncio.get_running_loop())

    loops = [asyncio.run(main("/a")), uvloop.run(main("/b")), asyncio.run(main("/c"))]
    gc.collect()
    assert [loop() for loop in loops] == [None] * 3


def test_closing_a_loop_gives_up_its_waits(address: str, other: oxeye.Client) -> None:
    client = oxeye.AsyncClient(address, lazy=True)
    with other.lock("a"):
        with closing(asyncio.new_event_loop()) as loop:
            waiter = loop.create_task(client.lock("a"))
            loop.run_until_complete(asyncio.to_thread(eventually, lambda: claims(other) == 2))
        eventually(lambda: claims(other) == 1)
    assert not waiter.done()


def test_loops_on_several_threads_share_a_client(address: str) -> None:
    client = oxeye.AsyncClient(address, lazy=True)

    async def main(key: str) -> int:
        return [await client.put(key, "") for _ in range(50)][-1].version.modifications

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda key: asyncio.run(main(key)), "abcd")) == [49] * 4


def test_a_job_is_cancelled_at_a_loss_and_runs_again(proxy: oxeye.Proxy) -> None:
    steps = []

    async def job(lead: oxeye.AsyncLeadership) -> str:
        steps.append("start")
        if len(steps) == 1:
            with proxy.calls().mute():
                try:
                    await asyncio.Future()
                finally:
                    await asyncio.sleep(0.1)
                    steps.append(f"cleanup, lost: {lead.is_lost()}")
        return "done"

    async def main() -> None:
        async with oxeye.AsyncClient(proxy.address, session_timeout=2) as client:
            assert await client.election("e").lead("me", job) == "done"
            assert await client.election("e").leader() is None

    asyncio.run(main())
    assert steps == ["start", "cleanup, lost: True", "start"]


def test_an_async_job_that_resigns_by_itself_runs_to_its_end(address: str) -> None:
    steps: list[str] = []

    async def job(lead: oxeye.AsyncLeadership) -> None:
        assert not steps
        steps.append("start")
        await lead.resign()
        await asyncio.sleep(0.05)
        steps.append("end")

    async def main() -> None:
        async with oxeye.AsyncClient(address) as client:
            await client.election("e").lead("me", job)

    asyncio.run(main())
    assert steps == ["start", "end"]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_loop_that_is_dropped_without_being_closed_goes(address: str) -> None:
    client = oxeye.AsyncClient(address, lazy=True)
    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(client.get("/a")) is None
    watched = weakref.ref(loop)
    del loop
    gc.collect()
    assert watched() is None
    asyncio.run(client.close())
