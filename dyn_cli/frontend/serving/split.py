"""Pairs a model's decode workers with its prefill workers."""

import logging
from collections import Counter
from collections.abc import Sequence

from dyn_cli.core.blocks import CacheIdentity
from dyn_cli.core.kv_transfer import describe_mismatch
from dyn_cli.core.request import Request
from dyn_cli.core.revision import RequestVersion
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.router.router import RouteCandidate
from dyn_cli.router.split import SplitDecision, decide_split

log = logging.getLogger(__name__)

_MIN_CARRIED_SHARE = 0.75


class SplitPlanner:
    """Finds the prefill worker, if any, for a sequence that was routed to a decode worker."""

    def __init__(self, model: ServedModel, min_tokens: int) -> None:
        self.min_tokens = min_tokens
        self.needs_handoffs = False
        """Whether any decode worker cannot compute a prompt itself."""
        self.outcomes = Counter(split=0, busy=0, absent=0, oversized=0, failed=0)
        self.prefill_tokens = 0
        """The tokens that prefill workers were sent, or would have been sent if they had room."""
        self._model = model
        self._warnings: set[str] = set()

    def on_workers_changed(self) -> None:
        decoders = [w for w in self._model.workers.values() if w.role == "decode"]
        engines = {str(w.engine.handoff_format): w.engine for w in decoders if w.engine}.values()
        self.needs_handoffs = any(engine.needs_handoff for engine in engines)
        # A decode worker that is still starting may turn out to suit any prefill worker.
        if not self._model.roster.usable or (decoders and not engines):
            return
        for worker in self._model.roster.prefilling:
            if worker.engine:
                own = worker.engine.handoff_format
                mismatches = [describe_mismatch(own, engine.handoff_format) for engine in engines]
                if all(mismatches):
                    cause = next(iter(mismatches), "no worker has --dyn-role decode.")
                    self._warn_once(f"No decode worker can use {worker.id}: {cause}")

    def remove_stranded(self, targets: list[RouteTarget], adapter: str | None) -> list[RouteTarget]:
        """Return the targets without those that need a handoff and have no prefill worker."""
        if not self.needs_handoffs:
            return targets
        workers = {target.worker: self._model.workers[target.worker] for target in targets}
        stranded = {
            name
            for name, worker in workers.items()
            if _needs_handoff(worker) and not self._list_targets(worker, adapter)
        }
        return [target for target in targets if target.worker not in stranded]

    def decide(
        self,
        request: Request,
        token_ids: Sequence[int],
        identity: CacheIdentity,
        route: RouteCandidate,
        *,
        prefers_local: bool = False,
    ) -> SplitDecision:
        """Decide for a route to a decode worker."""
        decoder = self._model.workers[route.target.worker]
        min_tokens = None if _needs_handoff(decoder) else self.min_tokens
        # Prompt logprobs come from the worker that computes the prompt.
        if min_tokens is not None and (
            prefers_local or request.sampling.prompt_logprobs is not None
        ):
            return SplitDecision(None, "unsupported")
        targets = self._list_targets(decoder, request.adapter)
        decision = decide_split(self._model.router, route, targets, token_ids, identity, min_tokens)
        if decision.prefill and not self._fits_host_tiers(route, decision.prefill):
            return SplitDecision(None, "oversized")
        return decision

    def count(self, decision: SplitDecision, route: RouteCandidate) -> None:
        """Count a decision that is carried out, for the status and for autoscaling."""
        prefill, reason = decision
        if reason == "oversized":
            self.outcomes[reason] += 1
        elif prefill or reason in ("busy", "absent"):
            self.outcomes["split" if prefill else reason] += 1
            self.prefill_tokens += (prefill or route).prefill_tokens

    def _fits_host_tiers(self, decode: RouteCandidate, prefill: RouteCandidate) -> bool:
        """Return whether the tiers can carry most of a handoff. The rest is computed twice."""
        for route, num_tokens in (
            (decode, decode.missing_tokens),
            (prefill, prefill.prompt_tokens),
        ):
            engine = self._model.workers[route.target.worker].engine
            capacity = engine.max_handoff_tokens if engine else None
            if capacity is not None and capacity < _MIN_CARRIED_SHARE * num_tokens:
                self._warn_once(
                    f"The host tier of {route.target.worker} holds only {capacity} tokens, so "
                    "much longer prompts are not split. Raise --dyn-kv-host-size."
                )
                return False
        return True

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)

    def _list_targets(self, decoder: WorkerClient, adapter: str | None) -> list[RouteTarget]:
        """Return the ready ranks whose KV `decoder` can use for a request with this adapter."""
        assert decoder.engine
        version = RequestVersion.of_engine(decoder.engine, adapter)
        return [
            target
            for worker in self._model.roster.prefilling
            if worker.state == "ready"
            and worker.engine
            and worker.engine.handoff_format == decoder.engine.handoff_format
            and (adapter is None or adapter in worker.engine.adapters)
            and RequestVersion.of_engine(worker.engine, adapter) == version
            for target in worker.targets
        ]


def _needs_handoff(worker: WorkerClient) -> bool:
    return bool(worker.engine and worker.engine.needs_handoff)
