"""Gets a sequence onto a worker: queueing, routing, reserving load and counting retries.

The dispatcher never looks at a sequence's outputs. `SequenceState` handles those.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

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
from dyn_cli.core.revision import RequestVersion
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.models.worker_client import StreamListener
from dyn_cli.frontend.request_record import AttemptKind, AttemptRecord
from dyn_cli.frontend.serving.admission import WaitQueue
from dyn_cli.frontend.serving.attempt import WorkerAttempt
from dyn_cli.frontend.serving.dispatchable import Dispatchable
from dyn_cli.frontend.serving.holding import HoldingQueue
from dyn_cli.frontend.serving.poison import CrashedAttempt, PoisonRequestDetector
from dyn_cli.frontend.serving.prefill_leg import PrefillLeg
from dyn_cli.frontend.serving.request import PreparedSequence
from dyn_cli.frontend.serving.split import SplitPlanner
from dyn_cli.frontend.serving.targets import build_cache_identity, filter_targets, is_restricted
from dyn_cli.frontend.serving.versions import list_versions, narrow_to_version
from dyn_cli.router.router import RouteCandidate

log = logging.getLogger(__name__)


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
        self.split_planner = SplitPlanner(model, min_split_tokens)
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
        self._seen_digests: set[str] = set()
        """The weights and adapters that were loaded while serving. Routing is simpler without."""

    def dispatch(self, work: Dispatchable, shared_route: RouteCandidate | None = None) -> None:
        """Start `work` on the best worker, make it wait, or fail it if no worker can ever run it.

        `shared_route` is the route of another choice of the same prompt, which `work` follows so
        that the prompt is prefilled once.
        """
        if not work.expands_media:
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
        if work.is_split or not (self.has_ready_target(work) and self._may_hold(work)):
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
        work.failed_handoffs = 0
        has_computed = not (attempt.prefill or attempt.shares_prefill)
        self.record_prefill(attempt, cached_tokens if has_computed else None)
        self.held.check_for_room()
        # To the decode worker, the tokens that were computed for this request look cached.
        on_prefill_worker = attempt.prefill_cached_tokens
        return cached_tokens if on_prefill_worker is None else on_prefill_worker

    def retry_handoff(self, work: Dispatchable, error: DynError) -> None:
        """End both halves of a split that has failed, and dispatch `work` again or fail it."""
        # A decode worker also asks for a new handoff after it has begun, which is no failure.
        self._give_up_split(
            work, is_failure=work.is_split and not isinstance(error, InvalidRequest)
        )
        # A decode worker that can compute the prompt reports the error too, if it is the request's.
        is_final = isinstance(error, InvalidRequest) and self.split_planner.needs_handoffs
        if is_final or work.failed_handoffs > self._max_attempts:
            work.fail(error)
        else:
            self.dispatch(work)

    def _give_up_split(self, work: Dispatchable, *, is_failure: bool = True) -> None:
        self.split_planner.outcomes["failed"] += is_failure
        work.failed_handoffs += 1
        self.release(work)

    def on_prefill_worker_lost(self, work: Dispatchable, crashed: WorkerAttempt | None) -> None:
        """Dispatch `work` again or fail it. `crashed` is None if the worker has only drained."""
        self._give_up_split(work)
        error = self.record_crash(work, crashed) if crashed else None
        if error:
            work.fail(error)
        else:
            self.dispatch(work)

    def record_prefill(self, attempt: WorkerAttempt, cached_tokens: int | None) -> None:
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

    def migrate(
        self, work: Dispatchable, left: WorkerAttempt, cause: Literal["crash", "drain"]
    ) -> None:
        """Dispatch `work` again, after it was released from a worker that crashed or drains."""
        self.migrations[cause] += 1
        left.record.migration = cause
        self.dispatch(work)

    def reschedule(self) -> None:
        """Retry the sequences that wait or are on draining workers, after the workers changed."""
        for engine in self.model.roster.known_engines:
            digests = {engine.weights_digest, *engine.adapter_digests.values()} - {""}
            if digests - self._seen_digests:
                self._seen_digests |= digests
                self.poison_detector.forget_poison()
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
        if not work.expands_media:
            targets = self.split_planner.remove_stranded(targets, adapter)
        if not (targets and self._seen_digests):
            return work.version, targets
        context = work.context
        is_bound = _has_output(work) or (
            context.has_several_sequences and any(each.context is context for each in self.running)
        )
        kept = context.version if is_bound else None
        return narrow_to_version(self.model, targets, adapter, kept)

    def _restart_if_version_is_gone(self, work: Dispatchable) -> None:
        if not (self._seen_digests and _has_output(work)):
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
        if work.expands_media:  # That takes no place in an engine's batch.
            return False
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
        if prefill_route:
            self._start_prefill(work, attempt, prefill_route)
        else:
            self.sent_prefill_tokens += attempt.reservation.prefill_tokens
            work.send(attempt, None if shares_prefill else self._plan_pull(attempt))

    def _start_prefill(
        self, work: Dispatchable, decode: WorkerAttempt, route: RouteCandidate
    ) -> None:
        """Send a split request to its prefill worker. The `PrefillLeg` takes it from there."""
        decode.reservation.finish_prefill()
        leg = PrefillLeg(self, work, decode)
        prefill = decode.prefill = leg.attempt = self._open_attempt(
            work, leg, route, decode.record.routing_started_at, shares_prefill=False
        )
        transfer = self._plan_pull(prefill) or prefill.describe_blocks()
        work.send(prefill, replace(transfer, prefills_only=True))

    def _choose_prefill_route(
        self, work: Dispatchable, route: RouteCandidate, *, shares_prefill: bool
    ) -> RouteCandidate | None:
        """Return the prefill worker's route if `work` is to be split, and count the decision."""
        if self.model.workers[route.target.worker].role != "decode" or work.expands_media:
            return None
        prefers_local = shares_prefill or bool(work.failed_handoffs)
        decision = self.split_planner.decide(
            work.request, work.token_ids, _identify_cache(work), route, prefers_local=prefers_local
        )
        self.split_planner.count(decision, route)
        return decision.prefill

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
