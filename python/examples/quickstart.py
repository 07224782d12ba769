"""Writes, reads, follows changes and takes a lock, on a server of its own."""

import asyncio

import oxeye


async def read(address: str) -> None:
    async with oxeye.AsyncClient(address) as client:
        async for record in client.range_scan(prefix="/config/"):
            print(record.key, "=", record.value.decode())


with oxeye.Server() as server, oxeye.Client(server.address) as client:
    with client.notifications(prefix="/config/") as events:
        put = client.put("/config/limit", "10", if_absent=True)
        print(next(events))

    with client.lock("tuner"):
        client.put("/config/limit", "20", if_version=put.version.id)

    asyncio.run(read(server.address))
