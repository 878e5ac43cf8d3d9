"""When requests are submitted to a busy vLLM."""

from random import Random

import pytest

from dyn_cli.backends.vllm.prefill_batching import INTERVAL_S, MIN_RUNNING, PrefillBatcher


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
