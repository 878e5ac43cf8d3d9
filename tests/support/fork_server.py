"""A long-lived interpreter that imports an engine once, and forks for each command that needs it.

    fork_server.py serve SOCKET WRAPPER MODULE...   import the modules, and serve until EOF on stdin
    fork_server.py run SOCKET ARG...                behave like `python ARG...`, with -m or -c

Importing vLLM or SGLang takes about ten seconds, and one launch does it in three to seven
processes. Tests therefore give `--dyn-python` a WRAPPER script that calls `run`. That proxy sends
its arguments, environment and open files to the server. The server forks a monitor, and the monitor
forks the command. The proxy then exits as the command does. If the proxy is killed, the monitor
kills the command's process group.

This file runs in the engine's interpreter, so it imports only the standard library.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

_MAX_FDS = 64
_MAX_REQUEST_BYTES = 2**20
_SPARE_FDS_FROM = 512


def run_proxy(socket_path, *args):
    # The listing includes the descriptor that was opened to read it, which is closed by now.
    fds = [int(link.name) for link in list(Path("/proc/self/fd").iterdir()) if link.is_symlink()]
    request = {
        "args": args,
        "fds": fds,
        "env": dict(os.environ),
        "cwd": str(Path.cwd()),
        "cores": list(os.sched_getaffinity(0)),
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(socket_path)
        socket.send_fds(connection, [json.dumps(request).encode()], fds)
        for fd in set(fds) - {0, 1, 2}:
            os.close(fd)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, _: connection.send(bytes([received])))
        status = int(connection.recv(16))
    if status < 0:  # the command died of a signal, so the proxy does too
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(socket_path, wrapper, *modules):
    import gc
    import importlib
    import multiprocessing.context

    # The engines' own subprocesses should not import everything again either.
    sys.executable = wrapper
    contexts = multiprocessing.context._concrete_contexts
    contexts["spawn"] = contexts["fork"]

    env_before = dict(os.environ)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - env_before.items())

    request, fds = _fork_for_each_request(socket_path)
    _take_over_from_proxy(request, fds, set_by_imports)
    _run_command(request["args"])


def _fork_for_each_request(socket_path):
    """Accept proxies until stdin closes. This function returns only in a command's process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the monitors
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{socket_path}.new")
        listener.listen()
        Path(f"{socket_path}.new").rename(socket_path)  # appears only once it accepts
        while True:
            if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
                os._exit(0)
            connection, _ = listener.accept()
            if os.fork() == 0:
                break
            connection.close()

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection:
        request, fds, *_ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, _MAX_FDS)
        if not request:  # the proxy was killed before it could send one
            os._exit(0)
        os.setsid()  # a new process group, for the command and all of its descendants
        pid = os.fork()
        if pid:
            for fd in fds:
                os.close(fd)
            _monitor(pid, connection)
    return json.loads(request), fds


def _monitor(pid, connection):
    """Pass the proxy's signals to the command, and the command's exit status to the proxy."""
    with contextlib.suppress(OSError):
        exited = os.pidfd_open(pid)
        while exited not in select.select([exited, connection], [], [])[0]:
            number = connection.recv(1)
            if not number:
                break
            os.kill(pid, number[0])
        else:
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os.killpg(0, signal.SIGKILL)


def _take_over_from_proxy(request, fds, set_by_imports):
    """Give this process the proxy's open files, environment, directory and cores."""
    import fcntl
    import tempfile

    # Move the descriptors out of the way first, since one may hold the number that another needs.
    spares = [fcntl.fcntl(fd, fcntl.F_DUPFD, _SPARE_FDS_FROM) for fd in fds]
    for fd in fds:
        os.close(fd)
    for spare, number in zip(spares, request["fds"], strict=True):
        os.dup2(spare, number)
        os.close(spare)
    # Change only what differs. The engines' setproctitle needs the original environment's memory.
    env = set_by_imports | request["env"]
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - os.environ.items())
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None  # read TMPDIR again
    os.chdir(request["cwd"])
    os.sched_setaffinity(0, request["cores"])


def _run_command(args):
    """Run `-m MODULE` or `-c CODE`. Other options of `python`, such as -P and -u, are always on."""
    import runpy

    index = next(n for n, arg in enumerate(args) if arg in ("-m", "-c"))
    option, target, *rest = args[index:]
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


if __name__ == "__main__":
    {"serve": serve, "run": run_proxy}[sys.argv[1]](*sys.argv[2:])
