"""The TensorRT-LLM adapter, running in this process on the stand-in engine."""

import asyncio
import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorrt_llm

from dyn_cli.backends.trtllm import BACKEND
from dyn_cli.backends.trtllm.release import list_unsupported_fields
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.blocks import hash_blocks, root_hash
from dyn_cli.core.engine import RankLoad
from dyn_cli.core.errors import ConfigError, EngineDied, InvalidRequest, LaunchError
from dyn_cli.core.request import Request, Sampling
from dyn_cli.kvcache.events.mirror import CacheMirror
from tests.support.server import wait_until
from tests.support.trtllm import TRTLLM_FLAGS

PROMPT = list(range(100, 170))  # two blocks of 32, and a part of one
EOS = 2
NEVER_ON_STABLE = {"logprobs", "prompt_logprobs", "min_tokens", "priority"}
SAMPLER_FIELDS = {"presence_penalty", "frequency_penalty", "repetition_penalty", "min_p", "seed"}


class RunningEngine:
    """An engine with its background task, and each rank's cache as its events describe it."""

    def __init__(self, engine):
        self.engine = engine
        self.caches = [CacheMirror() for _ in range(engine.info.dp_size)]
        self.task = asyncio.create_task(engine.run(lambda n, events: self.caches[n].apply(events)))

    def stream(self, prompt=PROMPT, *, dp_rank=0, cache_salt=None, **sampling):
        sampling = Sampling(**{"max_tokens": 12, "temperature": 0} | sampling)
        return self.engine.generate(
            Request(
                id="r", token_ids=prompt, sampling=sampling, dp_rank=dp_rank, cache_salt=cache_salt
            )
        )

    async def outputs(self, *args, **fields):
        return [output async for output in self.stream(*args, **fields)]

    async def tokens(self, *args, **fields):
        return [n for output in await self.outputs(*args, **fields) for n in output.token_ids]

    async def cached(self, *args, **fields):
        return (await self.outputs(*args, max_tokens=1, **fields))[0].cached_tokens

    async def wait_until_cached(self, hashes, dp_rank=0):
        tiers = self.caches[dp_rank].snapshot
        await until(lambda: {held for tier in tiers() for held in tier.hashes} == set(hashes))


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def blocks(prompt, salt=None):
    return hash_blocks(prompt, 32, root_hash(salt))


