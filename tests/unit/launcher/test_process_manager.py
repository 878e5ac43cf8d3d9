"""Log records on their way from a child process to the launcher's console."""

import textwrap
from contextlib import asynccontextmanager

import pytest

from dyn_cli.core.errors import LaunchError
from dyn_cli.ipc.control import HelperReady, Ping
from tests.support.launcher import open_context
from tests.support.server import wait_until

CHILD = """
import asyncio, logging, os, signal, sys, threading
from dyn_cli.ipc.control import HelperReady
from dyn_cli.ipc.parent import configure_logging, run_child

log = logging.getLogger("dyn_cli.test")

def main(job, parent):
{body}

run_child(str, main)
"""


@pytest.fixture
def start_child(tmp_path):
    """Return a context manager that runs the body of a `main`, and yields it and its messages."""

    @asynccontextmanager
    async def start(body, **options):
        source = CHILD.format(body=textwrap.indent(textwrap.dedent(body), "    "))
        (tmp_path / "child.py").write_text(source)
        async with open_context("--backend", "sim", env={"PYTHONPATH": tmp_path}) as context:
            child = await context.processes.spawn("child", "child", str(tmp_path), **options)
            yield child, context.console.messages

    return start


@pytest.fixture
def run_child(start_child):
    """Return a function that runs a child, and returns it and its (level, text) pairs."""

    async def run(body, **options):
        async with start_child(body, **options) as (child, messages):
            await child.wait()
        return child, [(level, text) for _, level, text in messages]

    return run


async def test_records_arrive_in_order_with_their_levels(run_child):
    _, messages = await run_child("""
        log.debug("hidden")
        log.info("a %s", 1); log.warning("b"); log.error("c"); log.critical("d")
    """)
    assert messages == [("info", "a 1"), ("warning", "b"), ("error", "c"), ("error", "d")]


async def test_raw_output_has_no_level(run_child):
    assert (await run_child("print('WARNING raw')"))[1] == [(None, "WARNING raw")]


async def test_records_before_a_crash_are_shown_and_end_up_in_the_error(run_child):
    child, messages = await run_child("""
        for number in range(500):
            log.warning("%d", number)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert messages == [("warning", str(number)) for number in range(500)]
    assert str(child.build_error()).endswith("  | Warning: 498\n  | Warning: 499")


async def test_a_ping_to_a_crashed_child_does_not_discard_its_unread_records(start_child, tmp_path):
    body = """
        parent.report(HelperReady())
        while not os.path.exists(f"{job}/go"):
            pass
        log.error("last words")
        os.close(int(sys.argv[1]))
        open(f"{job}/closed", "w").close()
    """
    async with start_child(body) as (child, messages):
        await child.expect(HelperReady)
        (tmp_path / "go").touch()
        # This blocks the event loop, so the ping is written before the record can be read. The
        # reaper's copy of the descriptor is closed long before the child gets here.
        wait_until((tmp_path / "closed").exists)
        child.send(Ping())
        await child.wait()
    assert ("child", "error", "last words") in messages


async def test_an_unexpected_exception_is_one_error_record(run_child):
    child, [(level, text)] = await run_child("raise KeyError('oops')")
    assert (level, "Traceback" in text, text.endswith("KeyError: 'oops'")) == ("error", True, True)
    assert child.describe_exit() == "child failed: KeyError: 'oops'."
    assert 'File "' not in child.format_last_lines()


async def test_a_quiet_child_shows_its_records_only_in_its_error(start_child):
    body = "log.warning('a record'); print('raw output'); os._exit(3)"
    async with start_child(body, echo=False) as (child, messages):
        with pytest.raises(LaunchError, match="exited with status 3") as error:
            await child.expect(HelperReady)
    assert messages == []
    assert "| Warning: a record" in str(error.value)
    assert "| raw output" in str(error.value)


async def test_threads_and_signal_handlers_can_log_into_a_full_non_blocking_socket(run_child):
    """Each record is larger than the socket's buffer, so every send is partial and must wait."""
    child, messages = await run_child("""
        def write(letter):
            for _ in range(10):
                log.info(letter * 500_000)

        def on_alarm(*_):
            log.warning("signal")
            signal.setitimer(signal.ITIMER_REAL, 0.002)

        async def run():
            following = asyncio.create_task(parent.receive_commands(print))
            while os.get_blocking(int(sys.argv[1])):
                await asyncio.sleep(0)
            signal.signal(signal.SIGALRM, on_alarm)
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            threads = [threading.Thread(target=write, args=[letter]) for letter in "ab"]
            for thread in threads:
                thread.start()
            write("c")
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            for thread in threads:
                thread.join()
            following.cancel()

        asyncio.run(run())
    """)
    assert child.status == 0
    assert ("warning", "signal") in messages
    texts = sorted(text for level, text in messages if level != "warning")
    assert texts == [letter * 500_000 for letter in "abc" for _ in range(10)]


async def test_a_forked_process_logs_through_its_output(run_child):
    _, messages = await run_child("""
        if os.fork() == 0:
            log.warning("forked")
            os._exit(0)
        os.wait()
    """)
    assert messages == [(None, "Warning: forked")]


async def test_a_process_without_a_control_socket_logs_through_its_output(run_child):
    _, messages = await run_child("""
        logging.getLogger("dyn_cli").handlers.clear()
        configure_logging()
        configure_logging()
        log.error("spawned")
    """)
    assert messages == [(None, "Error: spawned")]


async def test_a_record_cannot_control_the_terminal_or_break_the_encoding(run_child):
    _, messages = await run_child(r"log.info('\x1b[2Ja\rb \udc80')")
    assert messages == [("info", r"ab \udc80")]


async def test_a_nested_childs_records_keep_their_levels(run_child, tmp_path):
    nested = CHILD.format(body="    log.warning('a record'); print('ERROR raw')")
    (tmp_path / "nested.py").write_text(nested)
    _, messages = await run_child("""
        from dyn_cli.process.child import ChildProcess, ChildSpec

        async def run():
            spec = ChildSpec(
                name="helper", python=sys.executable, module="nested", job="", env=os.environ
            )
            helper = await ChildProcess.spawn(spec)
            await helper.monitor(helper.relay_log)

        asyncio.run(run())
    """)
    assert sorted(messages) == [("error", "helper: ERROR raw"), ("warning", "helper: a record")]
