"""Runs the real engines on a test machine's CPU. None of this belongs in dyn itself."""

import atexit
import contextlib
import functools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

from tests.support.server import Server, environment, is_running, run_dyn, wait_until

ROOT = Path(__file__).parents[2]
_SUPPORT = Path(__file__).parent

_CALL_FUNCTION = """
import json, runpy, sys
file, function, args = sys.argv[1:]
print(json.dumps(runpy.run_path(file)[function](*json.loads(args))))
"""


@dataclass(frozen=True, eq=False)
class RealEngine:
    """One release of an engine, with the flags and environment variables that it needs on a CPU."""

    name: str
    flags: tuple
    env: dict
    preloads: tuple
    """The modules that the engine's fork server imports."""
    release: str = ""
    """Empty for the newest release, or `previous`."""

    def __str__(self):
        return f"{self.name}-{self.release}" if self.release else self.name

    @property
    def python(self):
        """The interpreter that has the engine installed. Only transformers' has dyn too."""
        if self.name == "transformers":
            return sys.executable
        env_var = f"DYN_TEST_{str(self).upper().replace('-', '_')}_PYTHON"
        if os.environ.get(env_var):
            return os.environ[env_var]
        if os.environ.get("CI"):
            pytest.fail(f"{env_var} is not set, and CI must test the real engine")
        return pytest.skip(f"run scripts/test, or set {env_var}=$(scripts/engine-env {self})")

    @property
    def chosen(self):
        """The flags that select this engine without its fork server, as benchmarks need."""
        return "--backend", self.name, "--dyn-python", self.python

    @functools.cached_property
    def fork_server(self):
        return ForkServer(self)

    @contextlib.contextmanager
    def serve(self, model, *flags, env=None, cold_worker=False):
        """Yield a ready `dyn serve` on this engine, and require a clean stop when the block ends.

        `flags` override the engine's usual ones. A cold worker bypasses the fork server, so it
        imports the engine and spawns its subprocesses exactly as in production.
        """
        forks = self.fork_server
        python = forks.python_with_cold_worker if cold_worker else forks.python
        own = ("--backend", self.name, "--dyn-python", python, *self.flags)
        with Server(model, *own, *flags, env=self.env | (env or {})) as server:
            yield server.ready()
            if server.process.poll() is None:
                processes = server.descendants()
                assert server.stop() == 0
                assert not any(map(is_running, processes))
        forks.wait_until_idle()

    def run_dyn(self, command, model, *flags, env=None):
        """Run a dyn command that ends by itself, on this engine."""
        own = ("--backend", self.name, "--dyn-python", self.fork_server.python)
        return run_dyn(command, model, *own, *flags, env=self.env | (env or {}))

    def call(self, function, *args):
        """Call a function of `inside_vllm.py` or `inside_sglang.py` in the engine's interpreter.

        The arguments and the result travel as JSON, with paths as strings.
        """
        file = _SUPPORT / f"inside_{self.name}.py"
        args = json.dumps(args, default=str)
        result = subprocess.run(
            [self.fork_server.python, "-c", _CALL_FUNCTION, file, function, args],
            env=environment(**self.env, PYTHONPATH=ROOT),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])


class ForkServer:
    """A running `fork_server.py` for one engine, which lasts until pytest exits.

    Where the machine allows it, the server and all its forks have a network namespace of their own,
    unless a command `prefix` chooses one. dyn reaches its workers over Unix sockets, so it need not
    be inside.
    """

    def __init__(self, engine, prefix=None):
        prefix = (loopback_only() or ()) if prefix is None else prefix
        engine_python, script = engine.python, _SUPPORT / "fork_server.py"
        self._temporary = tempfile.TemporaryDirectory(prefix="t-")
        directory = Path(self._temporary.name)
        socket_path, log = directory / "socket", directory / "log"
        proxy = shlex.join(map(str, [engine_python, "-I", "-S", script, "run", socket_path]))
        self.python = _write_script(directory / "python", f'exec {proxy} "$@"')
        self.python_with_cold_worker = _write_script(
            directory / "python-with-cold-worker",
            f'case "$*" in *dyn_cli.worker.subprocesses.*) exec {proxy} "$@";; esac\n'
            f'exec {shlex.quote(engine_python)} "$@"',
        )
        command = [engine_python, "-P", "-u", script, "serve", socket_path, self.python]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*prefix, *command, *engine.preloads],
                env=environment(**engine.env, PYTHONPATH=None),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        atexit.register(self.close)
        wait_until(lambda: socket_path.exists() or self._process.poll() is not None, 500)
        assert self._process.poll() is None, log.read_text()

    def list_processes(self):
        """Return the processes of the running commands, the newest last."""
        processes = filter(is_running, psutil.Process(self._process.pid).children(recursive=True))
        return sorted(processes, key=psutil.Process.create_time)

    def wait_until_idle(self):
        """Wait until every command has ended, so that only one engine runs at a time."""
        wait_until(lambda: not psutil.Process(self._process.pid).children())

    def close(self):
        atexit.unregister(self.close)
        self._process.communicate()
        self._temporary.cleanup()


def _write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


VLLM = RealEngine(
    "vllm",
    (
        *("--dtype", "float32", "--enforce-eager"),
        *("--kv-cache-memory-bytes", "128M", "--block-size", "32"),
    ),
    {
        "VLLM_TARGET_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": None,  # an empty one makes vLLM expect Triton
        "VLLM_NO_USAGE_STATS": "1",
        "TORCHDYNAMO_DISABLE": "1",  # --enforce-eager leaves parts of the sampler compiled
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding reserves a core, and there may be only two
        "OMP_NUM_THREADS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process fewer
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # lets data-parallel ranks share a NUMA node
    },
    preloads=(
        "vllm.entrypoints.common.cli_args",
        "vllm.renderers.online_renderer",
        "vllm.v1.engine.async_llm",
        "vllm.v1.worker.cpu_worker",
    ),
)
SGLANG = RealEngine(
    "sglang",
    (
        *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
        *("--max-total-tokens", "2048", "--sleep-on-idle"),  # or the idle scheduler spins
    ),
    {
        "SGLANG_USE_CPU_ENGINE": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    },
    # Not the scheduler: its import reads environment variables that dyn's adapter must set first.
    preloads=("sglang.srt.server_args", "sglang.srt.entrypoints.openai.serving_chat"),
)
TRANSFORMERS = RealEngine(
    "transformers",
    (),
    {},
    preloads=("transformers.models.llama.modeling_llama", "transformers.processing_utils"),
)
ENGINES = {engine.name: engine for engine in (TRANSFORMERS, VLLM, SGLANG)}
NIXL = ("--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}')
NIXL_ENV = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
MOONCAKE = ("--disaggregation-transfer-backend", "mooncake_tcp")
PREVIOUS_VLLM = replace(VLLM, release="previous")
PREVIOUS_SGLANG = replace(SGLANG, release="previous")

_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


@functools.cache
def loopback_only():
    """Return a command prefix that creates a loopback-only network, or None if that is not allowed.

    An engine's data-parallel ranks meet on a port that torch opens on every interface.
    """
    for flags in ("--net",), ("--net", "--map-root-user"):
        prefix = ("unshare", *flags, sys.executable, "-c", _RAISE_LOOPBACK)
        if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def kill_engine_core(worker):
    """Kill the subprocess that runs the engine's scheduler, given its worker's status."""
    titles = ("EngineCore", "scheduler")
    processes = filter(is_running, psutil.Process(worker["pid"]).children(recursive=True))
    next(p for p in processes if any(title in p.cmdline()[0] for title in titles)).kill()
