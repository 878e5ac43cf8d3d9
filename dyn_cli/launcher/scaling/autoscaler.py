"""Moves each pool that has a range of workers towards the number that its load needs.

Every round computes totals and only begins starts and stops, so no slow worker delays a decision.
"""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from dyn_cli.core.errors import DynError
from dyn_cli.core.scaling import ModelDemand
from dyn_cli.ipc.control import ModelOnDemand
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.planning.pools import PreparedPool
from dyn_cli.launcher.reconciler import Reconciler
from dyn_cli.launcher.scaling.eviction import EvictionCandidate, choose_victim
from dyn_cli.launcher.scaling.traffic import DemandKey, ModelTraffic
from dyn_cli.launcher.supervisor import compute_backoff_s
from dyn_cli.launcher.worker_replica import WorkerReplica
from dyn_cli.router.autoscaling import (
    SAMPLE_INTERVAL_S,
    ScalingPolicy,
    compute_wanted_workers,
    describe_demand,
)

_FIRST_BACKOFF_STEP = 2  # so that a start that failed is retried after 3 s, then 9 s, and so on


@dataclass(slots=True)
class _ScaledPool:
    """The autoscaler's memory of one pool."""

    pool: PreparedPool
    policy: ScalingPolicy
    demand: ModelDemand
    starved_since: float = math.inf
    """When requests began to wait for the pool's first worker."""
    failure: str | None = None
    num_failures: int = 0
    retry_at: float = 0
    is_short_of_gpus: bool = False


