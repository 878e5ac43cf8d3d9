from random import Random

import pytest

from dyn_cli.backends.batching.scheduler import (
    BatchScheduler,
    SampledToken,
    ScheduledRequest,
    SchedulerConfig,
)
from dyn_cli.core.request import Request, Sampling
from dyn_cli.kvcache.events.mirror import CacheMirror


def scheduler_with(**changes):
    limits = {"block_size": 4, "num_blocks": 64, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    return BatchScheduler(SchedulerConfig(**limits | changes))


def add(scheduler, prompt, max_tokens=4, salt=None, **sampling):
    sampling = Sampling(max_tokens=max_tokens, **sampling)
    job = ScheduledRequest(
        Request(id="r", token_ids=prompt, sampling=sampling, cache_salt=salt), list(prompt)
    )
    scheduler.add(job)
    return job


def step(scheduler, token=9):
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.complete(chunk, SampledToken([token]) if chunk.samples else None)
    return [(chunk.start, chunk.end) for chunk in chunks]


def test_a_long_prompt_is_computed_in_chunks_beside_a_running_decode():
    scheduler = scheduler_with(max_num_batched_tokens=8)
    add(scheduler, [1, 2])
    step(scheduler)
    add(scheduler, [3] * 16)
    assert [step(scheduler) for _ in range(4)] == [
        [(2, 3), (0, 7)],
        [(3, 4), (7, 14)],
        [(4, 5), (14, 16)],
        [(16, 17)],
    ]


@pytest.mark.parametrize(
    ("options", "salt", "cached"),
    [({}, None, 8), ({}, "tenant", 0), ({"prefix_caching": False}, None, 0)],
)
def test_a_repeated_prompt_reuses_all_blocks_but_that_of_its_last_token(options, salt, cached):
    scheduler = scheduler_with(**options)
    add(scheduler, [1] * 12, max_tokens=1)
    step(scheduler)
    add(scheduler, [1] * 12, salt=salt)
    assert step(scheduler) == [(cached, 12)]


def test_a_stop_token_ends_a_job_only_after_min_tokens():
    scheduler = scheduler_with()
    job = add(scheduler, [1], max_tokens=9, min_tokens=2, stop_token_ids=(9,))
    while step(scheduler):
        pass
    assert job.generated == 3


@pytest.mark.parametrize("seed", range(10))
def test_every_job_sees_its_own_kv_through_sharing_eviction_preemption_and_aborts(seed):
    """Each slot holds the prefix that was computed into it, which stands for its KV."""
    random, memory, mirror = Random(seed), {}, CacheMirror()
    scheduler = scheduler_with(num_blocks=10, max_num_batched_tokens=7)
    jobs, aborted = [], set()

    def slot(job, position):
        return job.blocks[position // 4], position % 4

    while len(jobs) < 60 or scheduler.running or scheduler.waiting:
        if len(jobs) < 60 and random.random() < 0.3:
            prompt = [random.randrange(2)] * random.randrange(16) + [random.randrange(2)]
            jobs.append(add(scheduler, prompt, random.randint(1, 24)))
        if jobs and random.random() < 0.03:
            aborted.add(job := random.choice(jobs))
            scheduler.remove(job)
        chunks = scheduler.schedule()
        assert chunks or not (scheduler.running or scheduler.waiting)
        for chunk in chunks:
            for n in range(chunk.start, chunk.end):
                memory[slot(chunk.job, n)] = chunk.job.token_ids[: n + 1]
        for chunk in chunks:
            job = chunk.job
            assert all(memory[slot(job, n)] == job.token_ids[: n + 1] for n in range(chunk.end))
            scheduler.complete(
                chunk, SampledToken([random.randrange(2)]) if chunk.samples else None
            )
        mirror.apply(scheduler.pool.take_events())

    assert all(job.generated == job.request.sampling.max_tokens for job in set(jobs) - aborted)
    assert scheduler.pool.free_blocks == 10
    assert len(scheduler.pool.match(mirror.snapshot()[0].hashes)) == len(mirror) > 0


def test_waiting_jobs_go_by_priority_and_then_by_arrival():
    scheduler = scheduler_with(max_num_seqs=1)
    jobs = [
        add(scheduler, [n], max_tokens=1, priority=level) for n, level in enumerate([0, 5, -1, 0])
    ]
    order = []
    while chunks := scheduler.schedule():
        order.append(jobs.index(chunks[0].job))
        scheduler.complete(chunks[0], SampledToken([9]))
    assert order == [2, 0, 3, 1]


@pytest.mark.parametrize(("succeeded", "cached"), [(True, 8), (False, 0)])
def test_a_job_waits_for_its_load_while_the_others_run(succeeded, cached):
    scheduler = BatchScheduler(scheduler_with().limits, lambda job, *_: 8 * (job.token_ids[0] == 3))
    add(scheduler, [1, 2], max_tokens=9)
    loading = add(scheduler, [3] * 10)
    add(scheduler, [4])
    assert [step(scheduler) for _ in range(2)] == [[(0, 2), (0, 1)], [(2, 3), (1, 2)]]
    scheduler.finish_load(loading, succeeded=succeeded)
    assert step(scheduler) == [(3, 4), (2, 3), (cached, 10)]
    assert loading.cached_tokens == cached
