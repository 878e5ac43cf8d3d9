"""The llamacpp engine on tiny random models, compared with transformers on the same weights."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from functools import cache
from pathlib import Path
from random import Random

import pytest
import torch
from msgspec.structs import replace

from dyn_cli.backends.llamacpp import BACKEND
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.request import Request, Sampling
from tests.support.gguf_models import convert_to_gguf, read_gguf_card
from tests.support.in_process import start_engine
from tests.support.tiny_models import greedy, make_tiny_model

pytestmark = pytest.mark.slow

PROMPTS = [
    Random(n).choices(range(3, 128), k=length) for n, length in enumerate([1, 5, 17, 40, 33])
]
SMALL_BATCHES = ("--block-size", "4", "--max-num-batched-tokens", "16")
EXACT = ("--kv-cache-dtype", "f32")  # so that only rounding differs
LAYOUTS = {
    "full": {"model_type": "llama"},
    "window": {
        "model_type": "gemma3_text",
        "sliding_window": 6,
        "num_hidden_layers": 6,  # llama.cpp gives every sixth layer full attention
        "query_pre_attn_scalar": 8,
    },
    "recurrent": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
    },
}


@pytest.fixture(scope="module")
def make_model(tmp_path_factory):
    """A function that returns the card of a layout's GGUF file, and the same model in torch."""

    @cache
    def make(layout="full"):
        directory = tmp_path_factory.mktemp(layout)
        model = make_tiny_model(
            directory, vocab_size=300, tie_word_embeddings=False, **LAYOUTS[layout]
        )
        return read_gguf_card(convert_to_gguf(directory, directory / "tiny.gguf")), model

    return make


@asynccontextmanager
async def run_engine(card, *args):
    engine = start_engine(card, "--threads", 1, *args, start=BACKEND.start)
    try:
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run(lambda *_: None))
            yield engine
            running.cancel()
    finally:
        engine.close()


def make_request(prompt, max_tokens=12, temperature=0, **sampling):
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, **sampling)
    return Request(id="r", token_ids=prompt, sampling=sampling)


async def generate_tokens(engine, *args, **sampling):
    outputs = engine.generate(make_request(*args, **sampling))
    return [token async for output in outputs for token in output.token_ids]


async def check_logprobs(engine, model, prompt, max_tokens, tolerance=0.02, **sampling):
    """Compare each logprob with transformers', and return the tokens and the cached count."""
    request = make_request(prompt, max_tokens, logprobs=1, **sampling)
    outputs = [output async for output in engine.generate(request)]
    scored = [*(outputs[0].prompt_logprobs or ()), *(e for o in outputs for e in o.logprobs)]
    token_ids = prompt + [token for output in outputs for token in output.token_ids]
    with torch.no_grad():
        rows = model(torch.tensor([token_ids])).logits[0, -len(scored) - 1 : -1].log_softmax(-1)
    assert [entry.token_id for entry in scored] == token_ids[-len(scored) :]
    expected = [float(row[entry.token_id]) for entry, row in zip(scored, rows, strict=True)]
    assert [entry.logprob for entry in scored] == pytest.approx(expected, abs=tolerance)
    return token_ids, outputs[0].cached_tokens


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_batched_chunked_greedy_output_equals_generate(make_model, layout):
    card, model = make_model(layout)
    expected = [greedy(model, prompt, 12) for prompt in PROMPTS]
    async with run_engine(card, *SMALL_BATCHES, *EXACT) as engine:
        assert engine.info.prefix_caching == (layout != "recurrent")
        for _cold_then_cached in range(2):
            assert await asyncio.gather(*(generate_tokens(engine, p) for p in PROMPTS)) == expected


async def test_a_sliding_window_below_the_block_size_works_without_a_prefix_cache(make_model):
    card, model = make_model("window")
    async with run_engine(card, *EXACT, "--no-enable-prefix-caching") as engine:
        await asyncio.gather(*(check_logprobs(engine, model, prompt, 40) for prompt in PROMPTS))


