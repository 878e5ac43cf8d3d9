"""The autoscaling rule, with a test for each fault that users of other autoscalers report."""

import pytest

from dyn_cli.core.scaling import ModelDemand, PrefillMeter, WorkerRange
from dyn_cli.router.autoscaling import (
    DemandWindow,
    LoadSample,
    ScalingPolicy,
    WorkerCapacity,
    compute_wanted_workers,
    describe_demand,
)

CAPACITY = WorkerCapacity(prefill_tokens_per_s=1000, kv_tokens=10_000, max_running=10)
LIMITS = WorkerRange(1, 16)


def measure(get_sample, seconds=60):
    window = DemandWindow(scale_down_delay_s=120, now_s=0)
    for now in range(1, seconds + 1):
        window.add(now, get_sample(now))
    return window.compute_demand(CAPACITY)


def test_the_terms_are_those_worked_out_by_hand():
    demand = measure(lambda now: LoadSample(2100 * now, 5, 14_000, 8, 30_000))
    assert (demand.prefill, demand.memory, demand.sequences) == (2.1, 1.4, 0.5)
    assert demand.backlog == 0.5
    assert compute_wanted_workers(demand, 0.7) == pytest.approx(3.5)
    assert describe_demand(demand) == "prefill needs 2.1 workers, and the backlog 0.5"


def test_silence_wants_no_worker():
    demand = measure(lambda now: LoadSample(sent_prefill_tokens=5000 * min(now, 20)))
    assert compute_wanted_workers(demand, 0.7) == 0


def test_two_frontends_want_what_one_would():
    whole = measure(lambda now: LoadSample(3000 * now, 12, 9000, 4, 600))
    shares = [measure(lambda now, n=n: LoadSample(1000 * n * now, 4 * n, 3000 * n)) for n in (1, 2)]
    waiting = measure(lambda now: LoadSample(waiting_requests=4, waiting_tokens=600))
    total = shares[0] + shares[1] + waiting
    assert compute_wanted_workers(total, 0.7) == pytest.approx(compute_wanted_workers(whole, 0.7))


def test_a_steady_load_does_not_grow_while_workers_take_ten_minutes_to_start():
    policy = ScalingPolicy(120)
    assert {policy.decide(now, 3.2, LIMITS, startup_s=600) for now in range(600)} == {4}


@pytest.mark.parametrize(("startup_s", "last_s"), [(10, 120), (100, 200)])
def test_the_pool_shrinks_in_one_step_after_one_window(startup_s, last_s):
    policy = ScalingPolicy(120)
    sizes = [policy.decide(now, 0 if now else 9, LIMITS, startup_s) for now in range(300)]
    assert sizes == [9] * (last_s + 1) + [1] * (299 - last_s)


def test_the_workers_for_a_backlog_go_soon_after_it():
    policy = ScalingPolicy(120)
    assert policy.decide(0, 9, LIMITS, 60, backlog=5) == 9
    assert [policy.decide(now, 1, LIMITS, 60) for now in (10, 11, 120, 121)] == [9, 4, 4, 1]


def test_the_limits_hold():
    assert ScalingPolicy(1).decide(0, 99, WorkerRange(2, 5), 0) == 5
    assert ScalingPolicy(1).decide(0, 0, WorkerRange(2, 5), 0) == 2


def test_an_unknown_capacity_leaves_its_term_out():
    window = DemandWindow(120, 0)
    window.add(1, LoadSample(1000, 5, 100, 1, 100))
    assert window.compute_demand(WorkerCapacity()) == ModelDemand()


def test_the_prefill_rate_counts_overlapping_prompts_once_and_idle_time_not_at_all():
    meter = PrefillMeter()
    for start in (0, 100):
        meter.begin(start)
        meter.begin(start)
        meter.end(start + 1, 500)
        meter.end(start + 2, 500)
    assert meter.tokens_per_s == pytest.approx(500)


@pytest.mark.parametrize("text", ["1..8", "1-8", "1:8", " 1 .. 8 ", "1...8"])
def test_a_range_can_be_typed_in_several_ways(text):
    assert WorkerRange.parse(text) == (1, 8)


@pytest.mark.parametrize("text", ["0", "8..1", "0..0", "1..", "..8", "1.5", "1..2000", "nan", ""])
def test_a_bad_range_shows_a_good_one(text):
    with pytest.raises(ValueError, match=r"such as 1\.\.8"):
        WorkerRange.parse(text)
