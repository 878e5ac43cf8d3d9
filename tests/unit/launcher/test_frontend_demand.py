import os

import pytest

from dyn_cli.launcher.frontend_demand import CpuSample, needs_another_frontend, take_sample


@pytest.mark.parametrize(
    ("frontends_s", "idle_s", "unused_quota_s", "is_needed"),
    [
        ({1: 0.9, 2: 0.5}, 3, None, True),
        ({1: 0.9, 2: 0.1}, 3, None, False),
        ({1: 1.0, 2: 1.0}, 0.1, None, False),
        ({1: 1.0, 2: 1.0}, 60, 0.1, False),
        ({1: 1.0, 2: 1.0}, 60, 2, True),
        ({1: 1.0, 3: 1.0}, 3, None, False),  # one has just restarted
    ],
)
def test_a_frontend_is_needed_if_the_others_are_busy_and_a_core_is_free(
    frontends_s, idle_s, unused_quota_s, is_needed
):
    before = CpuSample(0, {1: 0, 2: 0}, 0, None if unused_quota_s is None else 0)
    after = CpuSample(1, frontends_s, idle_s, unused_quota_s)
    assert needs_another_frontend(before, after) == is_needed


def test_a_sample_counts_only_the_given_processes_and_cores():
    sample = take_sample([os.getpid()], cores=[])
    assert sample.frontends_s[os.getpid()] > 0 == sample.idle_s