@pytest.mark.parametrize("layout", ["full", "window"])
async def test_tokens_that_a_running_sequence_has_just_decoded_can_be_shared(make_model, layout):
    card, model = make_model(layout)

    async def branch_off(prompt):
        token_ids, branches = list(prompt), []
        async with asyncio.TaskGroup() as tasks:
            async for output in engine.generate(make_request(prompt, 30)):
                token_ids += output.token_ids
                branches.append(
                    tasks.create_task(check_logprobs(engine, model, [*token_ids, 3], 6))
                )
        assert token_ids == prompt + greedy(model, prompt, 30)
        assert branches[-1].result()[1] >= len(token_ids) - 4

    async with run_engine(card, *SMALL_BATCHES, *EXACT) as engine:
        await asyncio.gather(*map(branch_off, PROMPTS[1:3]))


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_logprobs_stay_right_while_prefixes_are_shared_evicted_and_preempted(
    make_model, layout
):
    """Clients branch off earlier conversations, and together need more than the whole cache."""
    card, model = make_model(layout)
    random, histories, hits = Random(0), [PROMPTS[3]], []

    async def converse():
        for _ in range(6):
            earlier = random.choice(histories[-6:])
            prompt = earlier[: random.randint(20, 90)] + random.choices(range(3, 128), k=3)
            token_ids, num_cached = await check_logprobs(
                engine, model, prompt, random.randint(1, 40), temperature=1, seed=len(hits)
            )
            histories.append(token_ids)
            hits.append(num_cached)

    # These blocks have exactly 256 tokens, so llama.cpp's padding leaves no spare cell.
    flags = (*SMALL_BATCHES, *EXACT, "--num-blocks", "64", "--max-num-seqs", "6")
    async with run_engine(card, *flags) as engine:
        await asyncio.gather(*(converse() for _ in range(8)))
    assert (sum(hits) > 500) if engine.info.prefix_caching else not any(hits)


async def test_prompt_logprobs_match_the_model_whether_or_not_the_prompt_is_cached(make_model):
    card, model = make_model()
    async with run_engine(card, *SMALL_BATCHES, *EXACT, "--num-blocks", "16") as engine:
        for _cold_then_cached in range(2):
            await asyncio.gather(
                *(check_logprobs(engine, model, p, 12, prompt_logprobs=1) for p in PROMPTS)
            )


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [((), 0.1), (("--flash-attn", "off"), 0.1), (("--kv-cache-dtype", "q8_0"), 0.5)],
)
async def test_each_layout_of_the_cache_restores_a_prefix(tmp_path, flags, tolerance):
    sizes = {"hidden_size": 64, "head_dim": 32, "initializer_range": 0.2}  # q8_0 packs 32 values
    model = make_tiny_model(tmp_path, vocab_size=300, **sizes)
    card = read_gguf_card(convert_to_gguf(tmp_path, tmp_path / "tiny.gguf"))
    async with run_engine(card, *flags) as engine:
        runs = [await check_logprobs(engine, model, PROMPTS[3], 8, tolerance) for _ in range(2)]
    assert [num_cached for _, num_cached in runs] == [0, 32]


async def test_an_aborted_request_gives_its_sequence_id_to_the_next(make_model):
    card, model = make_model()
    async with run_engine(card, *SMALL_BATCHES, *EXACT, "--max-num-seqs", "1") as engine:
        async with aclosing(engine.generate(make_request(PROMPTS[0], 250))) as aborted:
            await anext(aborted)
        assert await generate_tokens(engine, PROMPTS[3]) == greedy(model, PROMPTS[3], 12)


async def test_a_seeded_sequence_is_the_same_alone_in_a_batch_and_after_a_migration(make_model):
    sampling = {"temperature": 1.5, "frequency_penalty": 2}
    async with run_engine(make_model()[0], *EXACT) as engine:
        alone = await generate_tokens(engine, PROMPTS[2], seed=0, **sampling)
        batch = await asyncio.gather(
            *(generate_tokens(engine, PROMPTS[2], seed=seed, **sampling) for seed in (1, 0))
        )
        migrated = replace(make_request(PROMPTS[2], seed=0, **sampling), generated=alone[:5])
        rest = [n async for output in engine.generate(migrated) for n in output.token_ids]
    assert batch[1] == alone != batch[0]
    assert rest == alone[5:]


@pytest.mark.parametrize(
    ("layout", "args", "message"),
    [
        ("full", ["--max-model-len", "257"], "context is 256 tokens"),
        ("full", ["--max-model-len", "200", "--num-blocks", "2"], "holds only 32 tokens"),
        ("full", ["--kv-cache-dtype", "q8_0"], "remove --kv-cache-dtype"),
        ("window", [], "sliding window has only 6 tokens. Lower --block-size"),
    ],
)
def test_settings_that_cannot_work_are_rejected(make_model, layout, args, message):
    with pytest.raises(ConfigError, match=message):
        start_engine(make_model(layout)[0], *args, start=BACKEND.start)


def test_a_file_whose_weights_are_cut_short_is_rejected(make_model, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(Path(make_model()[0].gguf.path).read_bytes()[:-1000])
    with pytest.raises(ConfigError, match=r"not within the file bounds.*download it again"):
        start_engine(read_gguf_card(tmp_path / "cut.gguf"), start=BACKEND.start)
