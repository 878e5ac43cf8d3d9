"""Gets a sequence onto a worker: queueing, routing, reserving load and counting retries.

The dispatcher never looks at a sequence's outputs. `SequenceState` handles those.
"""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from dyn_cli.config.limits import FaultToleranceSettings
from dyn_cli.core.blocks import CacheIdentity
from dyn_cli.core.errors import (
    DynError,
    EngineError,
    InvalidRequest,
    RequestError,
    ServiceUnavailable,
)
from dyn_cli.core.media import MediaSpan
from dyn_cli.core.packed import PackedTokens
from dyn_cli.core.request import Request
from dyn_cli.core.revision import RequestVersion
from dyn_cli.core.routing import LoadReservation, RouteTarget
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.models.worker_client import RankCounters, WorkerClient
from dyn_cli.frontend.serving.admission import WaitQueue
from dyn_cli.frontend.serving.holding import HoldingQueue
from dyn_cli.frontend.serving.poison import CrashedAttempt, CrashHistory, PoisonRequestDetector
from dyn_cli.frontend.serving.request import PreparedSequence, RequestContext, RoutingPin
from dyn_cli.frontend.serving.versions import list_versions, narrow_to_version
from dyn_cli.ipc.link import IsolationState
from dyn_cli.router.router import RouteCandidate

log = logging.getLogger(__name__)


@dataclass(slots=True)
class WorkerAttempt:
    """One run of a sequence on one worker."""

    worker: WorkerClient
    stream_id: int
    reservation: LoadReservation
    shares_prefill: bool
    """Whether another choice of the same prompt is charged for the prefill on this rank."""
    counters: RankCounters
    sent_at: float
    num_outputs: int = 0
    isolation: IsolationState = "started"
    started_at: float = field(default_factory=time.monotonic)
    """The time at which the worker stopped holding the sequence back, if it ever did."""


class Dispatchable(Protocol):
    """Work that the dispatcher can place on a worker. The dispatcher sets `route` and `attempt`."""

    request: Request
    prompt_ids: PackedTokens
    media_spans: Sequence[MediaSpan]
    context: RequestContext
    pin: RoutingPin
    crash_history: CrashHistory
    route: RouteCandidate | None
    """The router's latest decision."""
    attempt: WorkerAttempt | None
    """None while the work waits, and after it has ended."""
    version: RequestVersion
    """The version of the latest attempt."""

    @property
    def token_ids(self) -> PackedTokens:
        """The tokens that the next worker has to prefill or find in its cache."""

    @property
    def num_tokens(self) -> int:
        """The length of `token_ids`, without building them."""

    @property
    def has_output(self) -> bool: ...

    def discard_output(self) -> bool:
        """Forget the output so far and return True, unless the client already has some of it."""

    def open_stream(self, worker: WorkerClient, dp_rank: int, prefill_tokens: int) -> int:
        """Send the work to `worker` and return the stream's id, or raise a `RequestError`."""

    def fail(self, error: DynError) -> None: ...


