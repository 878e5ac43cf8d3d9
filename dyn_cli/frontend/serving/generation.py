"""One request's sequences, and what comes back from them."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from msgspec import Struct

from dyn_cli.core.request import Delta, Request
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.admission import Places
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.serving.sequence import SequenceState
from dyn_cli.ipc.link import OutputLogprobs, SequenceOutput
from dyn_cli.router.router import RouteCandidate


class ChoiceDelta(Struct, gc=False):
    choice: int
    delta: Delta
    scores: OutputLogprobs | None


def by_choice(deltas: Iterable[ChoiceDelta], choices: int) -> list[list[ChoiceDelta]]:
    groups: list[list[ChoiceDelta]] = [[] for _ in range(choices)]
    for part in deltas:
        groups[part.choice].append(part)
    return groups


class Usage(NamedTuple):
    """A prompt counts once, however many answers it gets."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Generation:
    """Leaving the `with` block aborts whatever still runs and releases its load."""

    def __init__(
        self,
        model: ServedModel,
        prompts: list[list[Request]],
        completion: GenerationRequest,
        places: Places,
    ) -> None:
        self.model = model
        self.pin = completion.pin
        self.model_name = completion.model or model.card.name
        self.first_output_at: float | None = None
        self._places = places
        self._answers_per_prompt = completion.n
        self._parallel_calls = completion.parallel_tool_calls
        self._call_ids: dict[tuple[int, int], str] = {}
        requests = (request for group in prompts for request in group)
        self._sequences = [SequenceState(self, n, request) for n, request in enumerate(requests)]
        self._prompt_tokens = sum(len(group[0].token_ids) for group in prompts)
        self._cached_tokens = [0] * len(prompts)
        self._completion_tokens = 0
        self._unfinished = len(self._sequences)
        self._deltas: list[ChoiceDelta] = []
        self._error: Exception | None = None
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sink: Callable[[list[ChoiceDelta]], None] | None = None

    @property
    def quote(self) -> RouteCandidate | None:
        """The router's latest decision for the first prompt."""
        return self._sequences[0].quote

    @property
    def choices(self) -> int:
        return len(self._sequences)

    @property
    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, sum(self._cached_tokens), self._completion_tokens)

    def request(self, choice: int) -> Request:
        return self._sequences[choice].request

    def call_id(self, choice: int, index: int) -> str:
        """Minted here and not by the worker, so that it can outlive the worker."""
        return self._call_ids.setdefault((choice, index), f"call_{secrets.token_hex(12)}")

    def __enter__(self) -> Self:
        quote = None
        try:
            for sequence in self._sequences:
                follows = sequence.choice % self._answers_per_prompt
                sequence.dispatch(like=quote if follows else None)
                quote = sequence.quote
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for sequence in self._sequences:
            sequence.close()
        # Both refer to this object, which counting alone should be able to free.
        self._sequences, self._sink = [], None

    async def whole(self) -> list[ChoiceDelta]:
        await self._ended
        if self._error:
            raise self._error
        return self._deltas

    async def stream(self, sink: Callable[[list[ChoiceDelta]], None]) -> list[ChoiceDelta]:
        """Returns the last deltas. The link gives the others to `sink`, without waking a task."""
        self._sink = sink
        return await self.whole()

    def accept(self, sequence: SequenceState, delta: Delta, output: SequenceOutput) -> None:
        if self._ended.done():
            return
        choice, transcript = sequence.choice, sequence.transcript
        if transcript.deltas == 1:
            self.first_output_at = self.first_output_at or time.monotonic()
            self._places.give_up(choice)
            if not choice % self._answers_per_prompt:
                self._cached_tokens[choice // self._answers_per_prompt] = output.cached_tokens
        self._completion_tokens += len(delta.token_ids)
        if delta.tool_calls and not self._parallel_calls:
            delta.tool_calls = [call for call in delta.tool_calls if call.index == 0]
        self._deltas.append(ChoiceDelta(choice, delta, output.scores))
        # An answer under a grammar can start over for as long as its deltas stay here.
        is_held = sequence.request.structured_outputs and transcript.is_blank and not delta.finish
        self._unfinished -= delta.finish is not None
        if not self._unfinished:
            self._ended.set_result(None)
        elif self._sink and not is_held:
            deltas, self._deltas = self._deltas, []
            try:
                self._sink(deltas)
            except Exception as error:  # it belongs to this request, and not to the link
                self.fail(error)

    def fail(self, error: Exception) -> None:
        if not self._ended.done():
            self._error = error
            self._ended.set_result(None)

    def retract(self, sequence: SequenceState) -> bool:
        others = [part for part in self._deltas if part.choice != sequence.choice]
        if len(self._deltas) - len(others) < sequence.transcript.deltas:
            return False
        self._deltas = others
        self._completion_tokens -= len(sequence.transcript.token_ids)
        return True
