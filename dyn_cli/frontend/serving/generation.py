"""One running request: its sequences, and the deltas that they produce."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, Protocol, Self

from dyn_cli.core.packed import PackedTokens
from dyn_cli.core.request import Delta, Sampling
from dyn_cli.frontend.serving.admission import AdmissionTicket
from dyn_cli.frontend.serving.dispatcher import RequestDispatcher
from dyn_cli.frontend.serving.held_output import ChoiceDelta, HeldOutput
from dyn_cli.frontend.serving.request import GenerationRequest, PreparedSequence, RequestContext
from dyn_cli.frontend.serving.sequence import SequenceState
from dyn_cli.frontend.serving.token_gaps import TokenGapHistogram
from dyn_cli.ipc.link import SequenceOutput
from dyn_cli.router.router import RouteCandidate


class TokenUsage(NamedTuple):
    """A request's token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    """The completion tokens up to the end of each choice's reasoning."""


class GenerationObserver(Protocol):
    """The receiver of each generation's measurements."""

    def get_token_gaps(self, model: str) -> TokenGapHistogram: ...

    def on_first_output(self, generation: "Generation") -> None: ...

    def on_finished(self, generation: "Generation") -> None: ...

    def on_pooled(self, model: str, context: RequestContext, prompt_tokens: int) -> None:
        """Record a request for embeddings or scores that has succeeded."""


