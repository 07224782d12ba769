"""Awaits the native module's operations on an event loop.

A stream is polled by the task that awaits it. So an item is taken only in the step that returns
it, and cancelling the task cannot lose one.
"""

import asyncio
import contextvars
import os
from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from . import _native

_Handle = TypeVar("_Handle", bound=AbstractAsyncContextManager[Any, None])
_T = TypeVar("_T")

run_in = contextvars.Context.run

# By the id of the loop, so that one which is dropped without being closed can go.
_bells: dict[int, _native._Bell] = {}
# A child would take its parent's wake-ups out of the sockets that they share.
os.register_at_fork(after_in_child=_bells.clear)


class _Reader:
    """Only its loop holds it, until that is closed or gone. The waits that are left end then."""

    def __init__(self, loop: int, bell: _native._Bell) -> None:
        self._loop, self._bell, self._table = loop, bell, _bells

    def __call__(self) -> None:
        self._bell.answer()

    def __del__(self) -> None:
        if self._table.get(self._loop) is self._bell:
            del self._table[self._loop]
        self._bell.close()


def _attach(loop: asyncio.AbstractEventLoop) -> _native._Bell:
    bell = _bells[id(loop)] = _native._Bell()
    loop.add_reader(bell.fileno(), _Reader(id(loop), bell))
    return bell


async def call(operation: _native._Awaited) -> Any:
    """Runs `operation` to its end, or drops it if the task is cancelled."""
    loop = asyncio.get_running_loop()
    try:
        await operation.on(loop, _bells.get(id(loop)) or _attach(loop))
        return operation.take()
    except BaseException:
        # The traceback keeps this frame, and so would keep a place in a lock's queue.
        operation.abandon()
        raise


async def ready(value: _T) -> _T:
    return value


class Opening(Coroutine[Any, Any, _Handle]):
    """A call that opens something. Await it, or use it in `async with`, which also closes that."""

    __slots__ = ("_call", "_handle")

    def __init__(self, call: Coroutine[Any, Any, _Handle]) -> None:
        self._call = call

    def __await__(self) -> Generator[Any, None, _Handle]:
        return self._call.__await__()

    def send(self, value: Any, /) -> Any:
        return self._call.send(value)

    def throw(self, *error: Any) -> Any:
        return self._call.throw(*error)

    def close(self) -> None:
        self._call.close()

    async def __aenter__(self) -> _Handle:
        self._handle = await self._call
        return self._handle

    async def __aexit__(self, *failure: Any) -> None:
        await self._handle.__aexit__(*failure)
