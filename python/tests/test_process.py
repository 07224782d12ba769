"""What a whole process does to a client: holds the interpreter, is interrupted, forks and exits."""

import signal
import time

import pytest
from support import claims, eventually, line, output, program, value

import oxeye

# A C function that is called through PyDLL keeps the interpreter's lock.
HOLD_THE_INTERPRETER = "import ctypes; ctypes.PyDLL(None).sleep(5)"


@pytest.mark.parametrize("options", ["", "token=lambda: 'secret'"])
def test_a_lock_stays_held_while_the_interpreter_is(
    address: str, other: oxeye.Client, options: str
) -> None:
    source = f"""
        with oxeye.Client(sys.argv[1], session_timeout=2, {options}) as client, client.lock("a"):
            {HOLD_THE_INTERPRETER}
            print("held")
            input()
    """
    with program(source, address) as holder:
        assert line(holder) == "held"
        assert other.try_lock("a") is None
        assert holder.communicate("\n") == ("", "")


@pytest.mark.parametrize("face", ["blocking", "asyncio"])
@pytest.mark.parametrize("wait", ["events.next()", "client.lock('a')", "client.get('/a')"])
def test_ctrl_c_ends_a_wait(proxy: oxeye.Proxy, other: oxeye.Client, face: str, wait: str) -> None:
    body = f"""
            with oxeye.Client(sys.argv[1]) as client, client.notifications(prefix="/n") as events:
                print("ready"), input()
                {wait}
    """
    if face == "asyncio":
        body = body.replace("with oxeye.", "async with oxeye.Async").replace(wait, f"await {wait}")
    source = f"""
        import asyncio, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {"async" * (face == "asyncio")} def main():{body}
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            print(time.monotonic())
    """.replace("\n         def", "\n        def")
    with other.lock("a"), program(source, proxy.address) as waiter:
        assert line(waiter) == "ready"
        muted = proxy.calls("reads").mute() if "get" in wait else None
        print(file=waiter.stdin, flush=True)
        eventually(lambda: muted.count() if muted else "lock" not in wait or claims(other) == 2)
        time.sleep(0.2)
        sent = time.monotonic()
        waiter.send_signal(signal.SIGINT)
        assert float(line(waiter)) - sent < 0.5
        proxy.lift_all()
        assert output(waiter) == ""
        assert claims(other) == 1


def test_a_signal_handler_may_close_what_is_waited_for(address: str) -> None:
    source = """
        import signal
        with oxeye.Client(sys.argv[1]) as client, client.notifications() as events:
            signal.signal(signal.SIGALRM, lambda *_: events.close())
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            print(list(events))
    """
    with program(source, address) as waiter:
        assert output(waiter) == "[]"


def test_the_child_of_a_fork(address: str) -> None:
    source = """
        import asyncio, os, warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        with oxeye.Client(sys.argv[1]) as client, client.lock("a") as guard:
            client.put("/parent", "", ephemeral=True)
            events, mirror = client.notifications(), client.mirror("/")
            other_face = oxeye.AsyncClient(sys.argv[1], lazy=True)
            asyncio.run(other_face.get("/a"))
            for _ in range(10):
                if (child := os.fork()) == 0:
                    inherited = [lambda: client.get("/a"), events.next, mirror.snapshot, guard.lost]
                    for call in [*inherited, lambda: other_face.get("/a")]:
                        try:
                            sys.exit(f"it answered {call()}")
                        except oxeye.ClosedError as error:
                            assert "forked" in str(error)
                    assert guard.is_lost() and client.is_closed()
                    del events, mirror, inherited
                    new = oxeye.AsyncClient(sys.argv[1], lazy=True)
                    asyncio.run(new.put("/child", "", ephemeral=True, if_absent=True))
                    sys.exit(0)
                assert os.waitpid(child, 0)[1] == 0
            print(list(client.list(children="/")), client.try_lock("a"), guard.is_lost())
    """
    with program(source, address) as parent:
        assert output(parent) == "['/parent'] None False"


