"""The reaper, which runs a command and kills its process tree when it or the launcher ends.

    reaper.py LIFELINE SPEC COMMAND...

LIFELINE is the descriptor of a pipe from the launcher. The byte `t` means terminate, `k` means
kill, and end of file means that the launcher has died. SPEC is a JSON object: `fds` lists the
descriptors to pass on, `cores` the cores to run on, and `cleanup` the paths to delete if the
launcher dies. The exit status is the command's, or 128 plus the signal that ended it.

A separate process is needed because a parent-death signal would miss the engine's own children,
and a frozen worker cannot watch a pipe. This file runs as a script, and must import only the
standard library.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_HANDLED_SIGNALS = (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)


def main() -> int:
    """Run the command, clean up after it, and return its exit status."""
    lifeline, spec, command = int(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
    if sys.platform == "linux":
        # Orphaned descendants become children of this process, even if they left the session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if spec["cores"]:
            os.sched_setaffinity(0, spec["cores"])

    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    # Only the launcher decides when to stop. These are handlers because the command would
    # inherit SIG_IGN.
    for number in _HANDLED_SIGNALS:
        signal.signal(number, lambda *_: None)

    os.set_inheritable(lifeline, False)
    child = _start(command)
    for fd in spec["fds"]:
        os.close(fd)

    status, request = None, None
    while status is None and request in (None, b"t"):
        if lifeline not in select.select([lifeline, wakeups], [], [])[0]:
            os.read(wakeups, 4096)
            status = dict(_reap()).get(child)
        else:
            request = os.read(lifeline, 1)
            if request == b"t":
                _signal_descendants(signal.SIGTERM)

    _kill_descendants()
    # End of file without a preceding `k` means that the launcher died and cannot clean up.
    if request != b"k" and select.select([lifeline], [], [], 0)[0] and not os.read(lifeline, 1):
        _delete(spec["cleanup"])
    code = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _start(command: list[str]) -> int:
    """Start the command, and return its pid.

    `subprocess` would wait for the exec, and so never kill a child that is stopped before it.
    """
    # Blocking keeps a signal pending until the child no longer has this process's handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    pid = os.fork()
    if pid == 0:
        for number in (*_HANDLED_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if pid == 0:
        try:
            os.execvp(command[0], command)
        except OSError as error:
            sys.exit(f"Cannot run {command[0]}: {error.strerror}")
    return pid


def _reap() -> Iterator[tuple[int, int]]:
    """Yield the pid and wait status of each child that has exited."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended


def _signal_descendants(number: int) -> None:
    for pid in list_descendants():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _kill_descendants() -> None:
    """Kill until no child is left, since a process may fork while the table is being read."""
    while True:
        _signal_descendants(signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.01)


def list_descendants(root: int | None = None) -> list[int]:
    """Return the pids of all descendants of `root`, which is this process by default."""
    children: dict[int, list[int]] = {}
    for pid, parent in _read_process_table():
        children.setdefault(parent, []).append(pid)
    found = [root or os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def _read_process_table() -> Iterator[tuple[int, int]]:
    """Yield the pid and the parent's pid of every process."""
    if sys.platform == "linux":
        for entry in Path("/proc").iterdir():
            if entry.name.isdigit():
                with contextlib.suppress(OSError, IndexError):
                    after_name = (entry / "stat").read_bytes().rpartition(b")")[2]
                    yield int(entry.name), int(after_name.split()[1])
    else:
        import subprocess

        for line in subprocess.check_output(["ps", "-axo", "pid=,ppid="]).splitlines():
            pid, parent = line.split()
            yield int(pid), int(parent)


def _delete(paths: list[str]) -> None:
    import shutil  # a third of this script's start, and seldom needed

    for path in map(Path, paths):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(main())
