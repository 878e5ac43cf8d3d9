"""Enforces a request's `thinking_token_budget`, with no help from the engine.

When the reasoning reaches the budget, the worker aborts the engine's request, and adds the tokens
that close the reasoning as if the model had generated them. The engine then continues from there,
as it does after a migration, and finds most of the sequence in its prefix cache.
"""

import codecs
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import EngineOutput, Logprob, Request, Speculation
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS
from dyn_cli.worker.handles import PostprocessorHandle
from dyn_cli.worker.migration import build_resumed_request
from dyn_cli.worker.reasoning.tracker import ReasoningTracker, find_reasoning_format
from dyn_cli.worker.structured_output.manager import StructuredOutputManager
from dyn_cli.worker.structured_output.resumption import SequenceResumer
from dyn_cli.worker.vocabulary import LazyVocabulary, Vocabulary

_PARAM = "thinking_token_budget"
# The model may exceed its budget by this much to finish a character or its own closing marker.
_MAX_EXTRA_TOKENS = 8


class ThinkingBudget:
    """Counts one sequence's reasoning tokens, and says where and how to close the reasoning."""

    def __init__(
        self,
        max_tokens: int,
        tracker: ReasoningTracker,
        closings: Sequence[str],
        vocabulary: Vocabulary,
    ) -> None:
        """`closings` has the text that closes each block. The last serves for all later blocks."""
        self._tokens_left = max_tokens
        self._tracker = tracker
        self._closings = closings
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def replay(self, token_ids: Sequence[int]) -> None:
        """Count tokens that are already part of the output, whether or not they fit the budget."""
        for token_id in token_ids:
            if self._tracker.is_over:
                return
            self._tokens_left -= self._tracker.is_inside
            self._tracker.feed(self._decoder.decode(self._vocabulary.token_bytes(token_id)))

    def spend(self, token_ids: list[int]) -> int | None:
        """Count one step's tokens. If the budget runs out, return how many of them to keep."""
        for kept, token_id in enumerate(token_ids):
            if self._must_close:
                return kept
            self.replay((token_id,))
        return len(token_ids) if self._must_close else None

    def close_reasoning(self) -> list[int]:
        """Return the tokens that close the reasoning, which now count as generated."""
        closing = self._closings[min(self._tracker.num_closed, len(self._closings) - 1)]
        token_ids = self._vocabulary.encode(closing)
        self.replay(token_ids)
        return token_ids

    @property
    def _must_close(self) -> bool:
        if self._tokens_left > 0 or not self._tracker.is_inside:
            return False
        partial_character, _ = self._decoder.getstate()
        is_unfinished = partial_character or self._tracker.held
        return not is_unfinished or self._tokens_left <= -_MAX_EXTRA_TOKENS


