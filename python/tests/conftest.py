"""A server for each test, which is real Oxia if OXIA_BIN names it, and clients of both faces."""

import asyncio
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest
from support import Awaited, Connect, eventually

import oxeye

pytest_plugins = ["pytester"]


@pytest.fixture
def shards() -> int:
    return 3


@pytest.fixture
def address(tmp_path: Path, shards: int) -> Iterator[str]:
    """An empty server."""
    if not (binary := os.environ.get("OXIA_BIN")):
        with oxeye.Server(shards=shards) as server:
            yield server.address
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [binary, "standalone", "-p", address, "-m", "127.0.0.1:0", "-s", str(shards)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as real:
        try:
            with oxeye.Client(address, lazy=True) as client:
                eventually(client.shards)
            yield address
        finally:
            real.kill()


@pytest.fixture
def proxy(address: str) -> Iterator[oxeye.Proxy]:
    with oxeye.Proxy(address) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def loop() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request: pytest.FixtureRequest, loop: asyncio.AbstractEventLoop) -> Iterator[Connect]:
    """Makes clients of each face in turn. An asyncio one is dressed as a blocking one."""
    with ExitStack() as clients:

        def connect(address: Any, **options: Any) -> Any:
            if request.param == "blocking":
                return clients.enter_context(oxeye.Client(address, **options))
            return clients.enter_context(Awaited(oxeye.AsyncClient(address, **options), loop))

        yield connect


@pytest.fixture
def client(address: str, connect: Connect) -> oxeye.Client:
    return connect(address)


@pytest.fixture
def other(address: str) -> Iterator[oxeye.Client]:
    """A second client, which never goes through the proxy."""
    with oxeye.Client(address) as client:
        yield client
