import pytest

from dyn_cli.launcher.scaling.eviction import EvictionCandidate, choose_victim

LONG_IDLE = EvictionCandidate("long idle", idle_s=90, is_last=True, served_s=99, startup_s=10)
JUST_IDLE = EvictionCandidate("just idle", idle_s=2, is_last=True, served_s=99, startup_s=10)
EXTRA = EvictionCandidate("extra", idle_s=0, is_last=False, served_s=5, startup_s=10)
HAD_A_TURN = EvictionCandidate("had a turn", idle_s=0, is_last=True, served_s=10, startup_s=10)
IN_ITS_TURN = EvictionCandidate("in its turn", idle_s=0, is_last=True, served_s=9, startup_s=10)
STARTING = EvictionCandidate("starting", idle_s=0, is_last=True, served_s=None, startup_s=10)
IN_ORDER = [LONG_IDLE, JUST_IDLE, EXTRA, HAD_A_TURN, IN_ITS_TURN, STARTING]


@pytest.mark.parametrize(
    ("first", "expected"), list(enumerate(["long idle", "just idle", "extra", "had a turn", None]))
)
def test_a_model_without_a_worker_takes_gpus_in_this_order(first, expected):
    assert choose_victim(IN_ORDER[first:][::-1], is_starved=True) == expected


def test_a_model_that_has_a_worker_takes_gpus_only_from_one_that_has_long_been_idle():
    assert choose_victim(IN_ORDER, is_starved=False) == "long idle"
    assert choose_victim(IN_ORDER[1:], is_starved=False) is None
