"""One answer, on whichever workers it takes to finish it."""

import logging
import time
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from dyn_cli.core.errors import (
    DynError,
    EngineError,
    MigrationFailed,
    RequestError,
    ServiceUnavailable,
)
from dyn_cli.core.request import Delta, Request
from dyn_cli.core.routing import LoadReservation
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.models.worker_client import RankCounters, WorkerClient
from dyn_cli.frontend.serving.emitted_output import EmittedOutput
from dyn_cli.frontend.serving.request import Pin
from dyn_cli.frontend.serving.targets import cache_root, filter_targets, is_narrowed
from dyn_cli.ipc.link import SequenceOutput
from dyn_cli.router.router import RouteCandidate

log = logging.getLogger(__name__)


class Owner(Protocol):
    model: ServedModel
    pin: Pin

    def accept(self, sequence: "SequenceState", delta: Delta, output: SequenceOutput) -> None: ...

    def fail(self, error: DynError) -> None: ...

    def retract(self, sequence: "SequenceState") -> bool:
        """Forgets its deltas, unless some have gone to the client."""


@dataclass(slots=True)
class Attempt:
    worker: WorkerClient
    stream: int
    reservation: LoadReservation
    leads: bool
    """It is the one that prefills, of those that share a decision."""
    tally: RankCounters
    sent_at: float
    outputs: int = 0


