"""Continues a sequence that began on another worker.

The frontend sends the original request, and the tokens and text that it has received so far. The
engine continues after those tokens. The postprocessor replays them to rebuild its state, and only
text that the frontend does not yet have is sent.
"""

from collections import defaultdict

from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import MigrationFailed
from dyn_cli.core.request import Delta, FinishReason, Request, ToolCallDelta, join_deltas
from dyn_cli.processing.parsers.deltas import OutputStream

_REPLAY_DIFFERS = "the new worker decodes its tokens differently"


def build_resumed_request(request: Request, generated: list[int], engine: EngineInfo) -> Request:
    """Return the request that makes the engine continue after the tokens in `generated`."""
    sampling = replace(request.sampling, prompt_logprobs=None)
    if engine.resumes:
        return replace(request, sampling=sampling, generated=generated)
    # Any other engine gets the generated tokens as part of the prompt.
    assert request.grammar is None, "`SequenceResumer` takes the place of the grammar"
    sampling = replace(
        sampling.reseeded(f"after {len(generated)}"),  # The same seed would repeat its first draws.
        max_tokens=sampling.max_tokens - len(generated),
        min_tokens=max(0, sampling.min_tokens - len(generated)),
    )
    return replace(request, token_ids=request.token_ids + generated, sampling=sampling)


class ResumedOutputStream(OutputStream):
    """Replays the old worker's tokens through a new stream, and drops the output already emitted.

    The two workers' postprocessors may hold back different amounts of text. So the replay may yield
    text that was never emitted, or may catch up with the emitted text only after some new tokens.
    Raises `MigrationFailed` if the replay contradicts what was emitted.
    """

    def __init__(self, stream: OutputStream, emitted: Delta) -> None:
        self._stream = stream
        self._content = _EmittedText(emitted.content)
        self._reasoning = _EmittedText(emitted.reasoning)
        self._unmatched_names = {call.index: call.name for call in emitted.tool_calls}
        self._arguments: dict[int, _EmittedText] = defaultdict(_EmittedText)
        self._arguments.update(
            (call.index, _EmittedText(call.arguments)) for call in emitted.tool_calls
        )
        replayed = self._drop_emitted(stream.push_ordered(emitted.token_ids, None))
        if replayed[-1].finish:
            raise MigrationFailed(_REPLAY_DIFFERS)
        # The frontend has already counted the replayed tokens, so only their unsent text remains.
        self._backlog = [replace(delta, token_ids=[]) for delta in replayed if _get_kinds(delta)]

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        deltas = self._drop_emitted(self._stream.push_ordered(token_ids, finish))
        if not self._backlog:
            return deltas
        backlog, self._backlog = self._backlog, []
        if _get_kinds(deltas[0]) <= _get_kinds(backlog[-1]):  # The kind does not change here.
            deltas[0] = join_deltas([backlog.pop(), deltas[0]])
        return backlog + deltas

    def _drop_emitted(self, deltas: list[Delta]) -> list[Delta]:
        """Remove the emitted output from one step's deltas. The last delta stays even if empty."""
        *earlier, last = map(self._drop_emitted_from_delta, deltas)
        if last.finish and not self._has_caught_up:
            raise MigrationFailed(_REPLAY_DIFFERS)
        return [*filter(_get_kinds, earlier), last]

    @property
    def _has_caught_up(self) -> bool:
        texts = (self._content, self._reasoning, *self._arguments.values())
        return not self._unmatched_names and not any(text.unmatched for text in texts)

    def _drop_emitted_from_delta(self, delta: Delta) -> Delta:
        return replace(
            delta,
            content=self._content.drop_emitted(delta.content),
            reasoning=self._reasoning.drop_emitted(delta.reasoning),
            tool_calls=list(filter(None, map(self._drop_emitted_from_call, delta.tool_calls))),
        )

    def _drop_emitted_from_call(self, call: ToolCallDelta) -> ToolCallDelta | None:
        name = call.name
        if name is not None and call.index in self._unmatched_names:
            if self._unmatched_names.pop(call.index) != name:
                raise MigrationFailed(_REPLAY_DIFFERS)
            name = None
        arguments = self._arguments[call.index].drop_emitted(call.arguments)
        return ToolCallDelta(call.index, name, arguments) if arguments or name is not None else None


def _get_kinds(delta: Delta) -> set[str]:
    """Return the kinds of output that a delta has, if any."""
    return {kind for kind in ("reasoning", "content", "tool_calls") if getattr(delta, kind)}


class _EmittedText:
    """One text that the frontend has part of: the content, the reasoning or a call's arguments."""

    def __init__(self, emitted: str = "") -> None:
        self.unmatched = emitted
        """The emitted text that the new stream has not yet reproduced."""

    def drop_emitted(self, text: str) -> str:
        """Match the new stream's next text against the emitted text, and return what is new."""
        overlap = min(len(text), len(self.unmatched))
        if text[:overlap] != self.unmatched[:overlap]:
            raise MigrationFailed(_REPLAY_DIFFERS)
        self.unmatched = self.unmatched[overlap:]
        return text[overlap:]
