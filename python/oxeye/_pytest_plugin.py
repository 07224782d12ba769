"""Fixtures, which pytest finds as soon as oxeye is installed."""

from collections.abc import Iterator

import pytest

from ._native import Client, Proxy, Server


@pytest.fixture
def oxeye_server() -> Iterator[Server]:
    """An empty server in memory, on a free port."""
    with Server() as server:
        yield server


@pytest.fixture
def oxeye_proxy(oxeye_server: Server) -> Iterator[Proxy]:
    """A proxy in front of `oxeye_server`, which can mute and cut calls."""
    with Proxy(oxeye_server.address) as proxy:
        yield proxy


@pytest.fixture
def oxeye_client(oxeye_server: Server) -> Iterator[Client]:
    """A blocking client of `oxeye_server`, which does not go through the proxy."""
    with Client(oxeye_server.address) as client:
        yield client
