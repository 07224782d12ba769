"""A client's options, TLS and tokens."""

import math
import socket
import threading
from pathlib import Path
from typing import Any

import pytest
import trustme
from support import Connect, eventually, value

import oxeye


def test_every_option_is_taken(address: str, connect: Connect) -> None:
    client = connect(
        [address, address],
        namespace="default",
        identity="me",
        key_order="hierarchical",
        tls=False,
        authority=address,
        leaders={"elsewhere:6648": address},
        request_timeout=20,
        connect_timeout=4.5,
        session_timeout=10,
        heartbeat_interval=1,
        retry_backoff=(0.01, 1),
        keepalive=(10, 5),
        health_check_interval=5,
        connections_per_node=2,
        subscription_max_age=math.inf,
        liveness_interval=math.inf,
        subscription_buffer_bytes=1 << 20,
        max_batch_operations=10,
        max_batch_bytes=1 << 16,
        max_pending_bytes=1 << 26,
        read_batches_in_flight=2,
        write_batches_in_flight=2,
        random_seed=1,
    )
    assert client.put("/a", "", ephemeral=True).version.client_identity == "me"
    assert repr(client) == f"<oxeye.Client {address},{address} namespace='default'>"
    shards = client.shards()
    assert (shards[0].min_hash, shards[-1].max_hash, len(shards)) == (0, 2**32 - 1, 3)
    assert client.assignments_health().state == "live"


def test_failures_to_connect(address: str, connect: Connect) -> None:
    with pytest.raises(oxeye.InvalidConfigError, match="session"):
        connect(address, session_timeout=0.5)
    with pytest.raises(oxeye.NamespaceNotFoundError):
        connect(address, namespace="absent")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError) as refusal:
            connect(f"127.0.0.1:{deaf.getsockname()[1]}")
    assert isinstance(refusal.value, oxeye.UnavailableError)


def test_a_lazy_client_waits_for_its_server(connect: Connect) -> None:
    with oxeye.Server() as first:
        pass
    client = connect(first.address, lazy=True)
    assert client.shards() == []
    with oxeye.Server(bind=first.address):
        assert client.put("/a", "").key == "/a"


def test_shared_resources(address: str, connect: Connect) -> None:
    with oxeye.SharedResources(address) as shared:
        first, second = connect(shared, identity="a"), connect(shared, identity="b")
        first.close()
        assert second.put("/a", "", ephemeral=True).version.client_identity == "b"
        with pytest.raises(ValueError, match="belongs to the shared resources"):
            connect(shared, token="secret")
    assert second.is_closed()


def test_tls(connect: Connect, tmp_path: Path) -> None:
    authority = trustme.CA()
    ca, both = tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("oxia.test").private_key_and_cert_chain_pem.write_to_path(both)
    with oxeye.Server(tls_files=(both, both), tls_client_ca_file=ca) as server:
        files = oxeye.Tls(ca_file=ca, identity_files=(both, str(both)), server_name="oxia.test")
        connect(server.address, tls=files).put("/a", "1")
        pem = both.read_text()
        texts = oxeye.Tls(ca=ca.read_bytes(), identity=(pem, pem), server_name="oxia.test")
        assert value(connect(server.address, tls=texts), "/a") == b"1"
        with pytest.raises(oxeye.TlsError) as refusal:
            connect(server.address, tls=oxeye.Tls(ca_file=ca))
        assert refusal.value.reason == "certificate_name"
        with pytest.raises(oxeye.TlsError):
            connect(server.address, tls=True)


def test_tokens(connect: Connect, tmp_path: Path) -> None:
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbfsecret\r\n")
    with oxeye.Server(auth_token="secret") as server:
        sources: list[Any] = [
            {"token": "secret"},
            {"token_file": file},
            {"token": lambda: "secret"},
        ]
        for source in sources:
            assert connect(server.address, **source).get("/a") is None
        with pytest.raises(oxeye.UnauthenticatedError):
            connect(server.address, token=lambda: "wrong")
        with pytest.raises(oxeye.Error, match="ZeroDivisionError"):
            connect(server.address, token=lambda: str(1 / 0), request_timeout=2)
        with pytest.raises(oxeye.Error, match="its result must be str, not NoneType"):
            connect(server.address, token=lambda: None, request_timeout=2)


def test_an_async_token_function_is_refused(address: str) -> None:
    async def token() -> str:
        return "secret"

    with pytest.raises(TypeError, match="not async"):
        oxeye.AsyncClient(address, token=token)  # type: ignore[arg-type]


def test_a_token_functions_thread_ends_with_its_client(address: str, connect: Connect) -> None:
    before = set(threading.enumerate())
    client = connect(address, token=lambda: "secret")
    [thread] = [it for it in set(threading.enumerate()) - before if it.name == "oxeye-token"]
    client.close()
    eventually(lambda: not thread.is_alive())
