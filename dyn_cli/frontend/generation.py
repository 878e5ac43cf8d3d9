"""Routes one request's sequences, and gathers what comes back."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import NamedTuple, Self

import msgspec

from dyn_cli.core.errors import DynError
from dyn_cli.core.request import Delta, Request
from dyn_cli.frontend.completion import Completion
from dyn_cli.frontend.eligibility import cache_root, eligible
from dyn_cli.frontend.fleet import ServedModel
from dyn_cli.link.messages import Output, Scores
from dyn_cli.router.router import Quote

log = logging.getLogger(__name__)


class ChoiceDelta(NamedTuple):
    choice: int
    delta: Delta
    scores: Scores | None


def by_choice(deltas: Iterable[ChoiceDelta], choices: int) -> list[list[ChoiceDelta]]:
    groups: list[list[ChoiceDelta]] = [[] for _ in range(choices)]
    for part in deltas:
        groups[part.choice].append(part)
    return groups


@dataclass(slots=True)
class Usage:
    """A prompt counts once, however many answers it gets."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """Leaving the `with` block aborts whatever still runs and releases its load."""

    def __init__(
        self, model: ServedModel, prompts: list[list[Request]], completion: Completion
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.usage = Usage(prompt_tokens=sum(len(group[0].token_ids) for group in prompts))
        self.first_output_at: float | None = None
        self.pinned = False
        """Whether a pin or an adapter narrowed the router's choice."""
        self.model_name = completion.model or model.card.name
        self._pin = completion.pin
        self._parallel_calls = completion.parallel_tool_calls
        self._call_ids: dict[tuple[int, int], str] = {}
        self._sequences: list[_Sequence] = []
        self._unfinished = 0
        self._deltas: list[ChoiceDelta] = []
        self._error: DynError | None = None
        self._news = asyncio.Event()

    @property
    def quote(self) -> Quote:
        """The router's decision for the first prompt."""
        return self._sequences[0].quote

    @property
    def choices(self) -> int:
        return len(self._sequences)

    @property
    def done(self) -> bool:
        return not (self._unfinished or self._deltas)

    def request(self, choice: int) -> Request:
        group, n = divmod(choice, len(self.prompts[0]))
        return self.prompts[group][n]

    def call_id(self, choice: int, index: int) -> str:
        """Minted here and not by the worker, so that it can outlive the worker."""
        return self._call_ids.setdefault((choice, index), f"call_{secrets.token_hex(12)}")

    def __enter__(self) -> Self:
        first = self.prompts[0][0]
        targets = eligible(self.model, self._pin, first.adapter)
        root = cache_root(first)
        self.pinned = len(targets) < sum(len(worker.targets) for worker in self.model.ready_workers)
        for group in self.prompts:
            quote = self.model.router.choose(targets, group[0].token_ids, root)
            for request in group:
                self._sequences.append(_Sequence(self, request, quote, request is group[0]))
                self._unfinished += 1
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        for sequence in self._sequences:
            sequence.close(finished=False)

    async def receive(self) -> list[ChoiceDelta]:
        """Everything that has arrived, at least one delta. An error comes after those before it."""
        while not self._deltas:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        deltas, self._deltas = self._deltas, []
        return deltas

    def accept(self, choice: int, output: Output) -> None:
        self._news.set()
        if output.failure:
            self._error = self._error or output.failure.error()
        elif (delta := output.delta) and not self._error:
            self.first_output_at = self.first_output_at or time.monotonic()
            self.usage.completion_tokens += len(delta.token_ids)
            if delta.tool_calls and not self._parallel_calls:
                delta.tool_calls = [call for call in delta.tool_calls if call.index == 0]
            self._deltas.append(ChoiceDelta(choice, delta, output.scores))
            self._unfinished -= delta.finish is not None


class _Sequence:
    def __init__(self, owner: Generation, request: Request, quote: Quote, leads: bool) -> None:
        self.quote = quote
        self._owner = owner
        self._choice = owner.choices
        self._leads = leads
        self._started = False
        self._worker = owner.model.workers[quote.target.worker]
        request = msgspec.structs.replace(request, dp_rank=quote.target.dp_rank)
        self._stream = self._worker.open(request, quote.prefill_tokens * leads, self._deliver)
        self._booking = owner.model.router.book(
            quote, pinned=owner.pinned, shares_prefill=not leads
        )

    def close(self, *, finished: bool) -> None:
        self._booking.release()
        self._worker.close(self._stream, finished=finished)

    def _deliver(self, output: Output) -> None:
        if not self._started:
            self._started = True
            self._booking.prefilled()
            if self._leads and output.delta:
                self._owner.usage.cached_tokens += output.cached_tokens
                self._confirm(output.cached_tokens)
        if output.delta is None or output.delta.finish:
            self.close(finished=output.delta is not None)
        self._owner.accept(self._choice, output)

    def _confirm(self, cached_tokens: int) -> None:
        if self._owner.model.router.confirm(self.quote, cached_tokens):
            log.warning(
                "Warning: %s rank %d does not hold what the router expects, so routing suffers. "
                "Its cache may be too small for its queue, or its events wrong; see `dyn verify`.",
                *self.quote.target,
            )
