"""How real engines run on a test machine's CPU. None of this belongs in the product."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.support.server import Server, environment, run_dyn

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class RealEngine:
    name: str
    flags: tuple
    env: dict
    release: str = ""
    """Empty for the newest release, or `previous`."""

    @property
    def python(self):
        """An interpreter that has the engine and lacks dyn."""
        recipe = f"{self.name}-{self.release}" if self.release else self.name
        variable = f"DYN_TEST_{recipe.upper().replace('-', '_')}_PYTHON"
        if python := os.environ.get(variable):
            return python
        if os.environ.get("CI"):
            pytest.fail(f"{variable} is not set, and CI must test the real engine")
        return pytest.skip(f"run scripts/test, or set {variable}=$(scripts/engine-env {recipe})")

    @property
    def chosen(self):
        return "--backend", self.name, "--dyn-python", self.python

    def serve(self, *args, env=None):
        return Server(*args, *self.chosen, *self.flags, env=self.env | (env or {}))

    def run_dyn(self, command, model, *flags, env=None, **options):
        return run_dyn(command, model, *self.chosen, *flags, env=self.env | (env or {}), **options)

    def evaluate(self, code, *, with_dyn=False):
        """The JSON on the last line that `code` prints in the engine's environment."""
        env = environment(**self.env, PYTHONPATH=ROOT if with_dyn else None)
        command = [self.python, "-P", "-c", f"import json\n{code}"]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])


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
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding reserves a core, and there may be only two
        "OMP_NUM_THREADS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process fewer
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # lets data-parallel ranks share a NUMA node
    },
)
SGLANG = RealEngine(
    "sglang",
    (
        *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
        *("--max-total-tokens", "2048", "--sleep-on-idle"),  # or its scheduler spins
    ),
    {
        "SGLANG_USE_CPU_ENGINE": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    },
)
PREVIOUS_VLLM = replace(VLLM, release="previous")
PREVIOUS_SGLANG = replace(SGLANG, release="previous")
QUICK_START = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # its core need not import it all again

_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


@functools.cache
def loopback_only():
    """A prefix that runs a command in a network of its own, or None if this machine has none.

    The ranks of an engine meet on a port that torch opens on every interface.
    """
    for flags in ("--net",), ("--net", "--map-root-user"):
        prefix = ("unshare", *flags, sys.executable, "-c", _RAISE_LOOPBACK)
        if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def engine_core(ancestor):
    """The process that schedules, under a worker."""
    names = ("EngineCore", "scheduler")
    return next(p for p in ancestor.children(True) if any(n in p.cmdline()[0] for n in names))
