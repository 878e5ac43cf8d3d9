"""What a launcher tells systemd, as received on a notification socket of the test's own."""

import os
import signal
import socket
from contextlib import contextmanager

import pytest

from dyn_cli.launcher.systemd import SystemdNotifier
from tests.support.server import join_text


@contextmanager
def listen_for_notifications(address):
    """Yield an iterator over the messages, each as a dictionary of its assignments."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address)
        listener.settimeout(120)
        packets = iter(lambda: listener.recv(4096).decode(), "")
        yield (dict(line.split("=", 1) for line in packet.split("\n")) for packet in packets)


def skip_to(messages, key):
    return next(message for message in messages if key in message)


def test_a_service_reports_readiness_liveness_and_its_drain(start_sim):
    name = f"dyn-test-{os.getpid()}"
    env = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": 3_000_000}
    with (
        listen_for_notifications(f"\0{name}") as messages,
        start_sim("--dyn-workers", 2, "--dyn-drain-timeout", 500, env=env) as server,
    ):
        status = skip_to(messages, "READY")["STATUS"]
        assert server.ready_file.exists()
        assert server.ready().states() == ["ready", "ready"]
        assert status.endswith(server.url)
        assert not any("NOTIFY_SOCKET" in child.environ() for child in server.descendants())
        assert skip_to(messages, "WATCHDOG") == {"WATCHDOG": "1"}

        with server.stream(ignore_eos=True, max_tokens=50) as events:
            server.process.send_signal(signal.SIGTERM)
            assert int(skip_to(messages, "STOPPING")["EXTEND_TIMEOUT_USEC"]) > 500e6
            assert join_text(events)
        assert server.exit_status() == 0


def test_a_models_name_cannot_add_an_assignment(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("n") / "s")
    with listen_for_notifications(path) as messages:
        SystemdNotifier({"NOTIFY_SOCKET": path}, pytest.fail).report_status("a\nREADY=1")
        assert next(messages) == {"STATUS": "a READY=1"}


def test_a_missing_socket_is_reported_once(tmp_path):
    warnings = []
    notifier = SystemdNotifier({"NOTIFY_SOCKET": str(tmp_path / "gone")}, warnings.append)
    notifier.report_ready("Serving")
    notifier.report_stopping(30)
    assert len(warnings) == 1
    assert "Cannot notify systemd" in warnings[0]


@pytest.mark.parametrize(
    "env", [{}, {"WATCHDOG_USEC": "soon"}, {"WATCHDOG_USEC": "1000", "WATCHDOG_PID": "0"}]
)
async def test_the_watchdog_is_fed_only_if_it_watches_this_process(tmp_path_factory, env):
    path = str(tmp_path_factory.mktemp("n") / "s")
    notifier = SystemdNotifier({"NOTIFY_SOCKET": path} | env, pytest.fail)
    with listen_for_notifications(path) as messages:
        await notifier.feed_watchdog()
        notifier.report_status("first")
        assert next(messages) == {"STATUS": "first"}
