"""Awaits the native module's operations on an event loop.

An operation is polled by the task that awaits it. So a result is taken only in the step that
returns it, and cancelling the task cannot lose one.
"""

import asyncio
import os
from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from . import _native

_Handle = TypeVar("_Handle", bound=AbstractAsyncContextManager[Any, None])
_T = TypeVar("_T")
_Waiters = dict[int, "asyncio.Future[None]"]

_loops: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[_native._Bell, _Waiters]]
_loops = WeakKeyDictionary()
# A child would take its parent's wake-ups out of the sockets that they share.
os.register_at_fork(after_in_child=_loops.clear)


def _attach(loop: asyncio.AbstractEventLoop) -> tuple[_native._Bell, _Waiters]:
    bell = _native._Bell()
    waiters: _Waiters = {}

    def wake() -> None:
        for ticket in bell.take():
            waiter = waiters.pop(ticket, None)
            if waiter is not None and not waiter.done():
                waiter.set_result(None)

    # Tasks that a closed loop has left waiting would keep it in the table.
    for reference in _loops.keyrefs():
        if (other := reference()) is not None and other.is_closed():
            _loops.pop(other, None)
    loop.add_reader(bell.fileno(), wake)
    _loops[loop] = bell, waiters
    return bell, waiters


async def call(operation: _native._Operation) -> Any:
    """Runs `operation` to its end, or drops it if the task is cancelled."""
    loop = asyncio.get_running_loop()
    bell, waiters = _loops.get(loop) or _attach(loop)
    ticket = id(operation)
    try:
        while (result := operation.poll(bell)) is operation:
            waiter: asyncio.Future[None] = asyncio.Future(loop=loop)
            waiters[ticket] = waiter
            await waiter
    except BaseException:
        # The traceback keeps this frame, and so would keep a place in a lock's queue.
        waiters.pop(ticket, None)
        operation.cancel()
        raise
    return result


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