class Generation:
    """A request's sequences, one for each choice, with their deltas in order of arrival.

    Entering the `with` block dispatches the sequences. Leaving it aborts those that still run,
    and releases the admission ticket.
    """

    def __init__(
        self,
        request: GenerationRequest,
        context: RequestContext,
        prompts: list[list[PreparedSequence]],
        dispatcher: RequestDispatcher,
        ticket: AdmissionTicket,
        observer: GenerationObserver,
    ) -> None:
        """`prompts` has the result of `build_sequences`: the `n` sequences of each prompt."""
        self.context = context
        self.model = dispatcher.model
        self.model_name = request.model or self.model.card.name
        self._request = request
        self._dispatcher = dispatcher
        self._ticket = ticket
        self._observer = observer
        self._call_ids: dict[tuple[int, int], str] = {}
        self._sequences = [
            SequenceState(self, dispatcher, choice, prepared, request.pin, context)
            for choice, prepared in enumerate(chain.from_iterable(prompts))
        ]
        context.has_several_sequences = len(self._sequences) > 1
        self._prompt_tokens = sum(len(group[0].prompt_ids) for group in prompts)
        self._cached_tokens = [0] * len(prompts)
        self._completion_tokens = 0
        self._reasoning_tokens = [0] * len(self._sequences)
        self._num_unfinished = len(self._sequences)
        self._last_token_times = [0.0] * len(self._sequences)
        self._token_gaps = observer.get_token_gaps(self.model.card.name)
        self.held = HeldOutput(
            len(self._sequences), context.memory, request.field_names["logprobs"]
        )
        self._split_choices: set[int] = set()
        """The first choices whose prompt's others wait until the decode worker has its KV."""
        self._last_deltas: list[ChoiceDelta] = []
        self._error: Exception | None = None
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sink: Callable[[ChoiceDelta], None] | None = None

    @property
    def route(self) -> RouteCandidate | None:
        """The router's latest decision for the first choice."""
        return self._sequences[0].route

    @property
    def sequences(self) -> Sequence[SequenceState]:
        return self._sequences

    @property
    def num_choices(self) -> int:
        return len(self._sequences)

    @property
    def usage(self) -> TokenUsage:
        cached, reasoning = sum(self._cached_tokens), sum(self._reasoning_tokens)
        return TokenUsage(self._prompt_tokens, cached, self._completion_tokens, reasoning)

    def get_sampling(self, choice: int) -> Sampling:
        return self._sequences[choice].request.sampling

    def get_prompt_ids(self, choice: int) -> PackedTokens:
        return self._sequences[choice].prompt_ids

    def get_call_id(self, choice: int, index: int) -> str:
        """Return a tool call's id. The frontend makes it, so that it survives a migration."""
        return self._call_ids.setdefault((choice, index), f"call_{secrets.token_hex(12)}")

    def __enter__(self) -> Self:
        try:
            for first in self._sequences[:: self._request.n]:
                self._dispatcher.dispatch(first)
                if first.is_split and not self._dispatcher.split_planner.needs_handoffs:
                    self._split_choices.add(first.choice)
                else:
                    for other in self._list_other_choices(first):
                        self._dispatcher.dispatch(other, first.route)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for sequence in self._sequences:
            self._dispatcher.release(sequence)
        self._ticket.release_all()
        self.context.finished_at = time.monotonic()
        self.context.record.add_usage(*self.usage[:3])
        self._observer.on_finished(self)
        # Break the reference cycles, so that this object is freed without the garbage collector.
        self._sequences, self._sink = [], None

    async def wait(self) -> list[ChoiceDelta]:
        """Wait until every sequence has finished, and return the deltas that no sink has taken."""
        await self._ended
        if self._error:
            raise self._error
        return self.held.take() + self._last_deltas

    async def stream(self, sink: Callable[[ChoiceDelta], None]) -> list[ChoiceDelta]:
        """Pass deltas to `sink` as they arrive, except for the last ones, which are returned.

        The worker client calls `sink` directly, so a token does not cost a task switch.
        """
        self._sink = sink
        return await self.wait()

    def add_delta(self, sequence: SequenceState, delta: Delta, output: SequenceOutput) -> None:
        """Count a sequence's next delta, and pass it to the sink if the response is streamed."""
        if self._ended.done():
            return
        choice, emitted = sequence.choice, sequence.emitted
        if emitted.num_deltas == 1:
            self._on_first_output(choice, output.cached_tokens)
        num_tokens = len(delta.token_ids)
        if num_tokens:
            now, previous = time.monotonic(), self._last_token_times[choice]
            if previous:
                self._token_gaps.add(now - previous, num_tokens)
            self._last_token_times[choice] = now
            self._completion_tokens += num_tokens
        if delta.reasoning:
            self._reasoning_tokens[choice] = output.reasoning_end or len(emitted.token_ids)
            if not self._request.include_reasoning:
                delta.reasoning = ""
        if delta.tool_calls and not self._request.parallel_tool_calls:
            delta.tool_calls = [call for call in delta.tool_calls if call.index == 0]
        part = ChoiceDelta(choice, delta, output.logprobs)
        if delta.finish:
            self._num_unfinished -= 1
            self.context.record.finish_reasons.append(delta.finish)
        try:
            if self._sink is None:
                self.held.add(part)
            else:
                if part.logprobs and self._request.repeats_logprobs:
                    self.held.count_logprobs(part.logprobs)
                if self._num_unfinished:
                    self._sink(part)
                else:
                    self._last_deltas.append(part)
        except Exception as error:  # it must fail this request, and not the worker's link
            self.fail(error)
        if not (self._num_unfinished or self._ended.done()):
            self._ended.set_result(None)

    def fail(self, error: Exception) -> None:
        """Make `wait` and `stream` raise `error`, unless the generation has already ended."""
        if not self._ended.done():
            self._request.field_names.rename_param(error)
            self._error = error
            self._ended.set_result(None)

    def discard_deltas(self, sequence: SequenceState) -> bool:
        """Drop the sequence's deltas and return True, unless the client already has some."""
        if self._sink and sequence.emitted.num_deltas:
            return False
        self.held.discard(sequence.choice)
        self._completion_tokens -= len(sequence.emitted.token_ids)
        self._reasoning_tokens[sequence.choice] = 0
        return True

    def _list_other_choices(self, first: SequenceState) -> list[SequenceState]:
        """Return a prompt's further choices. They follow its first one, to share its prefill."""
        return self._sequences[first.choice + 1 : first.choice + self._request.n]

    def _on_first_output(self, choice: int, cached_tokens: int) -> None:
        if self.context.first_output_at is None:
            self.context.first_output_at = now = time.monotonic()
            self.context.record.first_output_at = self.context.record.first_output_at or now
            self._observer.on_first_output(self)
        self._ticket.release(choice)
        prompt_index, index_in_prompt = divmod(choice, self._request.n)
        if index_in_prompt == 0:
            self._cached_tokens[prompt_index] = cached_tokens
        if choice in self._split_choices:
            self._split_choices.remove(choice)
            first = self._sequences[choice]
            assert first.route
            for other in self._list_other_choices(first):
                self._dispatcher.dispatch_beside(other, first.route)
