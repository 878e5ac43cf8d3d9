"""Gets a sequence onto a worker: queueing, routing, reserving load and counting retries.

The dispatcher never looks at a sequence's outputs. `SequenceState` handles those.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Protocol

from msgspec.structs import replace

from dyn_cli.config.limits import FaultToleranceSettings
from dyn_cli.core.blocks import CacheIdentity
from dyn_cli.core.errors import (
    DynError,
    EngineError,
    InvalidRequest,
    RequestError,
    ServiceUnavailable,
)
from dyn_cli.core.kv_transfer import KvTransfer
from dyn_cli.core.media import MediaSpan
from dyn_cli.core.packed import PackedTokens
from dyn_cli.core.request import Request
from dyn_cli.core.revision import RequestVersion
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.models.worker_client import StreamListener
from dyn_cli.frontend.request_record import AttemptKind, AttemptRecord
from dyn_cli.frontend.serving.admission import WaitQueue
from dyn_cli.frontend.serving.attempt import PrefillLeg, WorkerAttempt
from dyn_cli.frontend.serving.holding import HoldingQueue
from dyn_cli.frontend.serving.poison import CrashedAttempt, CrashHistory, PoisonRequestDetector
from dyn_cli.frontend.serving.request import PreparedSequence, RequestContext, RoutingPin
from dyn_cli.frontend.serving.split import SplitPlanner
from dyn_cli.frontend.serving.targets import build_cache_identity, filter_targets, is_restricted
from dyn_cli.frontend.serving.versions import list_versions, narrow_to_version
from dyn_cli.router.router import RouteCandidate

log = logging.getLogger(__name__)


class Dispatchable(StreamListener, Protocol):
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
    failed_handoffs: int
    """The number of splits that have failed since the work last had a first output."""
    expands_media: bool
    attempt_records: list[AttemptRecord]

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

    def send(self, attempt: WorkerAttempt, transfer: KvTransfer | None) -> None:
        """Send the work on the attempt's stream, or raise a `RequestError`."""

    def fail(self, error: DynError) -> None: ...


