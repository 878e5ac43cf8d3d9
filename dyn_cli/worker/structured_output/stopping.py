"""Stop strings, stop tokens and `min_tokens` for a constrained sequence.

A stop string or a client's stop token cuts the output wherever it is, as `max_tokens` does.

For `min_tokens`, an engine masks the end-of-sequence tokens. Once the grammar is complete, that
would leave no token to sample, which SGLang and TensorRT-LLM do not check for. So such a grammar
may end with a control character, the padding, and the worker ends the sequence there.
"""

from collections.abc import Collection

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import (
    AlternativesRule,
    FreeTextRule,
    GrammarRule,
    OptionalRule,
    RegexConstraint,
    SequenceRule,
)
from dyn_cli.core.processing import Answer
from dyn_cli.core.request import Delta, FinishReason, Request, ToolCallDelta, join_calls
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.stop_strings import StopStringScanner
from dyn_cli.processing.parsers.values import load_json
from dyn_cli.processing.structured_output.constrained_output import ConstrainedOutputStream
from dyn_cli.processing.structured_output.layout import OutputLayout
from dyn_cli.worker.reasoning.tracker import ReasoningTracker
from dyn_cli.worker.vocabulary import Vocabulary

_PADDING_CHOICES = "\x03\x01\x1f\x1e"  # A vocabulary may lack some control characters.


def choose_padding(vocabulary: Vocabulary, param: str) -> str:
    """Return a control character for which the model has a token."""
    for character in _PADDING_CHOICES:
        if vocabulary.decode(vocabulary.encode(character)[-1:]) == character:
            return character
    raise InvalidRequest(
        f"{param} cannot be combined with structured output, because this model has no token for "
        f"a control character. Remove {param}.",
        param,
    )


def allow_padding(rule: GrammarRule, padding: str) -> GrammarRule:
    """Return a rule that lets any amount of `padding` follow `rule`.

    One character would not be enough, because an engine samples on until the worker aborts it.
    """
    match rule:
        case FreeTextRule(until=""):  # Free text can always go on.
            return rule
        case AlternativesRule(rules):
            return AlternativesRule(tuple(allow_padding(inner, padding) for inner in rules))
        case SequenceRule(rules):
            return SequenceRule((*rules[:-1], allow_padding(rules[-1], padding)))
    return SequenceRule((rule, OptionalRule(RegexConstraint(rf"\x{ord(padding):02x}+"))))


class StoppableOutputStream(OutputStream):
    """A `ConstrainedOutputStream` that also ends at stop strings, stop tokens and padding."""

    def __init__(
        self,
        layout: OutputLayout,
        detokenizer: Answer,
        request: Request,
        stop_token_ids: Collection[int],
        padding: str,
    ) -> None:
        """`stop_token_ids` are those that the grammar does not know. `padding` may be empty."""
        self._text = _StoppingDetokenizer(layout, detokenizer, request, stop_token_ids, padding)
        self._stream = ConstrainedOutputStream(layout, self._text)
        self._calls: list[ToolCallDelta] = []

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        deltas = self._stream.push_ordered(token_ids, finish)
        self._calls += (call for delta in deltas for call in delta.tool_calls)
        if self._text.is_cut_off:
            has_calls = self._calls and all(map(_is_complete, join_calls(self._calls)))
            deltas[-1].finish = "tool_calls" if has_calls else "stop"
            deltas[-1].stop_string = self._text.stops.stopped
        return deltas


class _StoppingDetokenizer:
    """Ends a detokenizer's text at a stop condition.

    A cut is reported as `length`, since that is the only early end that the parser accepts.
    """

    def __init__(
        self,
        layout: OutputLayout,
        detokenizer: Answer,
        request: Request,
        stop_token_ids: Collection[int],
        padding: str,
    ) -> None:
        decoding, block = request.decoding, layout.reasoning
        self._detokenizer = detokenizer
        self._stop_token_ids = stop_token_ids
        self._keeps_stop = decoding.include_stop_str_in_output
        self._padding = padding
        self._min_tokens_left = request.sampling.min_tokens
        self._tracker = None
        self._skips_whitespace = False
        if block and not decoding.stop_in_reasoning:
            close = block.close + block.after_close
            self._tracker = ReasoningTracker(block.open, close, is_open=block.is_open)
            self._skips_whitespace = not block.after_close
        self.stops = StopStringScanner(decoding.stop, keep_match=self._keeps_stop)
        self.is_cut_off = False

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        # Go token by token, so that the number of tokens used does not depend on chunking.
        text, used, ended = "", 0, None
        for used in range(1, len(token_ids) + 1) if token_ids else (0,):
            is_last = used == len(token_ids)
            piece, ended = self._push_token(token_ids[used - 1 : used], finish if is_last else None)
            text += piece
            if ended:
                break
        return Delta(token_ids[:used], text, "length" if self.is_cut_off else ended)

    def _push_token(
        self, token_ids: list[int], finish: FinishReason | None
    ) -> tuple[str, FinishReason | None]:
        if finish == "stop" and token_ids and token_ids[0] in self._stop_token_ids:
            self.is_cut_off = True
            finish = "length" if self._keeps_stop else "stop"  # With `stop`, the token is hidden.
        delta = self._detokenizer.push(token_ids, finish)
        reasoning, answer = self._split_reasoning(delta.content, is_last=bool(delta.finish))
        finish = delta.finish
        if self._padding and self._padding in answer:
            answer, finish = answer.partition(self._padding)[0], "stop"
        self._min_tokens_left -= 1
        self.stops.armed = self._min_tokens_left < 0
        answer = self.stops.push(answer)
        if self.stops.stopped:
            self.is_cut_off, finish = True, "stop"
        return reasoning + answer + (self.stops.flush() if finish else ""), finish

    def _split_reasoning(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """Split text into the part that stop strings skip, and the part that they may match in."""
        if self._tracker is None:
            return "", text
        reasoning, answer = self._tracker.feed(text)
        if is_last:
            answer += self._tracker.held
        if self._skips_whitespace and self._tracker.num_closed:  # The client never sees this gap.
            gap = len(answer) - len(answer.lstrip())
            reasoning, answer = reasoning + answer[:gap], answer[gap:]
            self._skips_whitespace = not answer
        return reasoning, answer


def _is_complete(call: ToolCallDelta) -> bool:
    try:
        return isinstance(load_json(call.arguments), dict)
    except MalformedOutput:
        return False
