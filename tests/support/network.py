"""Simulated hosts on one machine: network namespaces that are joined by a bridge.

Use this only from tests/cluster, whose tests run in a network namespace of their own.
"""

import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.server import wait_until

BRIDGE_ADDRESS = "10.77.0.1"


def require(is_available, what):
    """Skip the test if something is missing, except in CI, where that is a failure."""
    if not is_available and os.environ.get("CI"):
        pytest.fail(f"CI must have {what}")
    if not is_available:
        pytest.skip(f"needs {what}")


def assert_isolated():
    """Fail unless loopback is the only network interface that is up."""
    links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True)
    assert [line.split(": ")[1] for line in links.splitlines()] == ["lo"], "not in a namespace"


def run_ip(words, prefix=()):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


def create_bridge():
    assert_isolated()
    run_ip("link add bridge0 type bridge")
    run_ip(f"addr add {BRIDGE_ADDRESS}/24 dev bridge0")
    run_ip("link set bridge0 up")


@dataclass(frozen=True)
class SimulatedHost:
    """A network namespace on the bridge. A command behind `prefix` runs on this host."""

    number: int
    prefix: tuple

    @property
    def address(self):
        return f"10.77.0.{self.number}"

    def connect(self):
        run_ip(f"link set to{self.number} master bridge0 up")

    def disconnect(self):
        """Unplug the host from the bridge. Its packets then vanish without a reset."""
        run_ip(f"link set to{self.number} nomaster")


@contextmanager
def simulate_host(number):
    """Yield a new, connected host, whose address ends in `number`."""
    with subprocess.Popen(["unshare", "--mount", "--net", "sleep", "3600"]) as holder:
        try:
            wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
            host = SimulatedHost(number, ("nsenter", f"--target={holder.pid}", "--net", "--mount"))
            # An engine's ranks take those with which they share memory for one host.
            subprocess.run([*host.prefix, "mount", "-t", "tmpfs", "shm", "/dev/shm"], check=True)
            run_ip(f"link add to{number} type veth peer name eth0 netns {holder.pid}")
            host.connect()
            run_ip(f"addr add {host.address}/24 dev eth0", host.prefix)
            run_ip("link set eth0 up", host.prefix)
            run_ip("link set lo up", host.prefix)
            yield host
        finally:
            holder.kill()
