"""Takes up an answer that began on another worker."""

from collections import defaultdict

from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import MigrationFailed
from dyn_cli.core.processing import Answer
from dyn_cli.core.request import Delta, FinishReason, Request, ToolCallDelta

_DIFFERS = "another worker reads its tokens differently"


def continuation(request: Request, generated: list[int], engine: EngineInfo) -> Request:
    """What the engine is asked, for the rest of the answer."""
    sampling = replace(request.sampling, prompt_logprobs=None)
    if engine.resumes:
        return replace(request, sampling=sampling, generated=generated)
    if request.grammar:
        raise MigrationFailed(
            f"the {engine.backend} backend cannot start in the middle of a grammar"
        )
    rest = replace(
        sampling.reseeded(f"after {len(generated)}"),  # or it would repeat its first draws
        max_tokens=sampling.max_tokens - len(generated),
        min_tokens=max(0, sampling.min_tokens - len(generated)),
    )
    return replace(request, token_ids=request.token_ids + generated, sampling=rest)


class ResumedAnswer:
    """Replays the tokens through a fresh answer, and drops what the client already has.

    The two need not have held back the same, so the catching up can go on with later tokens.
    """

    def __init__(self, answer: Answer, sent: Delta) -> None:
        self._answer = answer
        self._content = _Channel(sent.content)
        self._reasoning = _Channel(sent.reasoning)
        self._names = {call.index: call.name for call in sent.tool_calls}
        self._arguments: dict[int, _Channel] = defaultdict(_Channel)
        self._arguments.update((c.index, _Channel(c.arguments)) for c in sent.tool_calls)
        self._early: Delta | None = self._unsent(answer.push(sent.token_ids, None))
        if self._early.finish:
            raise MigrationFailed(_DIFFERS)

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        delta = self._unsent(self._answer.push(token_ids, finish))
        if early := self._early:
            self._early = None
            delta.content = early.content + delta.content
            delta.reasoning = early.reasoning + delta.reasoning
            delta.tool_calls = early.tool_calls + delta.tool_calls
        return delta

    def _unsent(self, delta: Delta) -> Delta:
        unsent = replace(
            delta,
            content=self._content.unsent(delta.content),
            reasoning=self._reasoning.unsent(delta.reasoning),
            tool_calls=list(filter(None, map(self._unsent_call, delta.tool_calls))),
        )
        channels = (self._content, self._reasoning, *self._arguments.values())
        if delta.finish and (self._names or any(channel.ahead for channel in channels)):
            raise MigrationFailed(_DIFFERS)
        return unsent

    def _unsent_call(self, call: ToolCallDelta) -> ToolCallDelta | None:
        name = call.name
        if name is not None and call.index in self._names:
            if self._names.pop(call.index) != name:
                raise MigrationFailed(_DIFFERS)
            name = None
        arguments = self._arguments[call.index].unsent(call.arguments)
        return ToolCallDelta(call.index, name, arguments) if arguments or name is not None else None


class _Channel:
    def __init__(self, sent: str = "") -> None:
        self.ahead = sent
        """What the client has, and the replay has yet to produce."""

    def unsent(self, text: str) -> str:
        shared = min(len(text), len(self.ahead))
        if text[:shared] != self.ahead[:shared]:
            raise MigrationFailed(_DIFFERS)
        self.ahead = self.ahead[shared:]
        return text[shared:]
