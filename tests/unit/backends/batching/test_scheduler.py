"""`BatchScheduler`, driven step by step without a model."""

from random import Random

import pytest

from dyn_cli.backends.batching.scheduler import (
    BatchScheduler,
    SampledToken,
    ScheduledSequence,
    SchedulerConfig,
)
from dyn_cli.core.request import Request, Sampling
from dyn_cli.kvcache.events.mirror import CacheMirror


def make_scheduler(**changes):
    config = {"block_size": 4, "num_blocks": 64, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    return BatchScheduler(SchedulerConfig(**config | changes))


def add_sequence(scheduler, prompt, max_tokens=4, salt=None, **sampling):
    sampling = Sampling(max_tokens=max_tokens, **sampling)
    seq = ScheduledSequence(
        Request(id="r", token_ids=prompt, sampling=sampling, cache_salt=salt), list(prompt)
    )
    scheduler.add(seq)
    return seq


def run_step(scheduler, token=9):
    """Schedule and complete one step, and return the token range of each chunk."""
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.complete(chunk, SampledToken([token]) if chunk.needs_sampling else None)
    return [(chunk.start, chunk.end) for chunk in chunks]


def test_a_long_prompt_is_computed_in_chunks_beside_a_running_decode():
    scheduler = make_scheduler(max_num_batched_tokens=8)
    add_sequence(scheduler, [1, 2])
    run_step(scheduler)
    add_sequence(scheduler, [3] * 16)
    assert [run_step(scheduler) for _ in range(4)] == [
        [(2, 3), (0, 7)],
        [(3, 4), (7, 14)],
        [(4, 5), (14, 16)],
        [(16, 17)],
    ]


@pytest.mark.parametrize(
    ("options", "salt", "cached"),
    [({}, None, 8), ({}, "tenant", 0), ({"prefix_caching": False}, None, 0)],
)
def test_a_repeated_prompt_reuses_every_block_before_its_last_token(options, salt, cached):
    scheduler = make_scheduler(**options)
    add_sequence(scheduler, [1] * 12, max_tokens=1)
    run_step(scheduler)
    add_sequence(scheduler, [1] * 12, salt=salt)
    assert run_step(scheduler) == [(cached, 12)]


def test_a_stop_token_ends_a_sequence_only_after_min_tokens():
    scheduler = make_scheduler()
    seq = add_sequence(scheduler, [1], max_tokens=9, min_tokens=2, stop_token_ids=(9,))
    while run_step(scheduler):
        pass
    assert seq.num_generated == 3


@pytest.mark.parametrize("seed", range(10))
def test_every_sequence_sees_its_own_kv_through_sharing_eviction_preemption_and_aborts(seed):
    """In place of KV, each slot holds the tokens that its KV would depend on."""
    random, memory, mirror = Random(seed), {}, CacheMirror()
    scheduler = make_scheduler(num_blocks=10, max_num_batched_tokens=7)
    seqs, aborted = [], set()

    def get_slot(seq, position):
        return seq.block_ids[position // 4], position % 4

    while len(seqs) < 60 or scheduler.running or scheduler.waiting:
        if len(seqs) < 60 and random.random() < 0.3:
            prompt = [random.randrange(2)] * random.randrange(16) + [random.randrange(2)]
            seqs.append(add_sequence(scheduler, prompt, random.randint(1, 24)))
        if seqs and random.random() < 0.03:
            seq = random.choice(seqs)
            aborted.add(seq)
            scheduler.remove(seq)
        chunks = scheduler.schedule()
        assert chunks or not (scheduler.running or scheduler.waiting)
        for chunk in chunks:
            for n in range(chunk.start, chunk.end):
                memory[get_slot(chunk.seq, n)] = chunk.seq.token_ids[: n + 1]
        for chunk in chunks:
            seq = chunk.seq
            assert all(memory[get_slot(seq, n)] == seq.token_ids[: n + 1] for n in range(chunk.end))
            scheduler.complete(
                chunk, SampledToken([random.randrange(2)]) if chunk.needs_sampling else None
            )
        mirror.apply(scheduler.pool.take_events())

    assert all(seq.num_generated == seq.request.sampling.max_tokens for seq in set(seqs) - aborted)
    assert scheduler.pool.num_free_blocks == 10
    assert len(scheduler.pool.match(mirror.snapshot()[0].hashes)) == len(mirror) > 0


def test_waiting_sequences_run_by_priority_and_then_by_arrival():
    scheduler = make_scheduler(max_num_seqs=1)
    seqs = [
        add_sequence(scheduler, [n], max_tokens=1, priority=level)
        for n, level in enumerate([0, 5, -1, 0])
    ]
    order = []
    while chunks := scheduler.schedule():
        order.append(seqs.index(chunks[0].seq))
        scheduler.complete(chunks[0], SampledToken([9]))
    assert order == [2, 0, 3, 1]


@pytest.mark.parametrize(("succeeded", "cached"), [(True, 8), (False, 0)])
def test_a_sequence_waits_for_its_load_while_the_others_run(succeeded, cached):
    def lookup_offloaded(seq, *_):
        return 8 if seq.token_ids[0] == 3 else 0

    scheduler = BatchScheduler(make_scheduler().config, lookup_offloaded)
    add_sequence(scheduler, [1, 2], max_tokens=9)
    loading = add_sequence(scheduler, [3] * 10)
    add_sequence(scheduler, [4])
    assert [run_step(scheduler) for _ in range(2)] == [[(0, 2), (0, 1)], [(2, 3), (1, 2)]]
    scheduler.finish_load(loading, succeeded=succeeded)
    assert run_step(scheduler) == [(3, 4), (2, 3), (cached, 10)]
    assert loading.cached_tokens == cached
