"""Finds ports for the listeners of engines, which cannot be asked to pick their own."""

import random
import socket
from contextlib import ExitStack, suppress

from dyn_cli.core.errors import LaunchError

# Minutes may pass before an engine binds its port, and no outgoing connection must take it.
_BELOW_EPHEMERAL_PORTS = range(10_000, 22_000)


def find_free_ports(count: int = 1) -> int:
    """Return the first of `count` free ports, chosen at random as workers search at once."""
    for first in random.sample(_BELOW_EPHEMERAL_PORTS[::count], 100):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("", port))
            return first
    raise LaunchError(f"The engine needs {count} consecutive free ports, and none were found")
