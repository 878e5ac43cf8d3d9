"""`--nnodes` on `sim`, with the launchers of a leader and of its followers on loopback."""

import json
import signal
from contextlib import ExitStack

import pytest

from tests.support.models import copy_model
from tests.support.server import Server, free_port, is_running, join_text, run_dyn, wait_until

pytestmark = pytest.mark.slow

LONG = {"ignore_eos": True, "max_tokens": 200}


@pytest.fixture
def start_node(model):
    """A function that starts one host of an engine, which lasts until the end of the test."""
    flags = ("--master-addr", "127.0.0.1", "--master-port", free_port(), "--dyn-crash-window", 0)
    with ExitStack() as stack:

        def start(rank, *more, num_nodes=2, model=model, **options):
            own = ("--backend", "sim", "--nnodes", num_nodes, "--node-rank", rank)
            node = Server(model, *own, *flags, *more, **options)
            return stack.enter_context(node)

        yield start


def find_engine_process(node):
    def find():
        workers = [p for p in filter(is_running, node.descendants()) if not p.children()]
        return len(workers) == 1 and workers[0]

    return wait_until(find)


def test_hosts_start_fail_and_stop_together(start_node):
    first, leader = start_node(1, num_nodes=3), start_node(0, num_nodes=3)
    leader.wait_for_log("waiting for the hosts with --node-rank 2")
    second = start_node(2, "--headless", num_nodes=3)
    expected = leader.ready().chat(**LONG).json()["choices"][0]["message"]["content"]

    with leader.stream(**LONG) as events:
        bystander = find_engine_process(first)
        find_engine_process(second).kill()
        assert join_text(events) == expected
    assert not is_running(bystander)
    assert "lost the host with --node-rank 2" in leader.log

    with leader.stream(**LONG) as events:
        second.process.kill()
        second = start_node(2, num_nodes=3)
        assert join_text(events) == expected

    with leader.stream(**LONG) as events:
        leader.signal_busy_worker()
        assert join_text(events) == expected
    assert leader.workers()[0]["restarts"] == 3

    with leader.stream(**LONG) as events:
        leader.process.send_signal(signal.SIGTERM)
        assert join_text(events) == expected
    assert [node.exit_status() for node in (leader, first, second)] == [0, 0, 0]


def test_a_follower_with_another_model_flag_or_secret_is_not_taken(start_node, tmp_path):
    secret = {"DYN_LINK_SECRET": "sixteen or more characters"}
    leader, stranger = start_node(0, env=secret), start_node(1)
    misfit = start_node(1, "--block-size", 32, env=secret)
    assert misfit.exit_status() == 2
    assert "the two hosts differ in the engine's flags" in misfit.log
    config = copy_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    misfit = start_node(1, env=secret, model=tmp_path)
    assert misfit.exit_status() == 2
    assert "the two hosts differ in the model's config.json" in misfit.log
    stranger.wait_for_log("secret")
    assert not leader.ready_file.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes 2", "need a way to meet"),
        ("--nnodes 2 --node-rank 2 --master-addr a", "must be below --nnodes"),
        ("--headless", "--headless is for a follower"),
        ("--nnodes 2 --dist-init-addr a", "must be HOST:PORT"),
        ("--nnodes 2 --master-addr a --dyn-workers 2", "one host of one worker"),
        ("--nnodes 2 --master-addr a --dyn-kv-host-size 1GiB", "tiers do not work"),
        ("--nnodes 2 --master-addr a --backend transformers", "cannot spread an engine"),
    ],
)
def test_contradictory_flags_are_rejected(model, flags, message):
    result = run_dyn("serve", model, "--backend", "sim", "--dry-run", *flags.split())
    assert result.returncode == 2
    assert message in result.stderr
