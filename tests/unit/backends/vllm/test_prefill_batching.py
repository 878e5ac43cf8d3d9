from random import Random

import pytest

from dyn_cli.backends.vllm.prefill_batching import INTERVAL_S, MIN_RUNNING, PrefillBatcher
from tests.support.engines import PREVIOUS_VLLM, VLLM


def test_requests_within_an_interval_of_the_last_batch_go_together():
    batcher = PrefillBatcher()
    arrivals = [5, 5.02, 5.07, 5.11, 5.19, 9]
    submitted = [now + batcher.choose_delay(now, 64) for now in arrivals]
    assert submitted == pytest.approx([5, 5.1, 5.1, 5.2, 5.2, 9])


def test_no_request_waits_while_few_are_running():
    batcher = PrefillBatcher()
    assert {batcher.choose_delay(n / 100, MIN_RUNNING - 1) for n in range(50)} == {0}


def test_no_request_waits_longer_than_the_interval():
    batcher, random, now = PrefillBatcher(), Random(0), 0
    for _ in range(2000):
        now += random.expovariate(30)
        assert 0 <= batcher.choose_delay(now, random.randrange(64)) <= INTERVAL_S


@pytest.mark.slow
@pytest.mark.parametrize("engine", [VLLM, PREVIOUS_VLLM], ids=["newest", "previous"])
def test_prefills_are_batched_only_with_decode_graphs_and_no_policy_of_the_user(engine):
    code = """
from types import SimpleNamespace
from vllm.config import CUDAGraphMode
from dyn_cli.backends.vllm.prefill_batching import should_batch_prefills
def modes(*args):
    def config(mode):
        return SimpleNamespace(compilation_config=SimpleNamespace(cudagraph_mode=mode))
    return sorted(mode.name for mode in CUDAGraphMode if should_batch_prefills(config(mode), args))
print(json.dumps([modes(), modes("--prefill_schedule_interval=1")]))
"""
    assert engine.evaluate(code, with_dyn=True) == [["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"], []]