@pytest.fixture
async def start(card, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    started = []

    def start(*args):
        started.append(
            RunningEngine(BACKEND.start(EngineLaunch(args, card, Path(), lambda _: None)))
        )
        return started[-1]

    yield start
    for running in started:
        running.task.cancel()
        await asyncio.gather(running.task, return_exceptions=True)
        running.engine.close()


async def test_info_is_what_the_engine_runs_with(start):
    cache = ("--set", "kv_cache_config={tokens_per_block: 64, max_tokens: 1024}")
    info = start(*TRTLLM_FLAGS, *cache).engine.info
    assert (info.dp_size, info.block_size, info.blocks_per_rank) == (2, 64, 16)
    assert (info.context_length, info.vocab_size, info.refusals) == (1024, 49152, {})
    assert start("--tp_size", "2").engine.info.dp_size == 1


async def test_settings_that_only_the_engine_can_check_are_config_errors(start):
    with pytest.raises(ConfigError, match="must divide"):
        start("--ep_size", "3")


async def test_the_users_modules_are_imported(start, tmp_path):
    (tmp_path / "__init__.py").write_text("raise ImportError('a fault of mine')")
    with pytest.raises(ConfigError, match="a fault of mine"):
        start("--custom_module_dirs", str(tmp_path))


async def test_the_stop_token_comes_with_its_logprob_in_any_chunking(start):
    responses = []
    for interval in ("1", "7"):
        running = start("--stream_interval", interval)
        outputs = await running.outputs(max_tokens=70, stop_token_ids=(EOS,), logprobs=0)
        responses.append([entry for output in outputs for entry in output.logprobs])
        assert [e.token_id for e in responses[-1]] == [n for o in outputs for n in o.token_ids]
    assert responses[0] == responses[1]
    assert EOS in [entry.token_id for entry in responses[0]]


async def test_only_requests_with_the_same_seed_sample_the_same_tokens(start):
    running = start()

    async def draw(seed):
        return await running.tokens(temperature=1, max_tokens=20, seed=seed)

    assert await draw(None) != await draw(None)
    assert await draw(0) == await draw(0) != await draw(-1) == await draw(-1)


async def test_presence_and_frequency_penalties_do_not_count_the_prompt(start):
    running = start()
    prompt = PROMPT + await running.tokens()
    (likeliest,) = await running.tokens(prompt, max_tokens=1)
    assert likeliest in prompt
    penalised = {"max_tokens": 1, "presence_penalty": 2, "frequency_penalty": 2}
    assert await running.tokens(prompt, **penalised) == [likeliest]
    assert await running.tokens(prompt, max_tokens=1, repetition_penalty=100) != [likeliest]


@pytest.mark.parametrize("flags", [(), ("--skip_tokenizer_init",)])
async def test_min_tokens_suppresses_the_end_token_even_against_a_bias(start, flags):
    tokens = await start(*flags).tokens(max_tokens=6, min_tokens=5, logit_bias={EOS: 100})
    assert tokens.index(EOS) == 5


async def test_only_allowed_tokens_are_generated(start):
    tokens = await start().tokens(allowed_token_ids=(700, 800), logit_bias={EOS: 100})
    assert len(tokens) == 12
    assert set(tokens) <= {700, 800}


async def test_prompt_logprobs_are_whole_although_the_prompt_is_cached(start):
    running = start()
    generated = await running.outputs(logprobs=2)
    response = [entry for output in generated for entry in output.logprobs]
    prompt = PROMPT + [entry.token_id for entry in response]
    first, second = await running.outputs(prompt, max_tokens=2, prompt_logprobs=2)
    assert [entry.token_id for entry in first.prompt_logprobs] == prompt[1:]
    assert first.prompt_logprobs[-len(response) :] == response
    assert second.prompt_logprobs is None


async def test_the_lowest_priority_goes_first(start):
    running, order = start(*TRTLLM_FLAGS, "--max_batch_size", "1"), []

    async def ask(priority):
        await running.tokens(priority=priority)
        order.append(priority)

    async with (
        asyncio.TaskGroup() as tasks,
        contextlib.aclosing(running.stream(max_tokens=8000)) as blocker,
    ):
        await anext(blocker)
        for priority in (2**31 - 1, 1, 0, -1, 1 - 2**31):
            tasks.create_task(ask(priority))
        await until(lambda: running.engine.load() == [RankLoad(1, 5), RankLoad()])
    assert order == [1 - 2**31, -1, 0, 1, 2**31 - 1]


async def test_priority_is_rejected_where_the_engine_would_ignore_it(start):
    assert "waiting_queue_policy=priority" in start().engine.info.refusals["priority"]


@pytest.mark.parametrize(
    ("version", "is_limited"),
    [
        ("1.2.1", True),
        ("1.3.0rc9", True),
        ("1.3.0rc23.post1", True),
        ("unknown", True),
        ("1.3.0rc29", False),
        ("1.3.0", False),
        ("1.4.0rc0", False),
        ("1.10.0+cu13", False),
    ],
)
async def test_releases_before_1_3_0rc29_are_limited(start, monkeypatch, version, is_limited):
    monkeypatch.setattr(tensorrt_llm, "__version__", version)
    assert ("seed" in start().engine.info.refusals) == is_limited


@pytest.mark.usefixtures("stable_release")
async def test_the_stable_release_serves_and_rejects_what_it_would_get_wrong(start):
    running = start()
    refusals = running.engine.info.refusals
    assert refusals.keys() == NEVER_ON_STABLE | SAMPLER_FIELDS | {"cache_salt"}
    assert refusals["seed"] == (
        "TensorRT-LLM 1.2.1 ignores seed in its default sampler. Install TensorRT-LLM 1.3.0rc29 "
        "or later, or start dyn with `--set sampler_type=TRTLLMSampler`."
    )
    assert len(await running.tokens()) == 12
    await running.wait_until_cached(blocks(PROMPT))


@pytest.mark.usefixtures("stable_release")
async def test_the_settings_that_the_stable_releases_errors_suggest_enable_those_fields(start):
    flags = ("--set", "sampler_type=TRTLLMSampler", "kv_cache_config.enable_block_reuse=false")
    assert start(*flags).engine.info.refusals.keys() == NEVER_ON_STABLE


@pytest.mark.usefixtures("stable_release")
async def test_speculative_decoding_on_the_stable_release_has_no_request_counts_or_sampler_choice(
    start,
):
    ngram = "speculative_config={decoding_type: NGram, max_draft_len: 3}"
    info = start("--set", "sampler_type=TRTLLMSampler", ngram).engine.info
    assert not info.reports_speculation
    assert "sampler_type" not in info.refusals["min_p"]


@pytest.mark.usefixtures("stable_release")
async def test_each_rank_of_the_stable_release_shows_its_own_load(start, monkeypatch):
    monkeypatch.setattr(tensorrt_llm.LLM, "get_stats", lambda *_, **__: [{"numActiveRequests": 1}])
    running = start(*TRTLLM_FLAGS)
    async with contextlib.aclosing(running.stream(max_tokens=8000, dp_rank=1)) as outputs:
        await anext(outputs)
        assert running.engine.load() == [RankLoad(), RankLoad(running=1)]


def test_priority_is_rejected_by_a_release_without_a_priority_queue():
    llm_args = SimpleNamespace(scheduler_config=SimpleNamespace())
    assert "has no priority queue. Install" in list_unsupported_fields(llm_args)["priority"]


@pytest.mark.parametrize("flags", [(), ("--no-enable-iter-perf-stats",)])
async def test_closing_a_stream_aborts_it(start, flags):
    running = start("--max_batch_size", "1", "--max_seq_len", "65536", *flags)
    async with contextlib.aclosing(running.stream(max_tokens=60_000)) as outputs:
        await anext(outputs)
        await until(lambda: running.engine.load() == [RankLoad(running=1)])
    await until(lambda: running.engine.load() == [RankLoad()])
    async with asyncio.timeout(60):
        assert await running.tokens()  # the batch's only slot is free again


async def test_requests_that_the_engine_rejects_are_invalid_requests(start):
    running = start("--max_num_tokens", "64")
    with pytest.raises(InvalidRequest, match="--enable_chunked_prefill"):  # at the call
        await running.tokens()
    with pytest.raises(InvalidRequest, match="cache_salt is longer"):  # while iterating
        await running.tokens([5], cache_salt="s" * 300)
    assert await running.tokens([5])


@pytest.mark.parametrize("busy", [False, True])
async def test_the_engines_death_is_noticed(start, tmp_path, monkeypatch, busy):
    monkeypatch.setenv("TRTLLM_STAND_IN_CRASH_FILE", str(crash := tmp_path / "crash"))
    running = start()
    outputs = running.stream(max_tokens=8000)
    if busy:
        await anext(outputs)
    crash.touch()
    with pytest.raises(LaunchError, match="died"):
        await running.task
    with pytest.raises(EngineDied):
        _ = [output async for output in outputs]


async def test_events_keep_ranks_and_salts_apart(start):
    running = start(*TRTLLM_FLAGS)
    assert await running.cached(dp_rank=1) == 0
    assert await running.cached(dp_rank=1, cache_salt="a") == 0
    assert await running.cached(dp_rank=0, cache_salt="b") == 0
    await running.wait_until_cached(blocks(PROMPT) + blocks(PROMPT, "a"), dp_rank=1)
    await running.wait_until_cached(blocks(PROMPT, "b"), dp_rank=0)
    assert await running.cached(dp_rank=1) == len(PROMPT) - 1


@pytest.mark.parametrize(
    "cache",
    [
        "{max_tokens: 192}",
        "{max_tokens: 192, max_attention_window: [32, 192]}",
        "{max_tokens: 96, host_cache_size: 98304}",
    ],
)
async def test_events_follow_eviction(start, cache):
    # Each prompt takes three of the cache's six blocks.
    running = start("--set", f"kv_cache_config={cache}")
    first, second, third = ([n, *PROMPT] for n in (10, 11, 12))
    for prompt in (first, second, third):
        await running.cached(prompt)
    await running.wait_until_cached(blocks(second) + blocks(third))
    assert (await running.cached(second), await running.cached(first)) == (len(PROMPT), 0)


async def test_an_empty_cache_section_keeps_the_events(start):
    running = start("--set", "kv_cache_config=null")
    assert await running.cached() == 0
    await running.wait_until_cached(blocks(PROMPT))


async def test_block_reuse_can_be_turned_off(start):
    running = start("--set", "kv_cache_config.enable_block_reuse=false")
    assert (await running.cached(), await running.cached()) == (0, 0)


async def test_a_requests_draft_counts_add_up_to_the_engines(start):
    running = start("--set", "speculative_config={decoding_type: NGram, max_draft_len: 3}")
    outputs = await running.outputs(max_tokens=30)
    counts = outputs[-1].speculation
    assert running.engine.info.reports_speculation
    assert (counts.drafts, counts.drafted_tokens) == (len(outputs) - 1, 3 * (len(outputs) - 1))
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    await until(lambda: running.engine.load() == [RankLoad(speculation=counts)])
