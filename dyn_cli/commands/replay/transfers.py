"""The simulation of a cluster with host tiers, pulls between them, and the prefill/decode split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from random import Random

from dyn_cli.backends.batching.scheduler import BatchScheduler, ScheduledSequence, TokenChunk
from dyn_cli.commands.replay.simulation import (
    ClusterSimulation,
    KvRouterAdapter,
    SimulatedCluster,
    SimulatedRequest,
    build_sequence,
)
from dyn_cli.commands.replay.trace import RequestTrace, TraceRequest
from dyn_cli.core.blocks import BlockHash, BlocksRemoved, BlocksStored, CacheEvent, CacheIdentity
from dyn_cli.core.routing import RouteTarget
from dyn_cli.kvcache.offload.host_tier import HostTier
from dyn_cli.router.indexer import SOURCE_COSTS
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter, RouteCandidate
from dyn_cli.router.split import decide_split


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulatedTransfers:
    """The settings of everything that moves KV out of a rank's device cache."""

    host_tokens: int
    """The size of each rank's host tier."""
    shares_kv: bool
    pull_tokens_per_s: float
    prefill_workers: int
    min_split_tokens: int

    @property
    def is_needed(self) -> bool:
        return bool(self.host_tokens or self.prefill_workers)


class TransferSimulation(ClusterSimulation):
    """A simulation of fixed size in which KV moves. Transfers do not slow each other down."""

    def __init__(
        self,
        trace: RequestTrace,
        cluster: SimulatedCluster,
        policy: str,
        transfers: SimulatedTransfers,
    ) -> None:
        super().__init__(trace, cluster, policy)
        config, self._transfers = cluster.scheduler_config, transfers
        self._block_size = config.block_size
        self._decode_targets = cluster.targets
        indexes = range(cluster.workers, cluster.workers + transfers.prefill_workers)
        self._prefill_targets = [t for index in indexes for t in cluster.list_ranks(index)]
        self._kv_router = router = KvRouter(POLICIES[policy], Random(0))
        self._router = KvRouterAdapter(router, config, self._decode_targets)
        self._hosts: dict[RouteTarget, HostTier] = {}
        for target in (*self._decode_targets, *self._prefill_targets):
            router.add(
                target,
                config.block_size,
                config.num_blocks,
                max_running=config.max_num_seqs,
                peer_space="all" if transfers.shares_kv else "",
                prefills_only=target in self._prefill_targets,
            )
            prefill_rate = cluster.timing.prefill_tokens_per_s
            router.update_rates(target, prefill_rate, transfers.pull_tokens_per_s)
            self._hosts[target] = HostTier(transfers.host_tokens // config.block_size)
            self._schedulers[target] = BatchScheduler(config, partial(self._count_loadable, target))
        self._received_tokens: dict[ScheduledSequence, int] = {}
        """The length of the prefix that was pulled for each sequence that has not started yet."""
        self._loading: set[ScheduledSequence] = set()
        self._prefill_legs: dict[ScheduledSequence, Callable[[], None]] = {}

    def _submit(self, entry: TraceRequest, arrived_at_s: float) -> SimulatedRequest:
        router, token_ids = self._kv_router, self._trace.build_token_ids(entry)
        seq = build_sequence(token_ids, entry.max_tokens)
        route = router.choose(self._decode_targets, token_ids)
        min_tokens, targets = self._transfers.min_split_tokens, self._prefill_targets
        prefill, _ = decide_split(router, route, targets, token_ids, CacheIdentity(), min_tokens)
        request = SimulatedRequest(entry, route.target, router.reserve(route), arrived_at_s)
        self._running[seq] = request
        if prefill is None:
            self._pull_and_enqueue(route, seq, route.matched_tokens.get("peer", 0))
            return request
        request.reservation.finish_prefill()
        leg, reservation = build_sequence(token_ids, 1), router.reserve(prefill)

        def hand_off() -> None:
            reservation.release()
            self._save(prefill.target, leg.block_hashes)
            seq.cached_tokens = leg.cached_tokens
            self._pull_and_enqueue(route, seq, len(route.hashes) * self._block_size)

        self._prefill_legs[leg] = hand_off
        self._pull_and_enqueue(prefill, leg, prefill.matched_tokens.get("peer", 0))
        return request

    def _pull_and_enqueue(
        self, route: RouteCandidate, seq: ScheduledSequence, prefix_tokens: int
    ) -> None:
        """Queue a sequence once its rank has pulled what it lacks of the first `prefix_tokens`."""
        own_tokens = max(route.matched_tokens.get(tier, 0) for tier in ("device", "host"))
        self._received_tokens[seq] = prefix_tokens
        delay_s = max(0, prefix_tokens - own_tokens) / self._transfers.pull_tokens_per_s
        self._call_later(delay_s, partial(self._enqueue, route.target, seq))

    def _count_loadable(
        self, target: RouteTarget, seq: ScheduledSequence, found_tokens: int, max_tokens: int
    ) -> int:
        missing = seq.block_hashes[
            found_tokens // self._block_size : max_tokens // self._block_size
        ]
        in_host = sum(1 for _ in takewhile(self._hosts[target].get, missing)) * self._block_size
        return max(in_host, self._received_tokens.get(seq, 0) - found_tokens)

    def _step(self, target: RouteTarget, computed: Sequence[TokenChunk]) -> None:
        super()._step(target, computed)
        prefill_rate = self._cluster.timing.prefill_tokens_per_s
        for seq, num_tokens in self._schedulers[target].loading.items():
            if seq not in self._loading:
                self._loading.add(seq)
                delay_s = SOURCE_COSTS["host"] * num_tokens / prefill_rate if prefill_rate else 0
                self._call_later(delay_s, partial(self._finish_load, target, seq))

    def _finish_load(self, target: RouteTarget, seq: ScheduledSequence) -> None:
        self._loading.remove(seq)
        self._schedulers[target].finish_load(seq, succeeded=True)
        self._wake(target)

    def _record_token(self, seq: ScheduledSequence, *, is_last: bool) -> None:
        if seq.num_generated == 1:
            del self._received_tokens[seq]
            if seq in self._prefill_legs:
                self._prefill_legs.pop(seq)()
                return
        if is_last or seq.num_generated == 1:
            self._save(self._running[seq].target, seq.block_hashes)
        super()._record_token(seq, is_last=is_last)

    def _save(self, target: RouteTarget, hashes: Sequence[BlockHash]) -> None:
        """Put a sequence's blocks into its rank's host tier, as far as they fit."""
        host, stored = self._hosts[target], []
        for block_hash, parent in zip(hashes, [None, *hashes], strict=False):
            block = host.get(block_hash)
            if block:
                host.touch(block)
                continue
            block = host.allocate(block_hash, parent, "saving")
            if block is None:
                break
            host.unpin(block)
            stored.append(block_hash)
        events: list[CacheEvent] = [
            BlocksRemoved(host.take_evicted(), "host"),
            BlocksStored(stored, "host"),
        ]
        self._kv_router.apply(target, events)
