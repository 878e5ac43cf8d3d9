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
from dyn_cli.processing.parsers.parts import OutputStream
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from dyn_cli.worker.migration import ResumedOutputStream, build_resumed_request
from tests.support.chats import WEATHER

REQUEST = Request(
    id="r",
    token_ids=[5],
    sampling=Sampling(max_tokens=999, min_tokens=3, seed=1, prompt_logprobs=0),
    decoding=Decoding(stop=("STOP HERE",)),
    chat=ChatContext(tools=[WEATHER]),
)


def to_the_end(answer, token_ids):
    deltas = []
    for token_id in token_ids:
        deltas.append(answer.push([token_id], None))
        if deltas[-1].finish:
            return deltas
    return [*deltas, answer.push([], "stop")]


@pytest.mark.parametrize("fmt", formats.TOOL_FORMATS[:4], ids=lambda fmt: fmt.names[0])
def test_an_answer_can_move_after_any_token(card, fmt):
    postprocessor = default_postprocessor(
        replace(card, tool_parser=fmt.names[0], reasoning_parser="qwen3")
    )
    text = f"<think>雪?</think>STOP HE🦊{fmt.example.replace('Oslo', '雪🦊')} STOP HERE not"
    token_ids = load_tokenizer(card).encode(text).ids
    whole = to_the_end(postprocessor.begin(REQUEST), token_ids)
    assert join_deltas(whole).tool_calls
    for cut in range(1, len(whole)):
        resumed = ResumedOutputStream(postprocessor.begin(REQUEST), join_deltas(whole[:cut]))
        assert to_the_end(resumed, token_ids[cut:]) == whole[cut:]


class Letters(OutputStream):
    """Holds back the last `lag` of them."""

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
    sent = Letters(first_lag).push(token_ids[:cut], None)
    rest = to_the_end(ResumedOutputStream(Letters(second_lag), sent), token_ids[cut:])
    assert join_deltas([sent, *rest]) == Letters().push(token_ids, "stop")


@pytest.mark.parametrize(
    "sent",
    [Delta([97], "b"), Delta([97], "abc"), Delta([97], "a", tool_calls=[ToolCallDelta(0, "f")])],
)
def test_a_replay_that_differs_is_an_error(sent):
    with pytest.raises(MigrationFailed):
        to_the_end(ResumedOutputStream(Letters(), sent), [98])


def test_for_other_engines_the_answer_becomes_prompt():
    engine = EngineInfo(backend="b", version="1", context_length=9999, vocab_size=9)
    rest = build_resumed_request(REQUEST, [6, 7], engine)
    assert (rest.token_ids, rest.generated) == ([5, 6, 7], [])
    assert rest.sampling == Sampling(max_tokens=997, min_tokens=1, seed=rest.sampling.seed)
    assert rest.sampling.seed not in (None, 1)
