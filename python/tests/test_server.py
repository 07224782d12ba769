"""What users' own tests get."""

from pathlib import Path

import pytest
from support import value

import oxeye


def test_a_server_on_disk_keeps_its_data(tmp_path: Path) -> None:
    with oxeye.Server(data_dir=tmp_path) as server, oxeye.Client(server.address) as client:
        client.put("/a", "1")
        assert "oxeye_" in server.metrics()
        with pytest.raises(oxeye.ServerError, match="another server has it open"):
            oxeye.Server(data_dir=tmp_path)
    assert repr(server) == f"<oxeye.Server {server.address} closed>"
    with oxeye.Server(data_dir=str(tmp_path)) as server, oxeye.Client(server.address) as client:
        assert value(client, "/a") == b"1"


def test_a_servers_options() -> None:
    with pytest.raises(ValueError, match="shards"):
        oxeye.Server(shards=0)
    server = oxeye.Server(namespaces=["a:2"], key_order="natural", notifications_enabled=False)
    with server, oxeye.Client(f"oxia://{server.address}/a") as client:
        assert (client.namespace, len(client.shards()), client.key_order()) == ("a", 2, "natural")
        with pytest.raises(oxeye.NotificationsDisabledError):
            client.notifications()


def test_faults_meet_only_the_calls_that_were_picked(proxy: oxeye.Proxy) -> None:
    with oxeye.Client(proxy.address, request_timeout=2) as client:
        cuts = proxy.new_calls("reads").shard(1).times(2).cut()
        assert (client.get("/a", shard=0), cuts.count()) == (None, 0)
        assert (client.get("/a", shard=1), cuts.count()) == (None, 2)
        with proxy.calls("writes").hold_replies(), pytest.raises(oxeye.OutcomeUnknownError):
            client.put("/a", "1")
        proxy.close_connections()
        with proxy.calls("reads").delay(0.01) as delays:
            assert value(client, "/a") == b"1"
        assert delays.count() > 0
    with pytest.raises(TimeoutError):
        proxy.calls("sequence_updates").wait_for(1, timeout=0.01)
    with pytest.raises(ValueError, match="must be one of"):
        proxy.calls("gets")  # type: ignore[arg-type]


def test_the_fixtures_need_no_setup(pytester: pytest.Pytester) -> None:
    pytester.makepyfile("""
        import oxeye, pytest

        @pytest.mark.parametrize("again", range(2))
        def test_it(oxeye_server, oxeye_proxy, oxeye_client, again):
            oxeye_client.put("/a", "1", if_absent=True)
            for address in oxeye_server.address, oxeye_proxy.address:
                assert oxeye.Client(address).get("/a").value == b"1"
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)
