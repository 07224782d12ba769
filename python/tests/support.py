"""What the tests share."""

import asyncio
import inspect
import subprocess
import sys
import textwrap
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import oxeye

Connect = Callable[..., oxeye.Client]
PATIENCE = 30


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def value(client: oxeye.Client, key: str) -> bytes | None:
    record = client.get(key)
    return record.value if record else None


def claims(client: oxeye.Client) -> int:
    """How many hold or wait for locks. An entry that was withdrawn is empty."""
    return sum(bool(entry.value) for entry in client.range_scan(prefix="/oxeye/lock/"))


@contextmanager
def program(source: str, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    """Runs `source` in an interpreter of its own."""
    command = [sys.executable, "-I", "-u", "-c", "import oxeye, sys\n" + textwrap.dedent(source)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, *arguments], stdin=pipe, stdout=pipe, stderr=pipe, text=True
    ) as it:
        try:
            yield it
        finally:
            it.kill()


def line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout is not None
    return process.stdout.readline().strip() or f"ended with {process.communicate()}"


def output(process: "subprocess.Popen[str]") -> str:
    """What is left of the output of a program that ends with status 0 and no complaint."""
    printed, complaints = process.communicate(timeout=PATIENCE)
    assert (process.returncode, complaints) == (0, "")
    return printed.strip()


class Awaited:
    """An object of the asyncio face whose calls block, so that one test serves both faces."""

    def __init__(self, inner: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._inner, self._loop = inner, loop

    def _finish(self, result: Any) -> Any:
        async def wait(awaitable: Awaitable[Any]) -> Any:
            return await awaitable

        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(wait(result), self._loop).result()
        if isinstance(result, tuple):
            return tuple(map(self._finish, result))
        is_async = type(result).__name__.startswith("Async")
        return Awaited(result, self._loop) if is_async else result

    def __getattr__(self, name: str) -> Any:
        def bare(it: Any) -> Any:
            return it._inner if isinstance(it, Awaited) else it

        def call(*arguments: Any, **options: Any) -> Any:
            options = {name: bare(it) for name, it in options.items()}
            return self._finish(member(*map(bare, arguments), **options))

        member = getattr(self._inner, name)
        return call if callable(member) else member

    def __enter__(self) -> Any:
        return self._finish(self._inner.__aenter__())

    def __exit__(self, *failure: Any) -> Any:
        return self._finish(self._inner.__aexit__(*failure))

    def __iter__(self) -> Any:
        return self._finish(aiter(self._inner))

    def __next__(self) -> Any:
        try:
            return self._finish(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None

    def __repr__(self) -> str:
        return repr(self._inner).replace("oxeye.Async", "oxeye.")
