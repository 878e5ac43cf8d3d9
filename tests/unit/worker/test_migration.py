from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import MigrationFailed
from dyn_cli.core.request import (
    ChatContext,
    Decoding,
    Delta,
    Request,
    Sampling,
    ToolCallDelta,
    join_deltas,
)
from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.processing.parsers.writing import write_example
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from dyn_cli.worker.migration import ResumedOutputStream, build_resumed_request
from tests.support.chats import WEATHER, hermes
from tests.support.parsing import get_harness

REQUEST = Request(
    id="r",
    token_ids=[5],
    sampling=Sampling(max_tokens=999, min_tokens=3, seed=1, prompt_logprobs=0),
    decoding=Decoding(stop=("STOP HERE",)),
    chat=ChatContext(tools=[WEATHER]),
)


def run_to_end(stream, token_ids):
    """Push the tokens one at a time, then finish the sequence, and return each step's deltas."""
    steps = []
    for token_id in token_ids:
        steps.append(stream.push_ordered([token_id], None))
        if steps[-1][-1].finish:
            return steps
    return [*steps, stream.push_ordered([], "stop")]


def join_steps(steps):
    return join_deltas([delta for step in steps for delta in step])


@pytest.mark.parametrize(
    "tool_format", formats.TOOL_FORMATS[:4], ids=lambda tool_format: tool_format.names[0]
)
def test_a_sequence_can_migrate_after_any_token(card, tool_format):
    postprocessor = default_postprocessor(
        replace(card, tool_parser=tool_format.names[0], reasoning_parser="qwen3")
    )
    call = write_example(tool_format.variants[0]).replace("Oslo", "雪🦊")
    text = f"<think>雪?</think>STOP HE🦊{call} STOP HERE not"
    token_ids = load_tokenizer(card).encode(text).ids
    steps = run_to_end(postprocessor.begin(REQUEST), token_ids)
    assert join_steps(steps).tool_calls
    for cut in range(1, len(steps)):
        resumed = ResumedOutputStream(postprocessor.begin(REQUEST), join_steps(steps[:cut]))
        assert run_to_end(resumed, token_ids[cut:]) == steps[cut:]


class LaggingStream(OutputStream):
    """Treats each token id as a character, and holds back the last `lag` characters."""

    def __init__(self, lag=0):
        self._lag, self._held = lag, ""

    def push_ordered(self, token_ids, finish):
        text = self._held + "".join(map(chr, token_ids))
        cut = len(text) if finish else max(0, len(text) - self._lag)
        self._held = text[cut:]
        return [Delta(token_ids, text[:cut], finish)]


@given(st.integers(0, 5), st.integers(0, 5), st.integers(1, 9))
def test_the_two_postprocessors_may_hold_back_different_amounts(first_lag, second_lag, cut):
    token_ids = Random(cut).choices(range(97, 123), k=10)
    emitted = LaggingStream(first_lag).push(token_ids[:cut], None)
    rest = run_to_end(ResumedOutputStream(LaggingStream(second_lag), emitted), token_ids[cut:])
    assert join_steps([[emitted], *rest]) == LaggingStream().push(token_ids, "stop")


def test_unsent_text_of_the_replay_arrives_in_the_delta_that_has_the_next_token():
    resumed = ResumedOutputStream(LaggingStream(), Delta([97, 98], "a"))
    assert resumed.push_ordered([99], None) == [Delta([99], "bc")]


def test_unsent_output_of_the_replay_keeps_its_order_and_counts_no_token_again():
    harness = get_harness("hermes", "qwen3")
    replayed = harness.encode(f"<think>Hm.</think>Wait.{hermes('get_time')}")
    resumed = ResumedOutputStream(harness.begin(), Delta(replayed, "Wa", reasoning="Hm."))
    rest = harness.encode("Done.")
    assert resumed.push_ordered(rest, "stop") == [
        Delta([], "it."),
        Delta([], tool_calls=[ToolCallDelta(0, "get_time", "{}")]),
        Delta(rest, "Done.", "tool_calls"),
    ]


@pytest.mark.parametrize(
    "emitted",
    [Delta([97], "b"), Delta([97], "abc"), Delta([97], "a", tool_calls=[ToolCallDelta(0, "f")])],
)
def test_a_replay_that_differs_is_an_error(emitted):
    with pytest.raises(MigrationFailed):
        run_to_end(ResumedOutputStream(LaggingStream(), emitted), [98])


def test_an_engine_that_cannot_resume_gets_the_generated_tokens_as_prompt():
    engine = EngineInfo(backend="b", version="1", context_length=9999, vocab_size=9)
    rest = build_resumed_request(REQUEST, [6, 7], engine)
    assert (rest.token_ids, rest.generated) == ([5, 6, 7], [])
    assert rest.sampling == Sampling(max_tokens=997, min_tokens=1, seed=rest.sampling.seed)
    assert rest.sampling.seed not in (None, 1)