class RequestDispatcher:
    """Places one model's sequences on its workers, at first and again after a worker is lost."""

    def __init__(
        self,
        model: ServedModel,
        settings: FaultToleranceSettings,
        min_split_tokens: int,
        request_worker: Callable[[], None] = lambda: None,
    ) -> None:
        """`request_worker` asks the launcher for a worker of a model that is loaded on demand."""
        self.model = model
        self.running: set[Dispatchable] = set()
        """The sequences that are on a worker."""
        self.sent_prefill_tokens = 0
        self.split_prefill_tokens = 0
        """The tokens that prefill workers were sent, or would have been sent if they had room."""
        self.split_planner = SplitPlanner(model, min_split_tokens)
        self.splits = Counter(split=0, busy=0, absent=0, oversized=0, failed=0)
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

    def dispatch_beside(self, work: Dispatchable, route: RouteCandidate) -> None:
        """Start a further choice on the rank that has just got its prompt's KV in a handoff.

        That rank may have begun to drain, but it is the one that certainly has the right version.
        """
        work.version = work.context.version
        try:
            self._start_attempt(work, route, time.monotonic(), shares_prefill=True)
        except RequestError as error:
            work.fail(error)

    def recall(self, work: Dispatchable) -> bool:
        """Take `work` out of an engine's queue and hold it, and return whether that was allowed."""
        is_split = work.attempt and work.attempt.prefill_leg
        if is_split or not (self.has_ready_target(work) and self._may_hold(work)):
            return False
        if work.attempt:  # Its prompt is counted again when it is sent again.
            self.sent_prefill_tokens -= work.attempt.reservation.prefill_tokens
        self.release(work)
        self.held.add(work)
        return True

    def confirm_prefill(self, work: Dispatchable, cached_tokens: int) -> int:
        """Record an attempt's first output, and return the cached tokens to tell the client."""
        attempt = work.attempt
        assert attempt
        leg, work.failed_handoffs = attempt.prefill_leg, 0
        self._record_prefill(attempt, None if leg or attempt.shares_prefill else cached_tokens)
        self.held.check_for_room()
        # To the decode worker, the tokens that were computed for this request look cached.
        return cached_tokens if leg is None or leg.cached_tokens is None else leg.cached_tokens

    def retry_handoff(self, work: Dispatchable, error: DynError) -> None:
        """End both halves of a split that has failed, and dispatch `work` again or fail it."""
        # A decode worker also asks for a new handoff after it has begun, which is no failure.
        is_transfer = work.attempt and work.attempt.prefill_leg
        self._give_up_split(
            work, is_failure=bool(is_transfer) and not isinstance(error, InvalidRequest)
        )
        # A decode worker that can compute the prompt reports the error too, if it is the request's.
        is_final = isinstance(error, InvalidRequest) and self.split_planner.needs_handoffs
        if is_final or work.failed_handoffs > self._max_attempts:
            work.fail(error)
        else:
            self.dispatch(work)

    def _give_up_split(self, work: Dispatchable, *, is_failure: bool = True) -> None:
        self.splits["failed"] += is_failure
        work.failed_handoffs += 1
        self.release(work)

    def _on_prefill_worker_lost(self, work: Dispatchable, crashed: WorkerAttempt | None) -> None:
        self._give_up_split(work)
        error = self.record_crash(work, crashed) if crashed else None
        if error:
            work.fail(error)
        else:
            self.dispatch(work)

    def _record_prefill(self, attempt: WorkerAttempt, cached_tokens: int | None) -> None:
        """Count a prompt as done. Check the router's prediction if this rank has computed it."""
        route = attempt.route
        attempt.reservation.finish_prefill()
        attempt.release_sources()
        attempt.counters.requests += 1
        attempt.record.first_output_at = now = time.monotonic()
        attempt.counters.first_token_seconds += now - attempt.record.sent_at
        if cached_tokens is None:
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
            attempt.close(finished=finished)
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
        generating = (each for each in reversed(work.attempt_records) if each.kind == "generate")
        next(generating).migration = cause
        self.dispatch(work)

    def reschedule(self) -> None:
        """Retry the sequences that wait or are on draining workers, after the workers changed."""
        engines = self.model.roster.known_engines
        self._has_versions |= any(e.weights_digest or e.adapter_digests for e in engines)
        self.split_planner.on_workers_changed()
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
        routing_started_at = time.monotonic()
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
                self._start_attempt(
                    work, route, routing_started_at, shares_prefill=shared_route is not None
                )
        except RequestError as error:
            work.fail(error)

    def _list_targets(self, work: Dispatchable) -> tuple[RequestVersion, list[RouteTarget]]:
        adapter = work.request.adapter
        targets = filter_targets(self.model, work.pin, adapter)
        if self.split_planner.needs_handoffs and not work.expands_media:
            targets = self.split_planner.remove_stranded(targets, adapter)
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
        return self.model.router.choose(targets, work.token_ids, _identify_cache(work))

    def _start_attempt(
        self,
        work: Dispatchable,
        route: RouteCandidate,
        routing_started_at: float,
        *,
        shares_prefill: bool,
    ) -> None:
        work.route = route
        prefill_route = self._choose_prefill_route(work, route, shares_prefill=shares_prefill)
        attempt = work.attempt = self._open_attempt(
            work, work, route, routing_started_at, shares_prefill
        )
        self.running.add(work)
        if prefill_route is None:
            self.sent_prefill_tokens += attempt.reservation.prefill_tokens
            work.send(attempt, None if shares_prefill else self._plan_pull(attempt))
            return
        # The decode worker gets the request with the handoff. Its stream is open already, so that
        # the sequence hears if that worker is lost meanwhile, and is not blamed for it.
        attempt.reservation.finish_prefill()
        isolation, attempt.isolation = attempt.isolation, "waiting"

        def send_to_decode_worker(handoff: bytes) -> None:
            attempt.set_isolation(isolation)
            try:
                work.send(attempt, attempt.describe_blocks(handoff=handoff))
            except RequestError as error:
                work.fail(error)

        leg = attempt.prefill_leg = PrefillLeg(
            on_handoff=send_to_decode_worker,
            on_computed=self._record_prefill,
            on_error=partial(self.retry_handoff, work),
            on_lost=partial(self._on_prefill_worker_lost, work),
        )
        leg.attempt = self._open_attempt(
            work, leg, prefill_route, routing_started_at, shares_prefill=False
        )
        transfer = self._plan_pull(leg.attempt) or leg.attempt.describe_blocks()
        work.send(leg.attempt, replace(transfer, prefills_only=True))

    def _choose_prefill_route(
        self, work: Dispatchable, route: RouteCandidate, *, shares_prefill: bool
    ) -> RouteCandidate | None:
        """Return the prefill worker's route if `work` is to be split, and count the decision."""
        if self.model.workers[route.target.worker].role != "decode" or work.expands_media:
            return None
        prefers_local = shares_prefill or bool(work.failed_handoffs)
        prefill, reason = self.split_planner.decide(
            work.request, work.token_ids, _identify_cache(work), route, prefers_local=prefers_local
        )
        if reason == "oversized":
            self.splits[reason] += 1
        elif prefill or reason in ("busy", "absent"):
            self.splits["split" if prefill else reason] += 1
            self.split_prefill_tokens += (prefill or route).prefill_tokens
        return prefill

    def _open_attempt(
        self,
        work: Dispatchable,
        listener: StreamListener,
        route: RouteCandidate,
        routing_started_at: float,
        shares_prefill: bool,
    ) -> WorkerAttempt:
        model, target = self.model, route.target
        worker = model.workers[target.worker]
        pinned = is_restricted(model, work.pin, work.request.adapter)
        reservation = model.router.reserve(route, pinned=pinned, shares_prefill=shares_prefill)
        counters = worker.rank_counters[target.dp_rank]
        stream_id = worker.open_stream(listener)
        kind: AttemptKind = "prefill" if worker.role == "prefill" else "generate"
        record = AttemptRecord(
            target, kind, routing_started_at, time.monotonic(), route.cached_tokens
        )
        work.attempt_records.append(record)
        attempt = WorkerAttempt(
            worker, stream_id, route, reservation, shares_prefill, counters, record
        )
        if self.poison_detector.is_suspect(work.crash_history):
            attempt.isolation = "waiting"  # until the worker says otherwise, it may be dead
        return attempt

    def _plan_pull(self, attempt: WorkerAttempt) -> KvTransfer | None:
        peer = attempt.route.peer
        return attempt.plan_pull(self.model.workers[peer.worker]) if peer else None


def _identify_cache(work: Dispatchable) -> CacheIdentity:
    return build_cache_identity(work.version.apply(work.request), work.media_spans)


def _has_output(work: Dispatchable) -> bool:
    """Return whether `work` or another choice of its request has output. All need one version."""
    context = work.context
    return work.has_output or (context.has_several_sequences and bool(context.first_output_at))
