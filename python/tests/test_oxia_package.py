"""Each of oxeye and Oxia's own Python client reads what the other wrote, on real Oxia."""

import os
from pathlib import Path

import pytest
from support import line, output, program

import oxeye

pytestmark = pytest.mark.skipif(not os.environ.get("OXIA_BIN"), reason="needs OXIA_BIN")

KEYS = [f"/app/é{n}" for n in range(30)]
# It can hang on close, so it has a process of its own.
PEER = f"import os, oxia; client, keys = oxia.Client(sys.argv[1]), {KEYS!r}\n"


@pytest.mark.parametrize("shards", [1])
def test_it_reads_what_the_oxia_package_wrote(address: str, other: oxeye.Client) -> None:
    source = r"""
print([client.put(key, key.encode() + b"\xff")[1].version_id() for key in keys])
client.put("/q", "job", partition_key="p", sequence_keys_deltas=[3],
    secondary_indexes={"by": "bob"})
os._exit(0)
"""
    with program(PEER + source, address) as peer:
        versions = output(peer)
    records = [record for record in other.get_many(KEYS) if record]
    assert [record.value for record in records] == [key.encode() + b"\xff" for key in KEYS]
    assert str([record.version.id for record in records]) == versions
    job, indexed = other.get(f"/q-{3:020}", partition_key="p"), other.get("bob", index="by")
    assert job is not None
    assert indexed is not None
    assert (job.value, job.version) == (b"job", indexed.version)


@pytest.mark.parametrize("shards", [1])
def test_the_oxia_package_reads_what_it_wrote(address: str, other: oxeye.Client) -> None:
    puts = other.put_many((key, key.encode() + b"\xff") for key in KEYS)
    job = other.put("/q", "job", partition_key="p", sequence=[3], indexes={"by": "bob"})
    source = f"""
print(ascii([(value, version.version_id()) for _, value, version in map(client.get, keys)]))
print(client.get("{job.key}", partition_key="p")[1], client.get("bob", use_index="by")[0])
os._exit(0)
"""
    with program(PEER + source, address) as peer:
        assert line(peer) == ascii([(it.key.encode() + b"\xff", it.version.id) for it in puts])
        assert line(peer) == f"b'job' {job.key}"


def test_on_several_shards_only_scans_find_its_records_until_they_are_moved(
    address: str, other: oxeye.Client
) -> None:
    """It picks shards by XXH64, where Oxia's other clients use XXH3."""
    with program(PEER + "[client.put(key, key) for key in keys]; os._exit(0)", address) as peer:
        output(peer)
    assert None in other.get_many(KEYS)
    assert sorted(other.list()) == sorted(KEYS)
    scan = "print(len(list(client.range_scan('/app/é', '/app/éa'))), flush=True); os._exit(0)"
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    exec(manual.split("```python\n")[-1].split("```")[0], {"client": other})
    assert [it and it.value.decode() for it in other.get_many(KEYS)] == KEYS
    with program(PEER + scan, address) as peer:
        assert output(peer) == str(len(KEYS))
