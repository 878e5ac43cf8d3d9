"""Hosts on one machine: network namespaces on a bridge. Use it only inside `isolated`."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.engines import ROOT, loopback_only
from tests.support.server import wait_until

HUB = "10.77.0.1"


def need(found, what):
    if not found and os.environ.get("CI"):
        pytest.fail(f"CI must have {what}")
    if not found:
        pytest.skip(f"needs {what}")


def isolated(file):
    """Runs that file's tests in a network that has only loopback."""
    need(prefix := loopback_only(), "network namespaces")
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def check_isolation():
    links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True)
    assert [line.split(": ")[1] for line in links.splitlines()] == ["lo"], "use isolated()"


def ip(words, prefix=()):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


def make_bridge():
    check_isolation()
    for step in ("link add hub type bridge", f"addr add {HUB}/24 dev hub", "link set hub up"):
        ip(step)


@dataclass(frozen=True)
class Host:
    number: int
    prefix: tuple

    @property
    def address(self):
        return f"10.77.0.{self.number}"

    def plug(self, *, connected):
        """Unplugged from the bridge, its packets vanish without a reset."""
        ip(f"link set to{self.number} {'master hub' if connected else 'nomaster'}")


@contextmanager
def host(number):
    with subprocess.Popen(["unshare", "--net", "sleep", "3600"]) as holder:
        try:
            ours = Path("/proc/self/ns/net").readlink()
            wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != ours)
            made = Host(number, ("nsenter", "--target", str(holder.pid), "--net"))
            ip(f"link add to{number} type veth peer name eth0 netns {holder.pid}")
            ip(f"link set to{number} master hub up")
            for step in (
                f"addr add {made.address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                ip(step, made.prefix)
            yield made
        finally:
            holder.kill()
