"""The faults that the chaos run injects into a server of its own."""

import fcntl
import os
import shutil
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from random import Random

from tests.support.server import Server, wait_until

_PIPE_BYTES = 4096


class LogReader:
    """Reads a server's log from a small pipe, and can stop reading as a log collector does."""

    def __init__(self, directory: Path) -> None:
        fifo = directory / "log.fifo"
        os.mkfifo(fifo)
        self.prefix = ("/bin/sh", "-c", 'exec "$@" 2>"$0"', fifo)
        """The command prefix that sends a server's standard error here."""
        self.is_reading = threading.Event()
        self.is_reading.set()
        self.text = bytearray()
        threading.Thread(target=self._read, args=(fifo,), daemon=True).start()

    def _read(self, fifo: Path) -> None:
        with fifo.open("rb", buffering=0) as pipe:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            while self.is_reading.wait() and (chunk := pipe.read(2**16)):
                self.text += chunk


class FaultInjector:
    """Injects each kind of fault in turn. Its methods block, so call them on a thread."""

    def __init__(self, server: Server, log: LogReader, workers: int, random: Random) -> None:
        self.counts: Counter[str] = Counter()
        self.num_signals = 0
        self.failed_commands: list[str] = []
        self._server = server
        self._log = log
        self._workers = workers
        self._random = random
        self._signalled: set[int] = set()
        self._kinds: dict[str, Callable[[], object]] = {
            "kill": self._signal_one,
            "repeated kills": self._kill_repeatedly,
            "freeze": lambda: self._signal_one(signal.SIGSTOP),
            "kill of all workers": self._kill_all,
            "drain": lambda: self._signal_one(signal.SIGTERM),
            "kill with a stalled log": self._kill_with_stalled_log,
            "kill without the run directory": self._kill_without_run_dir,
            "kill during dyn scale": self._kill_during_scale,
            "kill during dyn reload": lambda: self._kill_during("reload"),
        }

    def inject_next(self) -> None:
        name = list(self._kinds)[self.counts.total() % len(self._kinds)]
        self.counts[name] += 1
        self._kinds[name]()

    def _list_targets(self, worker_id: str | None = None) -> list[dict]:
        return [
            worker
            for worker in self._server.workers()
            if worker["state"] == "ready"
            and worker["pid"] not in self._signalled
            and worker_id in (None, worker["id"])
        ]

    def _signal(self, worker: dict, number: int = signal.SIGKILL) -> None:
        self._signalled.add(worker["pid"])
        self.num_signals += 1
        with suppress(ProcessLookupError):
            os.kill(worker["pid"], number)

    def _signal_one(self, number: int = signal.SIGKILL) -> str:
        worker = self._random.choice(wait_until(self._list_targets))
        self._signal(worker, number)
        return worker["id"]

    def _kill_all(self) -> None:
        for worker in wait_until(self._list_targets):
            self._signal(worker)

    def _kill_repeatedly(self) -> None:
        """Kill all workers, and then again as soon as any is back, so the same streams are hit."""
        for _ in range(4):
            self._kill_all()
            wait_until(self._list_targets)
            time.sleep(self._random.uniform(0, 0.3))

    def _kill_with_stalled_log(self) -> None:
        self._log.is_reading.clear()
        time.sleep(0.5)  # the requests' log lines fill the pipe
        worker_id = self._signal_one()
        wait_until(lambda: self._list_targets(worker_id))
        self._log.is_reading.set()

    def _kill_without_run_dir(self) -> None:
        (run_dir,) = self._server.folder.glob("dyn-*")
        self._server.wait_until_all_ready()
        shutil.rmtree(run_dir, ignore_errors=True)
        worker_id = self._signal_one()
        wait_until(lambda: self._list_targets(worker_id) and (run_dir / "admin").exists())

    def _kill_during_scale(self) -> None:
        self._kill_during("scale", self._workers + 1)
        self._kill_during("scale", self._workers)

    def _kill_during(self, *command: object) -> None:
        # A change is rolled back if a new worker dies while it starts, so an old one is killed.
        victim = self._random.choice(wait_until(self._list_targets))
        before = {worker["id"] for worker in self._server.workers()}
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(self._server.command, *command)
            wait_until(
                lambda: running.done() or before != {w["id"] for w in self._server.workers()}
            )
            for worker in self._list_targets(victim["id"]):
                self._signal(worker)
        if running.result().returncode:
            self.failed_commands.append(running.result().stderr.splitlines()[-1])
