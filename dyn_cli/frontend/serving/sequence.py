"""One sequence's outputs, and whether the sequence can continue on another worker."""

from typing import Protocol

from msgspec.structs import replace

from dyn_cli.core.errors import (
    DynError,
    EngineError,
    HandoffFailed,
    MigrationFailed,
    PromptTooLong,
    ServiceUnavailable,
)
from dyn_cli.core.kv_transfer import KvTransfer
from dyn_cli.core.packed import PackedTokens, pack_tokens
from dyn_cli.core.request import Delta, Request, ToolCallDelta, join_calls
from dyn_cli.core.revision import RequestVersion
from dyn_cli.frontend.serving.attempt import WorkerAttempt
from dyn_cli.frontend.serving.dispatcher import RequestDispatcher
from dyn_cli.frontend.serving.request import PreparedSequence, RequestContext, RoutingPin
from dyn_cli.ipc.link import IsolationState, SequenceOutput
from dyn_cli.router.router import RouteCandidate

_DELTAS_PER_JOIN = 256  # a string for each token would take 60 bytes


class EmittedOutput:
    """A sequence's output so far, kept so that another worker can continue it.

    The `Delta` objects themselves are not kept: the garbage collector would scan them repeatedly.
    """

    def __init__(self) -> None:
        self.num_deltas = 0
        self.token_ids = pack_tokens()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCallDelta] = []

    def add(self, delta: Delta) -> None:
        self.num_deltas += 1
        self.token_ids.fromlist(delta.token_ids)
        if delta.content:
            self._content.append(delta.content)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
        if delta.tool_calls:
            self._calls += delta.tool_calls
        if not self.num_deltas % _DELTAS_PER_JOIN:
            for pieces in (self._content, self._reasoning):
                recent = pieces[self.num_deltas // _DELTAS_PER_JOIN - 1 :]
                pieces[len(pieces) - len(recent) :] = ["".join(recent)]

    def join(self) -> Delta | None:
        """Return all of the output as one delta, or None if there has been none."""
        if not self.num_deltas:
            return None
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        return Delta(self.token_ids.tolist(), content, None, reasoning, join_calls(self._calls))


class SequenceOwner(Protocol):
    """The `Generation` that a sequence belongs to."""

    def add_delta(
        self, sequence: "SequenceState", delta: Delta, output: SequenceOutput
    ) -> None: ...

    def fail(self, error: DynError) -> None: ...

    def discard_deltas(self, sequence: "SequenceState") -> bool:
        """Drop the sequence's deltas and return True, unless the client already has some."""


class SequenceState:
    """One choice of a request, across however many workers it takes to finish.

    The dispatcher sees it as a `Dispatchable`, and a worker client as a `StreamListener`.
    """

    def __init__(
        self,
        owner: SequenceOwner,
        dispatcher: RequestDispatcher,
        choice: int,
        prepared: PreparedSequence,
        pin: RoutingPin,
        context: RequestContext,
    ) -> None:
        self.context = context
        self.choice = choice
        self.request, self.prompt_ids = prepared.request, prepared.prompt_ids
        self.media_spans = prepared.media_spans
        self.pin = pin
        self.emitted = EmittedOutput()
        self.crash_history = dispatcher.poison_detector.admit(prepared)
        self.route: RouteCandidate | None = None
        self.attempt: WorkerAttempt | None = None
        self.version = RequestVersion()
        self.weight_version = ""
        """The label of the weights in `version`."""
        self._tokenizer_digest = dispatcher.model.card.tokenizer_digest
        self._may_merge_outputs = prepared.may_merge_outputs
        self.expands_media = prepared.expands_media
        self.failed_handoffs = 0
        is_reported = choice == 0 and not prepared.expands_media
        self.attempt_records = context.record.attempts if is_reported else []
        self._owner = owner
        self._dispatcher = dispatcher

    @property
    def token_ids(self) -> PackedTokens:
        """The prompt, followed by the tokens generated so far."""
        generated = self.emitted.token_ids
        return self.prompt_ids + generated if generated else self.prompt_ids

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.emitted.token_ids)

    @property
    def has_output(self) -> bool:
        return bool(self.emitted.num_deltas)

    @property
    def is_split(self) -> bool:
        return bool(self.attempt and self.attempt.prefill)

    def send(self, attempt: WorkerAttempt, transfer: KvTransfer | None) -> None:
        worker, dp_rank = attempt.worker, attempt.route.target.dp_rank
        request = self.version.apply(self.request)
        assert worker.engine
        if self._tokenizer_digest != self._dispatcher.model.card.tokenizer_digest:
            raise _build_migration_error("a reload has put another model under its name")
        self.weight_version = worker.engine.weight_version
        room = worker.engine.context_length - len(self.prompt_ids)
        if room < request.sampling.max_tokens and not request.pooling:
            # The request was validated before a reload, or before the model's first worker ran.
            if room <= 0 and not self.has_output:
                raise PromptTooLong(len(self.prompt_ids), worker.engine.context_length)
            if room <= len(self.emitted.token_ids):
                raise _build_migration_error("it is too long for the new worker's context")
            request = _limit_max_tokens(request, room)
        if self.context.record.trace_headers:
            request = replace(request, trace_headers=self.context.record.trace_headers)
        if request.dp_rank != dp_rank:
            request = replace(request, dp_rank=dp_rank)
        if request.sampling.priority and "priority" in worker.engine.refusals:
            request = replace(request, sampling=replace(request.sampling, priority=0))
        is_suspect = self._dispatcher.poison_detector.is_suspect(self.crash_history)
        # After a crash, the count of outputs must show whether the next one is at the same point.
        may_merge = self._may_merge_outputs and not self.crash_history.total
        emitted = self.emitted.join()
        worker.send_request(
            attempt.stream_id,
            request,
            self.prompt_ids,
            attempt.reservation.prefill_tokens,
            emitted,
            is_suspect=is_suspect,
            may_merge=may_merge,
            expands_media=self.expands_media,
            transfer=transfer,
        )

    def on_isolation_changed(self, state: IsolationState) -> None:
        assert self.attempt
        self.attempt.set_isolation(state)

    def on_output(self, output: SequenceOutput) -> None:
        """Pass one output to the owner. This runs for every token, so keep it short."""
        attempt, delta = self.attempt, output.delta
        assert attempt
        if delta is None:
            assert output.failure
            self._on_error(output.failure.to_error())
            return
        attempt.num_outputs += 1
        attempt.counters.output_tokens += len(delta.token_ids)
        if attempt.num_outputs == 1 and not self.expands_media:
            output.cached_tokens = self._dispatcher.confirm_prefill(self, output.cached_tokens)
        if delta.finish:
            self._dispatcher.release(self, finished=True)
        self.emitted.add(delta)
        self._owner.add_delta(self, delta, output)

    def try_migrate(self) -> None:
        """Migrate off a draining worker, if another is ready and the output would be identical."""
        attempt, dispatcher = self.attempt, self._dispatcher
        if not (attempt and dispatcher.has_ready_target(self)):
            return
        max_length = len(self.prompt_ids) + self.request.sampling.max_tokens
        fits = max_length <= dispatcher.model.context_length
        if fits and (not self.emitted.num_deltas or self._can_resume_exactly()):
            dispatcher.release(self)
            dispatcher.migrate(self, attempt, "drain")

    def try_recall(self, dp_rank: int) -> bool:
        """Leave this rank's queue to be routed again, unless the sequence has begun. Say which."""
        is_queued = self.route and self.route.target.dp_rank == dp_rank and not self.has_output
        return bool(is_queued) and self._dispatcher.recall(self)

    def on_worker_lost(self, *, crashed: bool) -> None:
        """Migrate to another worker, or fail if that is impossible or no attempts are left."""
        attempt, dispatcher = self.attempt, self._dispatcher
        assert attempt
        dispatcher.release(self)
        error = dispatcher.record_crash(self, attempt) if crashed else None
        if error:
            self.fail(error)
            return
        # If resuming would change the output, starting over is better while that is still possible.
        if not self._can_resume_exactly():
            self.discard_output()
        dispatcher.migrate(self, attempt, "crash" if crashed else "drain")

    def fail(self, error: DynError) -> None:
        self._dispatcher.release(self)
        self._owner.fail(error)

    def _on_error(self, error: DynError) -> None:
        if isinstance(error, MigrationFailed):
            self._start_over(error)
        elif isinstance(error, HandoffFailed) or (self.is_split and isinstance(error, EngineError)):
            self._dispatcher.retry_handoff(self, error)
        else:
            self.fail(error)

    def _start_over(self, error: MigrationFailed) -> None:
        """Start from the prompt if possible, as the new worker cannot continue from the output."""
        self._dispatcher.release(self, finished=True)
        if self.emitted.num_deltas and self.discard_output():
            self._dispatcher.dispatch(self)
        else:
            self.fail(_build_migration_error(str(error)))

    def discard_output(self) -> bool:
        """Forget the output so far and return True, unless the client already has some of it."""
        is_discarded = self._owner.discard_deltas(self)
        if is_discarded:
            self.emitted = EmittedOutput()
        return is_discarded

    def _can_resume_exactly(self) -> bool:
        """Return whether another worker would continue exactly as the current one would have.

        An engine without `resumes` receives the generated tokens as part of the prompt, which
        resets the state of a seeded sampler, of the penalties and of `bad_words`. A grammar's state
        is then kept by the worker, which is slower.
        """
        sampling = self.request.sampling
        is_seeded = sampling.seed is not None and sampling.temperature > 0
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty
        if not (is_seeded or has_penalty or sampling.bad_words or self.request.structured_outputs):
            return True
        return all(engine.resumes for engine in self._dispatcher.model.roster.known_engines)


def _limit_max_tokens(request: Request, max_tokens: int) -> Request:
    min_tokens = min(request.sampling.min_tokens, max_tokens)
    sampling = replace(request.sampling, max_tokens=max_tokens, min_tokens=min_tokens)
    return replace(request, sampling=sampling)


def _build_migration_error(reason: str) -> ServiceUnavailable:
    return ServiceUnavailable(
        f"A worker was lost, and this response cannot migrate to another: {reason}. "
        "Retry the request."
    )