class Autoscaler:
    """The starts and stops that no command has asked for."""

    def __init__(
        self,
        context: LaunchContext,
        executor: Executor,
        reconciler: Reconciler,
        traffic: ModelTraffic,
    ) -> None:
        self._console = context.console
        self._settings = context.settings.autoscaling
        self._executor = executor
        self._reconciler = reconciler
        self._traffic = traffic
        self._pools: dict[PreparedPool, _ScaledPool] = {}

    async def wait_for_next_round(self) -> None:
        """Return after a second, or once a request needs a worker or a start or stop has ended."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._traffic.changed.wait(), SAMPLE_INTERVAL_S)
        self._traffic.changed.clear()

    def set_pools(self, pools: Sequence[PreparedPool]) -> None:
        """Follow these pools from now on, and tell the frontends which load on demand."""
        delay_s = self._settings.scale_down_delay_s
        self._pools = {
            pool: self._pools.get(pool) or _ScaledPool(pool, ScalingPolicy(delay_s), ModelDemand())
            for pool in pools
        }
        for name in {pool.card.name for pool in pools}:
            key = DemandKey(name, is_prefill=False)
            own = [each for each in self._pools.values() if _get_demand_key(each.pool) == key]
            state = own[0].pool.state
            is_on_demand = not any(each.pool.state.limits.low for each in own)
            # A request for such an engine waits for a prefill worker too.
            if state.engine and state.engine.needs_handoff:
                prefill = DemandKey(name, is_prefill=True)
                ranges = (p.state.limits for p in pools if _get_demand_key(p) == prefill)
                is_on_demand |= any(limits.high and not limits.low for limits in ranges)
            engine = (
                state.revision.describe(state.engine) if is_on_demand and state.engine else None
            )
            self._traffic.notify(ModelOnDemand(name, engine, own[0].failure))

    def forget_failures(self) -> None:
        """Let the next request try a start at once, since a command may have fixed the cause."""
        for scaled in self._pools.values():
            scaled.failure, scaled.retry_at = None, 0

    async def run_round(self, demands: Mapping[DemandKey, ModelDemand]) -> None:
        now = time.monotonic()
        counts = self._reconciler.count_workers(self._pools)
        scaled = [each for each in self._pools.values() if not each.pool.state.limits.is_fixed]
        for each in scaled:
            each.demand = demands.get(_get_demand_key(each.pool), each.demand)
            is_starved = each.demand.open_requests and not counts[each.pool]
            each.starved_since = min(each.starved_since, now) if is_starved else math.inf
            if now >= each.retry_at:
                each.failure = None
        has_starved_pool = False
        for each in sorted(scaled, key=lambda each: each.starved_since):
            target, reason = self._choose_target(each, now)
            self._shrink(each, target, reason)
            # The GPUs that become free belong to the model that has waited longest.
            if now >= each.retry_at and not (has_starved_pool and each.pool.gpus.count):
                has_starved_pool |= not self._grow(each, target, reason)
        self.set_pools(list(self._pools))
        await self._keep_spares()

    def _choose_target(self, scaled: _ScaledPool, now: float) -> tuple[int, str]:
        """Return the number of workers that the pool should have, and the reason."""
        pool, demand = scaled.pool, scaled.demand
        counts = self._reconciler.count_workers(self._pools)
        key = _get_demand_key(pool)
        elsewhere = sum(n for p, n in counts.items() if _get_demand_key(p) == key) - counts[pool]
        wanted = compute_wanted_workers(demand, self._settings.target_utilization) - elsewhere
        target = scaled.policy.decide(
            now, wanted, pool.state.limits, pool.state.startup_s, demand.backlog
        )
        if pool.state.limits.low:
            return target, describe_demand(demand)
        if not counts[pool]:
            is_needed = wanted > 0 if elsewhere else demand.open_requests
            return (target if is_needed else 0), "a request is waiting"
        if demand.idle_s >= pool.plan.settings.idle_timeout_s:
            return 0, f"it has had no request for {demand.idle_s:.0f} s"
        return target, describe_demand(demand)

    def _shrink(self, scaled: _ScaledPool, target: int, reason: str) -> None:
        """Cancel starting workers first, and then drain those that are down or new."""
        workers = self._list_staying(scaled.pool)
        if len(workers) <= target or scaled.pool.state.is_updating:
            return
        self._log_change(scaled.pool, len(workers), target, reason)
        workers.sort(key=lambda worker: (not worker.is_serving, worker.serving_since or math.inf))
        for worker in workers[target:]:
            self._remove(worker, is_last=worker is workers[0])

    def _grow(self, scaled: _ScaledPool, target: int, reason: str) -> bool:
        """Start the workers that fit. Return False if the pool's requests still have none."""
        pool = scaled.pool
        counts = self._reconciler.count_workers(self._pools)
        before = counts[pool]
        while counts[pool] < target and self._can_start(pool, counts):
            counts[pool] += 1
            self._reconciler.add_soon(pool, counts, partial(self._on_started, scaled))
        if counts[pool] > before:
            self._log_change(pool, before, counts[pool], reason)
        is_short = counts[pool] < target
        if is_short:
            self._make_room(scaled, is_starved=not counts[pool])
        scaled.is_short_of_gpus &= is_short
        return bool(counts[pool]) or not is_short

    def _can_start(self, pool: PreparedPool, counts: Mapping[PreparedPool, int]) -> bool:
        # A worker that is leaving still has its part of the host tier, or is about to sleep.
        is_leaving = any(worker.pool is pool for worker in self._reconciler.leaving)
        return not is_leaving and self._executor.has_room(pool, counts)

    def _make_room(self, taker: _ScaledPool, *, is_starved: bool) -> None:
        """Stop one worker whose GPUs `taker` can use, unless one is already leaving."""
        counts, now = self._reconciler.count_workers(self._pools), time.monotonic()
        rivals = [
            worker
            for worker in self._reconciler.workers
            if self._executor.is_in_the_way(worker.slot, taker.pool, counts)
        ]
        if any(w in rivals or w.pool is taker.pool for w in self._reconciler.leaving):
            return
        candidates = [
            EvictionCandidate(
                worker,
                self._pools[worker.pool].demand.idle_s,
                counts[worker.pool] == 1,
                now - worker.serving_since if worker.serving_since else None,
                worker.pool.state.startup_s,
            )
            for worker in rivals
            if worker.pool is not taker.pool
            # One role of a split must not take the last worker of the other.
            and (counts[worker.pool] > 1 or worker.pool.card.name != taker.pool.card.name)
            and counts[worker.pool] > worker.pool.state.limits.low
            and not worker.pool.state.is_updating
        ]
        victim = choose_victim(candidates, is_starved=is_starved)
        if victim:
            count = counts[victim.pool]
            self._log_change(
                victim.pool, count, count - 1, f"{taker.pool.card.name} needs its GPUs"
            )
            self._remove(victim, is_last=count == 1)
        elif not (is_starved or taker.is_short_of_gpus):
            taker.is_short_of_gpus = True
            self._console.info(f"{taker.pool.card.name} needs more workers, and no GPU is free.")

    def _remove(self, worker: WorkerReplica, *, is_last: bool) -> None:
        self._reconciler.remove_soon(worker, self._traffic.changed.set, may_sleep=is_last)

    def _on_started(self, scaled: _ScaledPool, failure: str | None) -> None:
        scaled.failure = failure
        scaled.num_failures = scaled.num_failures + 1 if failure else 0
        if failure:
            delay_s = compute_backoff_s(_FIRST_BACKOFF_STEP + scaled.num_failures)
            scaled.retry_at = time.monotonic() + delay_s
        self.set_pools(list(self._pools))

    async def _keep_spares(self) -> None:
        """Import the engines of the unloaded models, while that slows no worker's start."""
        reconciler = self._reconciler
        if all(worker.serving_since for worker in reconciler.workers):
            counts = reconciler.count_workers(self._pools)
            unloaded = [p for p, n in counts.items() if not (n or reconciler.is_asleep(p))]
            with suppress(DynError, OSError):  # A worker can start without a spare.
                await self._executor.keep_spares(unloaded, counts)

    def _list_staying(self, pool: PreparedPool) -> list[WorkerReplica]:
        leaving = self._reconciler.leaving
        return [w for w in self._reconciler.workers if w.pool is pool and w not in leaving]

    def _log_change(self, pool: PreparedPool, old: int, new: int, reason: str) -> None:
        kind = "workers" if pool.plan.role == "both" else f"{pool.plan.role} workers"
        self._console.info(f"Scaling {pool.card.name} from {old} to {new} {kind}: {reason}.")


def _get_demand_key(pool: PreparedPool) -> DemandKey:
    return DemandKey(pool.card.name, pool.plan.role == "prefill")
