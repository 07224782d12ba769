"""The benchmark's load program: `load.py FACE ADDRESS WORKLOAD OUTSTANDING SECONDS`.

With the face `asyncio` each outstanding operation is a task, and with `blocking` a thread. The
workloads `million-operations` and `million-events` do OUTSTANDING of them, and no warm-up.
"""

import asyncio
import json
import os
import random
import resource
import sys
import threading
import time
from typing import NoReturn

import oxeye

KEYS = [f"key-{n}" for n in range(10_000)]
VALUE = bytes(64)
WARM_UP = 2
READ_PERCENT = {"read": 100, "mixed": 80, "write": 0}

face, address, workload = sys.argv[1:4]
outstanding, seconds = map(int, sys.argv[4:6])
counts = [0] * (1 if workload == "events" else outstanding)
latencies: list[float] = []


def report() -> NoReturn:
    """Measures for `seconds`, or until the wanted number of events has come."""
    time.sleep(WARM_UP)
    latencies.clear()
    before, opened, cpu = sum(counts), time.monotonic(), time.process_time()
    time.sleep(seconds)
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
    while True:
        key, sent = random.choice(KEYS), time.perf_counter()
        if random.randrange(100) < READ_PERCENT[workload]:
            client.get(key)
        else:
            client.put(key, VALUE)
        counts[slot] += 1
        if slot % 64 == 0:
            latencies.append(time.perf_counter() - sent)


async def issue_async(client: oxeye.AsyncClient, slot: int) -> None:
    while True:
        key, sent = random.choice(KEYS), time.perf_counter()
        if random.randrange(100) < READ_PERCENT[workload]:
            await client.get(key)
        else:
            await client.put(key, VALUE)
        counts[slot] += 1
        if slot % 64 == 0:
            latencies.append(time.perf_counter() - sent)


async def main() -> None:
    client = await oxeye.AsyncClient(address)
    await client.put_many((key, VALUE) for key in KEYS)
    threading.Thread(target=report, daemon=True).start()
    await asyncio.gather(*(issue_async(client, slot) for slot in range(outstanding)))

if face == "asyncio":
    asyncio.run(main())
else:
    threading.Thread(target=report, daemon=True).start()
    issue(oxeye.Client(address), 0)