def test_multiprocessing_while_other_threads_are_busy(address: str) -> None:
    source = """
        import multiprocessing, threading, warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        client = oxeye.Client(sys.argv[1])

        def churn():
            while True:
                with client.lock("a"), client.notifications():
                    client.put("/busy", "")

        def work(n):
            with oxeye.Client(sys.argv[1]) as own:
                return own.put(f"/{n}", "").key

        threading.Thread(target=churn, daemon=True).start()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(len(set(pool.map(work, range(30), chunksize=1))))
    """
    with program(source, address) as parent:
        assert output(parent) == "30"


DAEMONS = {
    "none": "None",
    "event": "next(client.notifications(prefix='/none'))",
    "lock": "client.lock('a')",
    "busy": "[client.get('/a') for _ in iter(int, 1)]",
    "callback": "client.mirror('/').wait_until(lambda _: [time.sleep(0) for _ in iter(int, 1)])",
    "generator": "client.get_many(time.sleep(0) or '/a' for _ in iter(int, 1))",
    "loop": "asyncio.run(read_for_ever())",
}


@pytest.mark.parametrize("daemon", DAEMONS)
def test_an_exit_without_closing(address: str, other: oxeye.Client, daemon: str) -> None:
    source = f"""
        import asyncio, threading, time
        client = oxeye.Client(sys.argv[1], session_timeout=300, token=lambda: "secret")
        client.put("/mine", "", ephemeral=True)
        guard = client.lock("a")

        async def read_for_ever():
            async with oxeye.AsyncClient(sys.argv[1]) as client:
                while True:
                    await client.get("/a")

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)  # The daemon thread wakes up while the interpreter is being torn down.

        sys.modules["slow"] = Slow()
        threading.Thread(target=lambda: {DAEMONS[daemon]}, daemon=True).start()
        time.sleep(0.3)
    """
    with program(source, address) as leaver:
        assert output(leaver) == ""
    assert (other.get("/mine"), claims(other)) == (None, 0)


def test_an_exit_does_not_wait_for_a_silent_server(proxy: oxeye.Proxy) -> None:
    source = """
        client = oxeye.Client(sys.argv[1], session_timeout=300, request_timeout=300)
        print(client.put("/mine", "", ephemeral=True).key), sys.stdin.read()
    """
    with program(source, proxy.address) as leaver:
        assert line(leaver) == "/mine"
        proxy.calls().mute()
        assert output(leaver) == ""


def test_exit_handlers_may_use_a_client(address: str, other: oxeye.Client) -> None:
    source = """
        import atexit
        atexit.register(lambda: client.put("/last", "words"))
        client = oxeye.Client(sys.argv[1])
    """
    with program(source, address) as leaver:
        assert output(leaver) == ""
    assert value(other, "/last") == b"words"


def test_warnings_reach_logging(proxy: oxeye.Proxy, caplog: pytest.LogCaptureFixture) -> None:
    with oxeye.Client(proxy.address, session_timeout=2) as client:
        session = client.session("/a")
        with proxy.calls().mute():
            eventually(lambda: f"lost a session shard={session.shard}" in caplog.text)
    assert {(record.name, record.levelname) for record in caplog.records} == {("oxeye", "WARNING")}


def test_a_handler_that_blocks_holds_up_no_heartbeat(address: str) -> None:
    source = """
        import contextlib, logging, threading, time
        stuck, go_on, messages = threading.Event(), threading.Event(), []

        class Stuck(logging.Handler):
            def emit(self, record):
                stuck.set(), go_on.wait(), messages.append(record.getMessage())

        logging.basicConfig(handlers=[Stuck()])
        with oxeye.Client(sys.argv[1], session_timeout=2) as client, client.lock("a"):
            # Each panic is logged, and these are more than the queue holds.
            for _ in range(3000):
                with contextlib.suppress(oxeye.InternalError):
                    oxeye._native._panic(is_async=False)
                stuck.wait()
            time.sleep(3)
        go_on.set()
        while not any("since logging fell behind" in it for it in messages):
            time.sleep(0.05)
    """
    with program(source, address) as holder:
        assert output(holder) == ""
