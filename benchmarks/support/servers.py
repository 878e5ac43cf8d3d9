"""Starts dyn or NVIDIA Dynamo with simulated workers, serving the name `m`.

Dynamo's workers listen on every interface, so run what uses this in a network namespace.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.support.server import DYN, free_port

Commands = Callable[[int], list[list[str]]]
"""Given the port."""
_START_TIMEOUT_S = 600


def dyn(model: Path | str, workers: int, flags: str = "") -> Commands:
    own = f"--backend sim --served-model-name m --dyn-workers {workers} {flags}".split()
    return lambda port: [[DYN, "serve", str(model), "--port", str(port), *own]]


def dynamo(python: str, model: Path | str, workers: int, frontend: str, mocker: str) -> Commands:
    def module(name: str, flags: str) -> list[str]:
        return [python, "-m", f"dynamo.{name}", "--discovery-backend", "file", *flags.split()]

    frontend += " --http-host 127.0.0.1 --router-mode kv --http-port"
    worker = [
        *module("mocker", f"--model-name m --block-size 16 {mocker} --model-path"),
        str(model),
    ]
    return lambda port: [module("frontend", f"{frontend} {port}"), *[worker] * workers]


@dataclass(frozen=True)
class Running:
    url: str
    first_answer_s: float
    frontends: list[psutil.Process]
    workers: list[psutil.Process]
    roots: list[psutil.Process]

    def signal(self, number: int) -> None:
        for root in self.roots:
            for process in (root, *root.children(recursive=True)):
                process.send_signal(number)


@contextlib.contextmanager
def serving(
    commands: Commands, env: dict[str, str | None] | None = None, model: str = "m"
) -> Iterator[Running]:
    url, quiet = f"http://127.0.0.1:{(port := free_port())}", subprocess.DEVNULL
    hosts = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
    with (
        tempfile.TemporaryDirectory() as folder,
        httpx.Client(base_url=url, trust_env=False, timeout=_START_TIMEOUT_S) as http,
        contextlib.ExitStack() as stack,
    ):
        own = {f"DYN_{name}_HOST": "127.0.0.1" for name in hosts}
        own |= {
            "DYN_FILE_KV": f"{folder}/kv",
            "DYN_LOG": "warn",
            "PYTHONDONTWRITEBYTECODE": None,  # an installed package has its bytecode
            "DYN_STATE_DIR": f"{folder}/state",
        }
        variables = {k: v for k, v in {**os.environ, **own, **(env or {})}.items() if v is not None}
        started, processes = time.perf_counter(), []
        for command in commands(port):
            processes.append(psutil.Popen(command, env=variables, stdout=quiet, stderr=quiet))
            stack.callback(_end, processes[-1])
        while not _answers(http, model):
            if time.perf_counter() - started > _START_TIMEOUT_S or processes[0].poll() is not None:
                sys.exit(f"Did not start: {' '.join(commands(port)[0])}")
            time.sleep(0.03)
        first_answer_s = time.perf_counter() - started
        time.sleep(2)  # both answer with their first worker
        groups = [processes[:1], processes[1:]]
        if (status := http.get("/dyn/status")).is_success:
            while any(worker["state"] != "ready" for worker in status.json()["workers"]):
                time.sleep(1)
                status = http.get("/dyn/status")
            kinds = ("frontends", "workers")
            groups = [[psutil.Process(p["pid"]) for p in status.json()[kind]] for kind in kinds]
        yield Running(url, first_answer_s, *groups, processes)


def cpu_s(processes: list[psutil.Process]) -> float:
    """By Linux's clock of each process, which is finer than its counts of ticks."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def _answers(http: httpx.Client, model: str) -> bool:
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with contextlib.suppress(httpx.TransportError):
        return http.post("/v1/chat/completions", json=body | {"model": model}).is_success
    return False


def _end(process: psutil.Popen) -> None:
    tree = [process, *process.children(recursive=True)] if process.poll() is None else []
    for member in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            is_keeper = "keeper.py" in " ".join(member.cmdline())  # it removes dyn's run folder
            member.send_signal(signal.SIGCONT if is_keeper else signal.SIGKILL)
    process.wait()
