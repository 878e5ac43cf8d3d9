"""Real engines with tensor parallelism over two simulated hosts, against transformers' tokens."""

import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from tests.support.engines import SGLANG, VLLM, ForkServer
from tests.support.etcd import run_etcd
from tests.support.network import BRIDGE_ADDRESS, create_bridge, require, simulate_host
from tests.support.server import Server, run_dyn, wait_until
from tests.support.tiers import complete_greedily, make_prompt
from tests.support.tiny_models import FOR_ENGINES, greedy, make_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1200)]

PROMPT = make_prompt(0, 70)
SECRET = {"DYN_LINK_SECRET": "sixteen or more characters"}
# dyn has to find the addresses and the interface by itself.
NO_ADDRESSES = dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP", "GLOO_SOCKET_IFNAME"))
SEVERAL_RANKS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


@pytest.fixture(scope="module", autouse=True)
def _bridge():
    require(all(map(shutil.which, ("etcd", "ip", "nsenter"))), "etcd and iproute2")
    create_bridge()


@pytest.fixture
def expected(tmp_path):
    """The reference's output for `PROMPT`. The model is in `tmp_path / "model"`."""
    reference = make_tiny_model(tmp_path / "model", **FOR_ENGINES | {"hidden_size": 128})
    return greedy(reference, PROMPT, 6)


@pytest.fixture
def start_node(tmp_path):
    """A function that starts one rank of an engine on the new host with the given number."""
    with ExitStack() as stack:

        def start(engine, number, *flags, role):
            engine = replace(engine, env=engine.env | NO_ADDRESSES | SEVERAL_RANKS | SECRET)
            host = stack.enter_context(simulate_host(number))
            forks = stack.enter_context(closing(ForkServer(engine, host.prefix)))
            own = ("--backend", engine.name, "--dyn-python", forks.python, *engine.flags)
            own += ("--nnodes", 2, "--tensor-parallel-size", 2, "--dyn-name", f"host-{number}")
            options = {"role": role, "prefix": host.prefix, "env": engine.env}
            node = stack.enter_context(Server(tmp_path / "model", *own, *flags, **options))
            node.forks = forks
            return node

        yield start


def check_serving_through_a_kill(frontend, leader, follower, expected):
    assert complete_greedily(frontend, PROMPT) == (expected, 0)
    wait_until(lambda: frontend.total("cached_blocks"))
    assert complete_greedily(frontend, PROMPT)[1] >= 64

    follower.forks.list_processes()[-1].kill()  # Idle vLLM would not notice this.
    wait_until(lambda: frontend.workers()[0]["restarts"])
    assert complete_greedily(frontend, PROMPT) == (expected, 0)
    assert leader.stop() == follower.exit_status() == 0
    for node in (leader, follower):
        node.forks.wait_until_idle()


def test_vllm_finds_its_hosts_through_etcd(start_node, expected, tmp_path):
    discovery = ("--dyn-discovery", f"etcd://{BRIDGE_ADDRESS}:2379/test")
    worker_flags = (*discovery, "--dyn-link-host", "0.0.0.0")
    with (
        run_etcd(tmp_path / "etcd", f"http://{BRIDGE_ADDRESS}:2379"),
        Server(*discovery, "--dyn-wait-timeout", 300, role="frontend", env=SECRET) as frontend,
    ):
        follower = start_node(VLLM, 3, *worker_flags, "--node-rank", 1, role="worker")
        leader = start_node(VLLM, 2, *worker_flags, role="worker").ready()
        wait_until(lambda: frontend.ready().states() == ["ready"])
        assert run_dyn("status", "--dyn-name", "host-3").returncode == 0
        check_serving_through_a_kill(frontend, leader, follower, expected)


def test_sglang_takes_its_own_address_and_rank_flags(start_node, expected):
    flags = ("--dist-init-addr", "10.77.0.4:5000", "--host", "0.0.0.0", "--dyn-wait-timeout", 300)
    follower = start_node(SGLANG, 5, *flags, "--node-rank", 1, role="serve")
    leader = start_node(SGLANG, 4, *flags, "--node-rank", 0, role="serve").ready()
    leader.http.base_url = leader.http.base_url.copy_with(host="10.77.0.4")
    check_serving_through_a_kill(leader, leader, follower, expected)