class RequestDispatcher:
    """Places one model's sequences on its workers, at first and again after a worker is lost."""

    def __init__(
        self,
        model: ServedModel,
        settings: FaultToleranceSettings,
        request_worker: Callable[[], None] = lambda: None,
    ) -> None:
        """`request_worker` asks the launcher for a worker of a model that is loaded on demand."""
        self.model = model
        self.running: set[Dispatchable] = set()
        """The sequences that are on a worker."""
        self.sent_prefill_tokens = 0
        self.last_active_at = time.monotonic()
        self.waiting: WaitQueue[Dispatchable] = WaitQueue(settings.wait_timeout_s)
        """The sequences whose workers are all down."""
        self.held: HoldingQueue[Dispatchable] = HoldingQueue(model, self._place)
        """The new sequences that came while every rank was full."""
        self.poison_detector = PoisonRequestDetector(settings.max_tries)
        self.migrations = Counter(crash=0, drain=0)
        self._max_attempts = settings.max_tries
        self._load_timeout_s = settings.startup_timeout_s
        self._request_worker = request_worker
        self._has_versions = False
        """Whether the weights or an adapter have ever changed. Until then, routing skips that."""

    def dispatch(self, work: Dispatchable, shared_route: RouteCandidate | None = None) -> None:
        """Start `work` on the best worker, make it wait, or fail it if no worker can ever run it.

        `shared_route` is the route of another choice of the same prompt, which `work` follows so
        that the prompt is prefilled once.
        """
        self.held.watch_for_competition(work)
        self._place(work, shared_route, may_hold=self._may_hold(work))

    def recall(self, work: Dispatchable) -> bool:
        """Take `work` out of an engine's queue and hold it, and return whether that was allowed."""
        if not (self.has_ready_target(work) and self._may_hold(work)):
            return False
        if work.attempt:  # Its prompt is counted again when it is sent again.
            self.sent_prefill_tokens -= work.attempt.reservation.prefill_tokens
        self.release(work)
        self.held.add(work)
        return True

    def confirm_prefill(self, work: Dispatchable, cached_tokens: int) -> None:
        """Record an attempt's first output, and check the router's prediction of its cache hit."""
        attempt, route = work.attempt, work.route
        assert attempt
        assert route
        attempt.reservation.finish_prefill()
        self.held.check_for_room()
        attempt.counters.requests += 1
        attempt.counters.first_token_seconds += time.monotonic() - attempt.sent_at
        if attempt.shares_prefill:
            return
        attempt.counters.prompt_tokens += route.prompt_tokens
        if self.model.router.record_cached_tokens(route, cached_tokens):
            log.warning(
                "%s rank %d does not hold what the router expects in its prefix cache, so routing "
                "is less effective. The cache may be too small for the rank's queue, or its KV "
                "events may be wrong; run `dyn verify`.",
                *route.target,
            )

    def release(self, work: Dispatchable, *, finished: bool = False) -> None:
        """End the wait or the attempt, aborting it unless `finished`. A repeat does nothing."""
        self.waiting.discard(work)
        self.held.discard(work)
        attempt, work.attempt = work.attempt, None
        if attempt:
            self.running.remove(work)
            self.last_active_at = time.monotonic()
            attempt.reservation.release()
            attempt.worker.close_stream(attempt.stream_id, finished=finished)
            self.held.check_for_room()

    def has_ready_target(self, work: Dispatchable) -> bool:
        """Return whether some worker could start `work` now."""
        try:
            return bool(self._list_targets(work)[1])
        except RequestError:
            return False

    def record_crash(self, work: Dispatchable, attempt: WorkerAttempt) -> RequestError | None:
        """Count a crash against `work`. Return the error to fail it with, or None to retry."""
        duration_s = time.monotonic() - attempt.started_at
        crashed = CrashedAttempt(attempt.worker, attempt.num_outputs, duration_s, attempt.isolation)
        sequence = PreparedSequence(work.request, work.prompt_ids)
        verdict = self.poison_detector.record_crash(work.crash_history, sequence, crashed)
        if verdict == "retry":
            return None
        cause = (
            f"{attempt.worker.id} was lost while it served this request, which has used all of its "
            f"attempts (--dyn-max-tries is {self._max_attempts})."
        )
        if verdict == "poison":
            log.warning("Request %s crashes engines, so it has failed.", work.request.id)
            return EngineError(f"{cause} The request seems to crash engines. See the server's log.")
        return ServiceUnavailable(f"{cause} Retry the request.")

    def migrate(self, work: Dispatchable, cause: Literal["crash", "drain"]) -> None:
        """Dispatch `work` again, after it was released from a worker that crashed or drains."""
        self.migrations[cause] += 1
        self.dispatch(work)

    def reschedule(self) -> None:
        """Retry the sequences that wait or are on draining workers, after the workers changed."""
        engines = filter(None, (worker.engine for worker in self.model.workers.values()))
        self._has_versions |= any(e.weights_digest or e.adapter_digests for e in engines)
        self._dispatch_waiting()
        for worker in self.model.workers.values():
            worker.migrate_all()
        self.held.on_workers_changed()

    def stop_waiting(self, reason: str) -> None:
        """Fail every sequence that has to wait, now or later, because no worker will come back."""
        self.waiting.close(reason)
        self._dispatch_waiting()

    def _dispatch_waiting(self) -> None:
        # Suspects go first, so that the worker holds the others back while it tries them.
        is_suspect = self.poison_detector.is_suspect
        for work in sorted(self.waiting, key=lambda work: not is_suspect(work.crash_history)):
            self.dispatch(work)

    def _place(
        self, work: Dispatchable, shared_route: RouteCandidate | None = None, may_hold: bool = False
    ) -> None:
        try:
            self._restart_if_version_is_gone(work)
            version, targets = self._list_targets(work)
            if not targets:
                self._wait_for_worker(work)
                return
            self.waiting.discard(work)
            if shared_route and shared_route.target not in targets:
                shared_route = None
            work.version = version
            if may_hold and (self.held or not self.held.has_room(targets)):
                self.held.add(work)
            else:
                route = shared_route or self._choose_route(work, targets)
                work.context.version = version
                self._start_attempt(work, route, shares_prefill=shared_route is not None)
        except RequestError as error:
            work.fail(error)

    def _list_targets(self, work: Dispatchable) -> tuple[RequestVersion, list[RouteTarget]]:
        adapter = work.request.adapter
        targets = filter_targets(self.model, work.pin, adapter)
        if not (targets and self._has_versions):
            return work.version, targets
        context = work.context
        is_bound = _has_output(work) or (
            context.has_several_sequences and any(each.context is context for each in self.running)
        )
        kept = context.version if is_bound else None
        return narrow_to_version(self.model, targets, adapter, kept)

    def _restart_if_version_is_gone(self, work: Dispatchable) -> None:
        if not (self._has_versions and _has_output(work)):
            return
        versions = list_versions(self.model, work.request.adapter).values()
        if not versions or work.context.version in versions:
            return
        if work.context.has_several_sequences or not work.discard_output():
            raise ServiceUnavailable(
                "No worker still has the version of the weights or of the LoRA adapter that began "
                "this response. Retry the request."
            )

    def _wait_for_worker(self, work: Dispatchable) -> None:
        is_first, on_demand = not self.waiting, self.model.on_demand
        self.waiting.add(work, extra_s=self._load_timeout_s if on_demand else 0)
        if is_first and on_demand:
            self._request_worker()

    def _may_hold(self, work: Dispatchable) -> bool:
        """Return whether `work` is new. A stream that is underway must not pause for new ones."""
        return not (work.has_output or self.poison_detector.is_suspect(work.crash_history))

    def _choose_route(self, work: Dispatchable, targets: list[RouteTarget]) -> RouteCandidate:
        identity = build_cache_identity(work.version.apply(work.request), work.media_spans)
        return self.model.router.choose(targets, work.token_ids, identity)

    def _start_attempt(
        self, work: Dispatchable, route: RouteCandidate, *, shares_prefill: bool
    ) -> None:
        model, target = self.model, route.target
        worker = model.workers[target.worker]
        work.route = route
        prefill_tokens = 0 if shares_prefill else route.prefill_tokens
        stream_id = work.open_stream(worker, target.dp_rank, prefill_tokens)
        pinned = _is_restricted(model, work.pin, work.request.adapter)
        reservation = model.router.reserve(route, pinned=pinned, shares_prefill=shares_prefill)
        self.running.add(work)
        self.sent_prefill_tokens += prefill_tokens
        counters = worker.rank_counters[target.dp_rank]
        work.attempt = WorkerAttempt(
            worker, stream_id, reservation, shares_prefill, counters, time.monotonic()
        )
        if self.poison_detector.is_suspect(work.crash_history):
            work.attempt.isolation = "waiting"  # until the worker says otherwise, it may be dead


