"""The sim engine in this process: structured output, scripted replies and migrated sequences."""

import asyncio
import json

import jsonschema
import pytest
from msgspec.structs import replace

from dyn_cli.backends.common.grammars import build_grammar_vocabulary
from dyn_cli.backends.sim import BACKEND
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import InvalidRequest, MigrationFailed
from dyn_cli.core.grammar import Grammar
from dyn_cli.core.request import Request, Sampling
from dyn_cli.grammar.libraries import compile_grammar, load_library
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from tests.support.constraints import PERSON
from tests.support.grammars import make_json_constraint

# The tests share one engine, whose asyncio objects belong to one event loop.
pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def engine(card, tmp_path_factory):
    scratch_dir = tmp_path_factory.mktemp("sim")
    return BACKEND.start(EngineLaunch(["--step-ms", "0"], card, scratch_dir, lambda _: None))


@pytest.fixture(scope="module")
def json_request(card, engine):
    vocabulary = build_grammar_vocabulary(card, engine.info.vocab_size)
    source = compile_grammar(
        load_library("llguidance", vocabulary), make_json_constraint(PERSON), vocabulary
    )
    sampling = Sampling(max_tokens=500, stop_token_ids=tuple(card.eos_token_ids))
    return Request(
        id="r", token_ids=[5, 6], sampling=sampling, grammar=Grammar("llguidance", source)
    )


async def generate(engine, request):
    """Run the engine for one request, and return the generated tokens."""
    task = asyncio.create_task(engine.run(lambda *_: None))
    try:
        return [token async for output in engine.generate(request) for token in output.token_ids]
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_structured_output_matches_its_schema(card, engine, json_request):
    token_ids = await generate(engine, json_request)
    jsonschema.validate(json.loads(load_tokenizer(card).decode(token_ids)), PERSON)


@pytest.mark.parametrize("has_grammar", [False, True])
async def test_a_migrated_sequence_continues_the_same_reply(engine, json_request, has_grammar):
    request = json_request if has_grammar else replace(json_request, grammar=None)
    whole = await generate(engine, request)
    assert await generate(engine, replace(request, generated=whole[:5])) == whole[5:]


async def test_structured_output_that_another_engine_began_cannot_migrate(engine, json_request):
    with pytest.raises(MigrationFailed):
        await generate(engine, replace(json_request, generated=[1000]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reply": "[]"}, "the grammar rejects its token 1"),
        ({"reply": "{"}, "it ends too soon"),
        ({"replies": "{"}, "unknown field `replies`"),
    ],
)
async def test_invalid_sim_options_are_rejected(engine, json_request, options, message):
    with pytest.raises(InvalidRequest, match=message):
        await generate(engine, replace(json_request, backend_options=json.dumps(options).encode()))
