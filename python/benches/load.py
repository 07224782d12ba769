"""The benchmark's load program: `load.py FACE ADDRESS WORKLOAD OUTSTANDING SECONDS`.

With the face `asyncio` each outstanding operation is a task, and with `blocking` a thread. The
workloads `total-operations` and `total-events` end after OUTSTANDING of them, for their memory.
"""

import asyncio
import json
import os
import random
import resource
import sys
import threading
import time

import oxeye

KEYS = [f"key-{n}" for n in range(10_000)]
VALUE = bytes(64)
WARM_UP = 2
READ_PERCENT = {"read": 100, "mixed": 80, "write": 0, "operations": 80}

face, address, given = sys.argv[1:4]
outstanding, seconds = map(int, sys.argv[4:6])
workload = given.removeprefix("total-")
total = outstanding if workload != given else None
counts = [0] * (1 if workload == "events" else 1000 if total else outstanding)
latencies: list[float] = []


def report() -> None:
    time.sleep(0 if total else WARM_UP)
    latencies.clear()
    before, opened, cpu = sum(counts), time.monotonic(), time.process_time()
    while sum(counts) < total if total else time.monotonic() - opened < seconds:
        time.sleep(0.05)
    figures = {
        "ops": sum(counts) - before,
        "seconds": time.monotonic() - opened,
        "cpu_seconds": time.process_time() - cpu,
        "rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    ordered = sorted(latencies) or [0.0]
    figures |= {f"p{p}_us": ordered[len(ordered) * p // 100] * 1e6 for p in (50, 99)}
    print(json.dumps(figures), flush=True)
    os._exit(0)


def issue(client: oxeye.Client, slot: int) -> None:
    if workload == "events":
        for _ in client.notifications():
            counts[slot] += 1
    while True:
        key, sent = random.choice(KEYS), time.perf_counter()
        if random.randrange(100) < READ_PERCENT[workload]:
            client.get(key)
        else:
            client.put(key, VALUE)
        counts[slot] += 1
        if slot % 64 == 0 and not total:
            latencies.append(time.perf_counter() - sent)


async def issue_async(client: oxeye.AsyncClient, slot: int) -> None:
    if workload == "events":
        async for _ in await client.notifications():
            counts[slot] += 1
    while True:
        key, sent = random.choice(KEYS), time.perf_counter()
        if random.randrange(100) < READ_PERCENT[workload]:
            await client.get(key)
        else:
            await client.put(key, VALUE)
        counts[slot] += 1
        if slot % 64 == 0 and not total:
            latencies.append(time.perf_counter() - sent)


async def run_tasks() -> None:
    client = await oxeye.AsyncClient(address)
    await asyncio.gather(*(issue_async(client, slot) for slot in range(len(counts))))


def fail(failure: threading.ExceptHookArgs) -> None:
    print(repr(failure.exc_value), file=sys.stderr)
    os._exit(1)


threading.excepthook = fail
with oxeye.Client(address) as client:
    if workload != "events":
        client.put_many((key, VALUE) for key in KEYS)
    threading.Thread(target=report, daemon=True).start()
    if face == "asyncio":
        asyncio.run(run_tasks())
    for slot in range(1, len(counts)):
        threading.Thread(target=issue, args=(client, slot), daemon=True).start()
    issue(client, 0)