def _has_output(work: Dispatchable) -> bool:
    """Return whether `work` or another choice of its request has output. All need one version."""
    context = work.context
    return work.has_output or (context.has_several_sequences and bool(context.first_output_at))


def filter_targets(model: ServedModel, pin: RoutingPin, adapter: str | None) -> list[RouteTarget]:
    """Return the ready ranks that may take a request with this pin and LoRA adapter.

    The list is empty while the suitable workers are down. Raises if none of them will come back.
    """
    if model.is_abandoned:
        raise ServiceUnavailable(
            f"{model.card.name} is no longer served: its last worker has left."
        )
    if pin.worker is not None and pin.worker not in model.workers:
        raise InvalidRequest(
            f"There is no worker {pin.worker!r}. Use one of: {', '.join(model.workers)}.",
            "dyn.worker",
        )
    workers = [worker for worker in model.usable_workers if pin.worker in (None, worker.id)]
    if not workers and model.on_demand and model.is_loadable:
        if model.on_demand.failure:
            raise ServiceUnavailable(
                f"{model.card.name} failed to load: {model.on_demand.failure} See the server's log."
            )
        return []
    if not workers:
        raise ServiceUnavailable(
            f"{pin.worker or 'Every worker'} is unable to serve, because it has not started or "
            "has crashed too often to be restarted. See /dyn/status and the server's log."
        )
    if adapter is not None:
        workers = [w for w in workers if w.engine and adapter in w.engine.adapters]
        if not workers:
            raise ServiceUnavailable(
                f"No worker that could take this request has the LoRA adapter {adapter}."
            )
    targets = [target for w in workers if w.state == "ready" for target in w.targets]
    if pin.dp_rank is None:
        return targets
    num_ranks = max(w.engine.dp_size for w in workers if w.engine)
    if not 0 <= pin.dp_rank < num_ranks:
        raise InvalidRequest(f"dyn.dp_rank must be from 0 to {num_ranks - 1}.", "dyn.dp_rank")
    return [target for target in targets if target.dp_rank == pin.dp_rank]


def build_cache_identity(request: Request, media: Sequence[MediaSpan]) -> CacheIdentity:
    """Return what decides, beside its tokens, which cached blocks a request can reuse."""
    if request.sampling.prompt_logprobs is not None:
        # Engines bypass the prefix cache for prompt logprobs, so nothing may match.
        return CacheIdentity(secrets.token_hex(16))
    return CacheIdentity(request.cache_salt, request.adapter, media)


def _is_restricted(model: ServedModel, pin: RoutingPin, adapter: str | None) -> bool:
    """Return whether the pin or the adapter rules out any of the model's ready ranks."""
    if pin.worker is None and pin.dp_rank is None and adapter is None:
        return False
    return len(filter_targets(model, pin, adapter)) < len(filter_targets(model, RoutingPin(), None))
