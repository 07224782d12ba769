"""A mirror's records at one moment."""

from collections.abc import Iterator, Mapping

from . import _native
from ._types import Record


class Snapshot(Mapping[str, Record]):
    """A mirror's records at one moment, by key and in the namespace's key order."""

    __slots__ = ("_records",)

    def __init__(self, records: _native._Records) -> None:
        self._records = records

    def __getitem__(self, key: str | bytes) -> Record:
        record = self._records.get(key)
        if record is None:
            raise KeyError(key)
        return record

    def __iter__(self) -> Iterator[str]:
        return iter(self._records.keys())

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return f"<oxeye.Snapshot of {len(self)} records>"

    def range(self, start: str | bytes = "", end: str | bytes = "") -> list[Record]:
        """The records from `start` up to but not including `end`. An empty bound is open."""
        return self._records.range(start, end)
