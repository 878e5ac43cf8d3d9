"""The transformers engine on tiny random models, compared with transformers' own `generate`."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from random import Random

import pytest
import torch
from msgspec.structs import replace

from dyn_cli.backends.transformers import BACKEND
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.request import Request, Sampling
from tests.support.models import read_card
from tests.support.tiny_models import greedy, make_tiny_model

pytestmark = pytest.mark.slow

PROMPTS = [
    Random(n).choices(range(3, 128), k=length) for n, length in enumerate([1, 5, 17, 40, 33])
]
SMALL_BATCHES = ("--block-size", "4", "--max-num-batched-tokens", "16")


@asynccontextmanager
async def run_engine(directory, *args):
    launch = EngineLaunch(
        ["--model", str(directory), *args], read_card(directory), directory, lambda _: None
    )
    engine = BACKEND.start(launch)
    task = asyncio.create_task(engine.run(lambda *_: None))
    try:
        yield engine
    finally:
        task.cancel()
        await asyncio.wait([task])
        engine.close()


def make_request(prompt, max_tokens=12, temperature=0, **sampling):
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, **sampling)
    return Request(id="r", token_ids=prompt, sampling=sampling)


async def generate_tokens(engine, *args, **sampling):
    async with asyncio.timeout(60):
        outputs = engine.generate(make_request(*args, **sampling))
        return [token async for output in outputs for token in output.token_ids]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    return directory, make_tiny_model(directory)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("phi3", {}),
        ("mistral", {"sliding_window": 6}),
        ("mixtral", {"num_local_experts": 2}),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5}),
        ("gemma3_text", {"sliding_window": 6}),
        ("gpt_oss", {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
async def test_batched_chunked_greedy_output_equals_generate(tmp_path, model_type, changes):
    model = make_tiny_model(tmp_path, model_type, tie_word_embeddings=False, **changes)
    expected = [greedy(model, prompt, 12) for prompt in PROMPTS]
    async with run_engine(tmp_path, *SMALL_BATCHES) as engine:
        for _cold_then_cached in range(2):
            assert await asyncio.gather(*(generate_tokens(engine, p) for p in PROMPTS)) == expected


async def test_a_cache_too_small_for_the_batch_changes_no_output(llama):
    directory, model = llama
    async with run_engine(directory, *SMALL_BATCHES, "--num-blocks", "20") as engine:
        assert engine.info.context_length == 80
        outputs = await asyncio.gather(*(generate_tokens(engine, prompt, 40) for prompt in PROMPTS))
    assert outputs == [greedy(model, prompt, 40) for prompt in PROMPTS]


async def test_requests_join_and_leave_while_another_runs(llama):
    directory, model = llama
    async with run_engine(directory, *SMALL_BATCHES) as engine:
        async with aclosing(engine.generate(make_request(PROMPTS[0], 250))) as long:
            await anext(long)
            assert await generate_tokens(engine, PROMPTS[3], 3) == greedy(model, PROMPTS[3], 3)
            assert engine.load()[0].running == 1
        await generate_tokens(engine, PROMPTS[1], 2)
        assert engine.load()[0].running == 0


async def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(llama):
    async with run_engine(llama[0]) as engine:

        def seeded(seed):
            return generate_tokens(engine, PROMPTS[2], temperature=1.5, seed=seed)

        alone = await seeded(0)
        batch = await asyncio.gather(seeded(1), seeded(0), generate_tokens(engine, PROMPTS[2]))
    assert batch[1] == alone != batch[0]
    assert batch[2] == greedy(llama[1], PROMPTS[2], 12)


async def test_a_migrated_sequence_keeps_its_seed_and_its_penalties(llama):
    request = make_request(PROMPTS[2], temperature=1.5, seed=3, frequency_penalty=2)
    async with run_engine(llama[0]) as engine:
        whole = [n async for output in engine.generate(request) for n in output.token_ids]
        outputs = engine.generate(replace(request, generated=whole[:5]))
        assert [n async for output in outputs for n in output.token_ids] == whole[5:]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--max-model-len", "257"], "context is 256 tokens"),
        (["--max-model-len", "200", "--num-blocks", "2"], "holds only 32 tokens"),
    ],
)
async def test_a_context_length_that_cannot_work_is_rejected(llama, args, message):
    with pytest.raises(ConfigError, match=message):
        async with run_engine(llama[0], *args):
            pass


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("lfm2", {"layer_types": ["conv", "full_attention"]}), ("bloom", {})],
)
async def test_models_that_paged_attention_would_get_wrong_are_rejected(
    tmp_path, model_type, changes
):
    make_tiny_model(tmp_path, model_type, **changes)
    with pytest.raises(ConfigError, match=f"cannot serve {model_type} models"):
        async with run_engine(tmp_path):
            pass


async def test_logprobs_match_the_model_through_chunking_caching_and_preemption(llama):
    directory, model = llama
    sampling = {"logprobs": 2, "prompt_logprobs": 1, "temperature": 0.7, "repetition_penalty": 1.5}

    async def check(prompt):
        outputs = [output async for output in engine.generate(make_request(prompt, **sampling))]
        scored = outputs[0].prompt_logprobs + [entry for o in outputs for entry in o.logprobs]
        token_ids = prompt + [token for output in outputs for token in output.token_ids]
        expected = model(torch.tensor([token_ids])).logits[0, :-1].log_softmax(-1).detach()
        assert [entry.token_id for entry in scored] == token_ids[1:]
        for entry, row in zip(scored, expected, strict=True):
            assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-3)
            assert entry.top[0][0] == row.argmax()

    async with run_engine(directory, *SMALL_BATCHES, "--num-blocks", "16") as engine:
        for _cold_then_cached in range(2):
            await asyncio.gather(*map(check, PROMPTS))
