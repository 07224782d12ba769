"""Python threads that work for the Rust ones, which never take the interpreter's lock."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from . import _native

_log = logging.getLogger("oxeye")
_forwarders: dict[_native._Logs, threading.Thread] = {}
os.register_at_fork(after_in_child=_forwarders.clear)


def forward_logs(logs: _native._Logs) -> None:
    """Passes this process's log records on to `logging`."""

    def forward() -> None:
        while (records := logs.take(_log.getEffectiveLevel())) is not None:
            for level, message in records:
                _log.log(level, "%s", message)

    thread = threading.Thread(target=forward, name="oxeye-logs", daemon=True)
    # Some versions start no thread once the interpreter is exiting.
    with suppress(RuntimeError):
        thread.start()
        _forwarders[logs] = thread


@atexit.register
def _flush_logs() -> None:
    # The interpreter aborts if it stops a daemon thread that is writing to stderr.
    for logs, thread in _forwarders.items():
        logs.end()
        thread.join(timeout=1)


def provide_tokens(requests: _native._TokenRequests, provider: Callable[[], str]) -> None:
    """Answers a client's requests for a token, until it is closed."""

    def provide() -> None:
        while requests.wait():
            try:
                requests.answer(provider())
            except Exception as error:
                requests.fail(f"{type(error).__name__}: {error}")

    threading.Thread(target=provide, name="oxeye-token", daemon=True).start()