@dataclass(frozen=True, slots=True)
class ThinkingBudgetEnforcer:
    """Generates sequences that have a thinking budget, in place of `Engine.generate`."""

    card: ModelCard
    resumer: SequenceResumer
    postprocessor: PostprocessorHandle
    structured_outputs: StructuredOutputManager
    vocabulary: LazyVocabulary

    async def generate(
        self, request: Request, emitted: list[int]
    ) -> AsyncGenerator[EngineOutput, None]:
        """Yield the outputs that follow `emitted`, the tokens from before a migration.

        The outputs look like those of one engine request, however many it takes.
        """
        engine = self.resumer.engine
        info, outputs = engine.info, self.resumer.generate(request, emitted)
        request = replace(request, handoff=b"")  # A handoff serves one request of the engine.
        budget, generated = await self._create_budget(request), list(emitted)
        if budget:
            budget.replay(emitted)
        closed: EngineOutput | None = None  # The latest output that closed the reasoning.
        while True:
            async with aclosing(outputs):
                async for output in outputs:
                    if closed:
                        output = _carry_counts(closed, output)
                    kept = budget.spend(output.token_ids) if budget else None
                    if kept is None or (output.finish and kept == len(output.token_ids)):
                        generated += output.token_ids
                        yield output
                        continue
                    assert budget
                    closed = _cut_and_extend(output, kept, budget.close_reasoning())
                    break
                else:
                    return
            generated += closed.token_ids
            max_prompt_tokens = info.max_prompt_tokens or info.context_length
            if len(request.token_ids) + len(generated) > max_prompt_tokens:
                yield replace(closed, finish="length")
                return
            yield closed
            outputs = engine.generate(await self._build_continuation(request, list(generated)))

    async def _create_budget(self, request: Request) -> ThinkingBudget | None:
        """Return the request's budget, or None if its output cannot have any reasoning."""
        assert request.thinking_token_budget is not None
        reasoning_format = find_reasoning_format(self.card, self.postprocessor, _PARAM)
        if reasoning_format is None:
            return None
        vocabulary = await self.vocabulary.load(_PARAM)
        markers = reasoning_format.open, reasoning_format.close
        if request.grammar:
            block = (await self.structured_outputs.lay_out(request)).reasoning
            if block is None:
                return None
            tracker = ReasoningTracker(block.open, block.close, is_open=block.is_open)
            # The answer's grammar allows no leading whitespace, which models expect here.
            closings = [block.close + (block.after_close or "\n\n")]
        elif isinstance(reasoning_format, HarmonyFormat):
            tracker = ReasoningTracker(*markers, is_open=False, may_reopen=True)
            closings = _list_harmony_closings(reasoning_format, request)
        else:
            is_open = _is_open_after_prompt(reasoning_format, request, vocabulary)
            tracker, closings = ReasoningTracker(*markers, is_open=is_open), [markers[1]]
        return ThinkingBudget(request.thinking_token_budget, tracker, closings, vocabulary)

    async def _build_continuation(self, request: Request, generated: list[int]) -> Request:
        """Return the request that makes the engine write the answer after `generated`."""
        info = self.resumer.engine.info
        if info.resumes or request.grammar is None:
            return build_resumed_request(request, generated, info)
        # This engine starts a grammar at the end of the prompt, which now has the reasoning.
        continuation = build_resumed_request(replace(request, grammar=None), generated, info)
        return replace(continuation, grammar=await self.structured_outputs.compile_answer(request))


def _is_open_after_prompt(tags: ThinkTagFormat, request: Request, vocabulary: Vocabulary) -> bool:
    if request.chat:
        prompt_end = request.token_ids[-PROMPT_END_TOKENS:]
        return tags.is_open_after_prompt(request.chat, lambda: vocabulary.decode(prompt_end))
    prompt = vocabulary.decode(request.token_ids)
    return prompt.rfind(tags.open) > prompt.rfind(tags.close)


def _list_harmony_closings(harmony: HarmonyFormat, request: Request) -> list[str]:
    """Return the texts that end gpt-oss's messages on the analysis channel."""
    next_message = harmony.close + harmony.next_message
    final_message = next_message + harmony.final_channel + harmony.header_end
    # The final channel rules out a call, so a model with tools first chooses its channel itself.
    has_tools = request.chat and request.chat.tools
    return [next_message, final_message] if has_tools else [final_message]


def _cut_and_extend(output: EngineOutput, kept: int, closing: list[int]) -> EngineOutput:
    """Return the output's first `kept` tokens, followed by `closing` with a probability of 1."""
    forced = [Logprob(token_id, 0.0, [(token_id, 0.0)]) for token_id in closing]
    return replace(
        output,
        token_ids=output.token_ids[:kept] + closing,
        finish=None,
        logprobs=(output.logprobs or [])[:kept] + forced,
    )


def _carry_counts(earlier: EngineOutput, output: EngineOutput) -> EngineOutput:
    """Make the counts in a continuation's output cover the whole sequence."""
    speculation = output.speculation
    if earlier.speculation:
        speculation = earlier.speculation + (speculation or Speculation())
    return replace(output, cached_tokens=earlier.cached_tokens, speculation=speculation)