class SequenceState:
    def __init__(self, owner: Owner, choice: int, request: Request) -> None:
        self.choice = choice
        self.request = request
        self.transcript = EmittedOutput()
        self.quote: RouteCandidate | None = None
        """The router's latest decision."""
        self._owner = owner
        self._model = owner.model
        self._try: Attempt | None = None
        self._suspects = owner.model.suspects
        self._record = self._suspects.admit(request)

    def dispatch(self, like: RouteCandidate | None = None) -> None:
        """Starts it, or has it wait. `like` is the decision for another answer to its prompt."""
        model, pin, request = self._model, self._owner.pin, self.request
        if self._suspects.must_wait(self._record):
            return model.waiting.enter(self)
        if like:
            return self._start(like, leads=False)
        try:
            targets = filter_targets(model, pin, request.adapter)
        except RequestError as error:
            return self.fail(error)
        if not targets:
            return model.waiting.enter(self)
        model.waiting.leave(self)
        token_ids = request.token_ids
        if self.transcript.token_ids:
            token_ids = token_ids + self.transcript.token_ids
        return self._start(model.router.choose(targets, token_ids, cache_root(request)), leads=True)

    def close(self, *, finished: bool = False) -> None:
        self._model.waiting.leave(self)
        if current := self._try:
            self._try = None
            current.reservation.release()
            current.worker.close(current.stream, finished=finished)
            self._suspects.release(self._record)

    def fail(self, error: DynError) -> None:
        self.close()
        self._owner.fail(error)

    def deliver(self, output: SequenceOutput) -> None:
        current, delta = self._try, output.delta
        assert current
        if delta is None:
            assert output.failure
            if isinstance(error := output.failure.error(), MigrationFailed):
                self.close(finished=True)
                return self._start_over(str(error))
            return self.fail(error)
        current.outputs += 1
        current.tally.output_tokens += len(delta.token_ids)
        if current.outputs == 1:
            self._confirm(current, output.cached_tokens)
        elif current.outputs == self._record.probation_outputs:
            self._suspects.release(self._record)
        if delta.finish:
            self.close(finished=True)
        self.transcript.add(delta)
        return self._owner.accept(self, delta, output)

    def leave_if_easy(self) -> None:
        """It stays if it has nowhere to go yet, or if a move would change it."""
        assert self._try
        try:
            has_somewhere = bool(filter_targets(self._model, self._owner.pin, self.request.adapter))
        except RequestError:
            return
        needed = len(self.request.token_ids) + self.request.sampling.max_tokens
        fits = has_somewhere and needed <= self._model.context_length
        if fits and (not self.transcript.deltas or self._resumes_exactly()):
            self.close()
            self._model.moves["drain"] += 1
            self.dispatch()

    def survive(self, *, crashed: bool) -> None:
        assert self._try
        worker, outputs = self._try.worker.id, self._try.outputs
        self.close()
        if crashed:
            total = self.transcript.deltas
            verdict = self._suspects.judge(self._record, self.request, worker, outputs, total)
            if verdict != "goes on":
                limit = self._model.fault_tolerance.max_tries
                return self.fail(_out_of_tries(worker, limit, verdict == "guilty"))
        # To start over is exact, where to go on would be only close.
        is_exact = self._resumes_exactly() or self._retract()
        if self.request.structured_outputs and not is_exact:
            return self.fail(_unresumable("its engine cannot start in the middle of a grammar"))
        self._model.moves["crash" if crashed else "drain"] += 1
        return self.dispatch()

    def _start(self, quote: RouteCandidate, *, leads: bool) -> None:
        model, self.quote = self._model, quote
        worker, request = model.workers[quote.target.worker], self.request
        assert worker.engine
        if (
            room := worker.engine.context_length - len(request.token_ids)
        ) < request.sampling.max_tokens:
            # A reload has shortened the context since the request was checked.
            if room <= len(self.transcript.token_ids):
                return self.fail(_unresumable("it is too long for the context that is left"))
            request = _shortened(request, room)
        if request.dp_rank != quote.target.dp_rank:
            request = replace(request, dp_rank=quote.target.dp_rank)
        stream = worker.open(self, request, quote.prefill_tokens * leads, self.transcript.joined())
        pinned = is_narrowed(model, self._owner.pin, request.adapter)
        reservation = model.router.reserve(quote, pinned=pinned, shares_prefill=not leads)
        tally = worker.tallies[request.dp_rank]
        self._try = Attempt(worker, stream, reservation, leads, tally, time.monotonic())
        return self._suspects.note_start(self._record, worker.id)

    def _start_over(self, reason: str) -> None:
        if self.transcript.deltas and self._retract():
            self.dispatch()
        else:
            self.fail(_unresumable(reason))

    def _retract(self) -> bool:
        if retracted := self._owner.retract(self):
            self.transcript = EmittedOutput()
        return retracted

    def _resumes_exactly(self) -> bool:
        """An engine that takes the answer so far for prompt forgets that it had drawn it."""
        sampling = self.request.sampling
        is_seeded = sampling.seed is not None and sampling.temperature > 0
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty
        if not (is_seeded or has_penalty or self.request.structured_outputs):
            return True
        return all(w.engine.resumes for w in self._model.workers.values() if w.engine)

    def _confirm(self, current: Attempt, cached_tokens: int) -> None:
        assert self.quote
        current.reservation.prefilled()
        current.tally.requests += 1
        current.tally.prompt_tokens += self.quote.prompt_tokens * current.leads
        current.tally.first_token_seconds += time.monotonic() - current.sent_at
        if current.leads and self._model.router.confirm(self.quote, cached_tokens):
            log.warning(
                "%s rank %d does not hold what the router expects, so routing suffers. "
                "Its cache may be too small for its queue, or its events wrong; see `dyn verify`.",
                *self.quote.target,
            )


def _shortened(request: Request, max_tokens: int) -> Request:
    min_tokens = min(request.sampling.min_tokens, max_tokens)
    sampling = replace(request.sampling, max_tokens=max_tokens, min_tokens=min_tokens)
    return replace(request, sampling=sampling)


def _unresumable(reason: str) -> RequestError:
    return ServiceUnavailable(
        f"A worker was lost, and this answer cannot go on: {reason}. Send it again."
    )


def _out_of_tries(worker: str, limit: int, is_guilty: bool) -> RequestError:
    lost = f"{worker} was lost while it served this request, and --dyn-max-tries is {limit}."
    if is_guilty:
        return EngineError(f"{lost} The request seems to kill engines; the server's log has more.")
    return ServiceUnavailable(f"{lost} Send it again.")
