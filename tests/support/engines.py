"""How real engines run on a test machine's CPU. None of this belongs in the product."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.server import environment

ROOT = Path(__file__).parents[2]

VLLM_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": None,  # an empty one makes vLLM expect Triton
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding reserves a core, and there may be only two
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process fewer
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # lets data-parallel ranks share a NUMA node
}
VLLM_FLAGS = (
    *("--dtype", "float32", "--enforce-eager"),
    *("--kv-cache-memory-bytes", "128M", "--block-size", "32"),
)


@functools.cache
def vllm_python():
    """An interpreter that has vLLM and lacks dyn."""
    if python := os.environ.get("DYN_TEST_VLLM_PYTHON"):
        return python
    if os.environ.get("CI"):
        pytest.fail("DYN_TEST_VLLM_PYTHON is not set, and CI must test the real engine")
    pytest.skip("run scripts/test, or set DYN_TEST_VLLM_PYTHON=$(scripts/engine-env vllm)")


def run_in_vllm(code):
    """The last line that `code` prints, run in vLLM's environment."""
    env = environment(**VLLM_ENV)
    result = subprocess.run(
        [vllm_python(), "-P", "-c", code], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]
