"""Start the systems under test: dyn, NVIDIA Dynamo, vllm-rs, or an engine's own server.

Dynamo's workers listen on every interface, so run a benchmark that starts them in a network
namespace.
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

from dyn_cli.process import reaper
from tests.support.server import DYN, free_port

SystemCommands = Callable[[int], list[list[str]]]
"""Takes the HTTP port, and returns the command line of each process. The frontend's is first."""
EnvironmentChanges = dict[str, str | None]
"""A value of None unsets the environment variable."""

START_TIMEOUT_S = 600
_DYNAMO_LISTENERS = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")


def build_dyn_commands(model: Path | str, workers: int, flags: str = "") -> SystemCommands:
    """Return the command for dyn with `sim` workers, serving the model under the name `m`."""
    arguments = f"--backend sim --served-model-name m --dyn-workers {workers} {flags}".split()
    return lambda port: [[DYN, "serve", str(model), "--port", str(port), *arguments]]


def build_dynamo_commands(
    python: str, model: Path | str, workers: int, frontend_flags: str, mocker_flags: str
) -> SystemCommands:
    """Return the commands for Dynamo with KV routing and mock workers, serving the name `m`."""

    def build_command(module: str, flags: str) -> list[str]:
        return [python, "-m", f"dynamo.{module}", "--discovery-backend", "file", *flags.split()]

    frontend_flags += " --http-host 127.0.0.1 --router-mode kv"
    worker = build_command("mocker", f"--model-name m --block-size 16 {mocker_flags}")
    worker += ["--model-path", str(model)]
    return lambda port: [
        build_command("frontend", f"{frontend_flags} --http-port {port}"),
        *[worker] * workers,
    ]


def build_vllm_rs_commands(
    vllm_python: str, model: Path, workers: int, step_ms: float
) -> SystemCommands:
    """Return the commands for vLLM's Rust frontend with simulated engine cores, serving `m`."""
    (executable,) = Path(vllm_python).parents[1].glob("lib/*/site-packages/vllm/vllm-rs")
    handshake_port = free_port()
    flags = (
        "--served-model-name m --host 127.0.0.1 --tool-call-parser hermes --disable-access-log "
        f"--data-parallel-size {workers} --data-parallel-size-local 0 "
        f"--data-parallel-address 127.0.0.1 --data-parallel-rpc-port {handshake_port}"
    )
    core = [vllm_python, str(Path(__file__).with_name("vllm_core.py")), str(model)]
    cores = [[*core, *map(str, (handshake_port, n, workers, step_ms))] for n in range(workers)]
    serve = [str(executable), "serve", str(model), *flags.split()]
    return lambda port: [[*serve, "--port", str(port)], *cores]


@dataclass(frozen=True)
class RunningSystem:
    """A server that has started, with its processes."""

    url: str
    first_response_s: float
    """The time from the launch to the first successful response."""
    frontends: list[psutil.Process]
    workers: list[psutil.Process]
    roots: list[psutil.Process]
    """The processes that the benchmark itself started."""

    def send_signal(self, number: int) -> None:
        """Signal every process of the system."""
        for root in self.roots:
            for process in (root, *root.children(recursive=True)):
                process.send_signal(number)


@contextlib.contextmanager
def run_system(
    commands: SystemCommands, env: EnvironmentChanges | None = None, model: str = "m"
) -> Iterator[RunningSystem]:
    """Start the commands, wait until all workers are ready, and kill everything on exit."""
    port = free_port()
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with (
        tempfile.TemporaryDirectory() as scratch_dir,
        httpx.Client(base_url=url, trust_env=False, timeout=START_TIMEOUT_S) as http,
        contextlib.ExitStack() as stack,
    ):
        environment = _build_environment(scratch_dir, env or {})
        started, roots = time.perf_counter(), []
        for command in commands(port):
            roots.append(psutil.Popen(command, env=environment, stdout=quiet, stderr=quiet))
            stack.callback(_kill_process_tree, roots[-1])
        while not _is_serving(http, model):
            if time.perf_counter() - started > START_TIMEOUT_S or roots[0].poll() is not None:
                sys.exit(f"The server did not start: {' '.join(commands(port)[0])}")
            time.sleep(0.01)
        first_response_s = time.perf_counter() - started
        time.sleep(2)  # dyn and Dynamo both respond as soon as their first worker is ready
        frontends, workers = roots[:1], roots[1:]
        status = http.get("/dyn/status")
        if status.is_success:  # dyn starts its frontends and workers itself
            while any(worker["state"] != "ready" for worker in status.json()["workers"]):
                time.sleep(1)
                status = http.get("/dyn/status")
            frontends = [psutil.Process(entry["pid"]) for entry in status.json()["frontends"]]
            workers = [psutil.Process(entry["pid"]) for entry in status.json()["workers"]]
        yield RunningSystem(url, first_response_s, frontends, workers, roots)


def read_cpu_s(processes: list[psutil.Process]) -> float:
    """Return the CPU time that the processes have used in total.

    This reads Linux's per-process CPU clocks, which are finer than the tick counts in /proc. The
    expression is the clock id that `clock_getcpuclockid(pid)` returns.
    """
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def _build_environment(scratch_dir: str, changes: EnvironmentChanges) -> dict[str, str]:
    environment = {
        **os.environ,
        **{f"DYN_{listener}_HOST": "127.0.0.1" for listener in _DYNAMO_LISTENERS},
        "DYN_FILE_KV": f"{scratch_dir}/kv",
        "DYN_LOG": "warn",
        "PYTHONDONTWRITEBYTECODE": None,  # an installed package has its bytecode
        "DYN_STATE_DIR": f"{scratch_dir}/state",
        **changes,
    }
    return {name: value for name, value in environment.items() if value is not None}


def _is_serving(http: httpx.Client, model: str) -> bool:
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with contextlib.suppress(httpx.TransportError):
        return http.post("/v1/chat/completions", json=body | {"model": model}).is_success
    return False


def _kill_process_tree(root: psutil.Popen) -> None:
    processes = [root, *root.children(recursive=True)] if root.poll() is None else []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            # dyn's reapers must live on to remove its run directory, and may have been stopped.
            is_reaper = reaper.__file__ in process.cmdline()
            process.send_signal(signal.SIGCONT if is_reaper else signal.SIGKILL)
    root.wait()
