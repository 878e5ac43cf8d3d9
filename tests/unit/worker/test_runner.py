"""One sequence through `RequestRunner`, with an engine that replays scripted steps."""

import logging

import pytest
from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import (
    ChatContext,
    Delta,
    EngineOutput,
    Logprob,
    Request,
    Sampling,
    ToolCallDelta,
)
from dyn_cli.ipc.link import GenerateRequest
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.worker import output_log, runner
from dyn_cli.worker.handles import EngineHandle, PostprocessorHandle
from dyn_cli.worker.speculation import SpeculationStats
from dyn_cli.worker.vocabulary import LazyVocabulary
from tests.support.chats import CLOCK, hermes
from tests.support.parsing import get_harness

PROMPT, CACHED_TOKENS = [5, 6, 7], 2
CALL = ToolCallDelta(0, "get_time", "{}")


class ScriptedEngine:
    info = EngineInfo(backend="b", version="1", context_length=999, vocab_size=49152)
    run = load = close = None

    def __init__(self, steps, finish):
        self._steps, self._finish = steps, finish

    async def generate(self, request):
        for n, token_ids in enumerate(self._steps, 1):
            yield EngineOutput(
                token_ids,
                finish=self._finish if n == len(self._steps) else None,
                cached_tokens=CACHED_TOKENS,
                logprobs=[Logprob(token_id, -1.0) for token_id in token_ids],
                prompt_logprobs=[Logprob(token_id, -2.0) for token_id in PROMPT[1:]],
            )


@pytest.fixture(scope="module")
def run_sequence(card):
    postprocessor = PostprocessorHandle(default_postprocessor(replace(card, tool_parser="hermes")))

    async def run(steps, *, finish="stop", emitted=None, logs=False, max_tokens=99, **sampling):
        """Return the outputs that the worker would send for these engine steps."""
        request_runner = runner.RequestRunner(
            card=card,
            engine=EngineHandle(ScriptedEngine(steps, finish)),
            postprocessor=postprocessor,
            structured_outputs=None,
            grammars=None,
            vocabulary=LazyVocabulary(card),
            speculation=SpeculationStats(logs=False),
            log_outputs=logs,
            log_deltas=logs,
        )
        request = Request(
            id="r",
            token_ids=PROMPT,
            sampling=Sampling(max_tokens=max_tokens, **sampling),
            chat=ChatContext(tools=[CLOCK]),
        )
        outputs = []
        await request_runner.run(GenerateRequest(1, request, emitted=emitted), outputs.append, None)
        return outputs

    return run


@pytest.fixture(scope="module")
def call_then_text():
    return get_harness().encode(hermes("get_time") + "Done.")


async def test_a_step_that_ends_a_call_and_begins_text_is_two_outputs(run_sequence, call_then_text):
    outputs = await run_sequence([call_then_text])
    assert [output.delta for output in outputs] == [
        Delta([], tool_calls=[CALL]),
        Delta(call_then_text, "Done.", "tool_calls"),
    ]
    assert [output.cached_tokens for output in outputs] == [CACHED_TOKENS] * 2


async def test_a_split_step_reports_each_logprob_once(run_sequence, call_then_text):
    call, text, later = await run_sequence([call_then_text, [500]], logprobs=0, prompt_logprobs=0)
    assert call.logprobs is None
    assert [entry.token_id for entry in text.logprobs.tokens] == call_then_text
    assert [entry.token_id for entry in text.logprobs.prompt] == PROMPT[1:]
    assert (later.logprobs.tokens, later.logprobs.prompt) == ([Logprob(500, -1.0)], [])


async def test_a_split_step_counts_once_toward_max_tokens(run_sequence, call_then_text):
    outputs = await run_sequence([call_then_text, [500, 501]], max_tokens=len(call_then_text) + 1)
    assert (outputs[-1].delta.token_ids, outputs[-1].delta.finish) == ([500], "length")


async def test_tokens_from_before_a_migration_count_toward_max_tokens(run_sequence):
    first, *rest = get_harness().encode("one two three four")
    (output,) = await run_sequence([rest], emitted=Delta([first], "one"), max_tokens=3)
    assert output.delta == Delta(rest[:2], " two three", "length")


async def test_a_stop_token_ends_the_sequence_only_after_min_tokens(run_sequence):
    (output,) = await run_sequence([[500, 501, 500, 502]], stop_token_ids=(500,), min_tokens=1)
    assert (output.delta.token_ids, output.delta.finish) == ([500, 501, 500], "stop")


async def test_an_engine_that_ends_without_a_finish_reason_is_an_error(run_sequence):
    with pytest.raises(EngineError, match="without a finish reason"):
        await run_sequence([[500]], finish=None)


async def test_the_output_log_has_each_delta_and_then_the_whole_output(
    run_sequence, call_then_text, caplog, monkeypatch
):
    # Other tests may have configured dyn's own loggers not to propagate to caplog.
    monkeypatch.setattr(output_log, "log", logging.getLogger(__name__))
    with caplog.at_level(logging.INFO):
        await run_sequence([call_then_text], logs=True)
    calls = "tool_calls=[('get_time', '{}')]"
    assert caplog.messages == [
        f"output delta: request=r content='' {calls}",
        "output delta: request=r content='Done.'",
        f"output: request=r finish_reason=tool_calls content='Done.' {calls}",
    ]
