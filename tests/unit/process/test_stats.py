"""Finding a descendant process that a signal has stopped."""

import signal
import subprocess

from dyn_cli.process.stats import find_stopped_descendant
from tests.support.server import wait_until


def test_only_a_stopped_descendant_is_found():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        try:
            assert find_stopped_descendant() is None
            child.send_signal(signal.SIGSTOP)
            assert wait_until(find_stopped_descendant) == child.pid
        finally:
            child.kill()
