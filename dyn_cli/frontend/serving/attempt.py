"""One run of a sequence on one worker, with the prefill worker or the peer that supplies its KV."""

import time
from dataclasses import dataclass, field

from dyn_cli.core.kv_transfer import KvTransfer
from dyn_cli.core.routing import LoadReservation
from dyn_cli.frontend.models.worker_client import RankCounters, WorkerClient
from dyn_cli.frontend.request_record import AttemptRecord
from dyn_cli.ipc.link import IsolationState, SequenceOutput
from dyn_cli.router.router import RouteCandidate


class IdleStream:
    """A `StreamListener` that ignores everything. Its stream keeps a draining peer from exiting."""

    def on_output(self, output: SequenceOutput) -> None:
        pass

    def on_isolation_changed(self, state: IsolationState) -> None:
        pass

    def try_recall(self, dp_rank: int) -> bool:
        return False

    def try_migrate(self) -> None:
        pass

    def on_worker_lost(self, *, crashed: bool) -> None:
        pass


@dataclass(slots=True)
class WorkerAttempt:
    """One stream on one worker, and the load that is reserved for it."""

    worker: WorkerClient
    stream_id: int
    route: RouteCandidate
    reservation: LoadReservation
    shares_prefill: bool
    """Whether another choice of the same prompt is charged for the prefill on this rank."""
    counters: RankCounters
    record: AttemptRecord
    num_outputs: int = 0
    isolation: IsolationState = "started"
    started_at: float = field(default_factory=time.monotonic)
    """The time at which the worker stopped holding the sequence back, if it ever did."""
    prefill: "WorkerAttempt | None" = None
    """A split request's attempt on its prefill worker, until the decode worker's first output."""
    prefill_cached_tokens: int | None = None
    """The tokens that the prefill worker has found in its cache."""
    _peer_stream: tuple[WorkerClient, int] | None = None

    def plan_pull(self, peer: WorkerClient) -> KvTransfer:
        """Return the instructions to pull the route's prefix from `peer`, and keep that alive."""
        assert self.route.peer
        assert peer.engine
        self._peer_stream = peer, peer.open_stream(IdleStream())
        address = peer.engine.peer_addresses[self.route.peer.dp_rank]
        return self.describe_blocks(peer=address)

    def describe_blocks(self, *, peer: str = "", handoff: bytes = b"") -> KvTransfer:
        """Return a `KvTransfer` with the prompt's blocks."""
        engine = self.worker.engine
        assert engine
        on_device = self.route.matched_tokens.get("device", 0) // engine.block_size
        uses_host_tier = peer or engine.max_handoff_tokens is not None
        return KvTransfer(
            handoff=handoff,
            peer=peer,
            hashes=list(self.route.hashes) if uses_host_tier else [],
            num_device_blocks=on_device,
        )

    def set_isolation(self, state: IsolationState) -> None:
        self.isolation, self.started_at = state, time.monotonic()

    def release_sources(self) -> None:
        """Let go of the workers that had the prompt's KV."""
        prefill, self.prefill = self.prefill, None
        if prefill:
            prefill.close(finished=False)
        if self._peer_stream:
            (peer, stream_id), self._peer_stream = self._peer_stream, None
            peer.close_stream(stream_id, finished=True)

    def close(self, *, finished: bool) -> None:
        """End the attempt, and abort it unless it has `finished`."""
        self.record.ended_at = time.monotonic()
        self.release_sources()
        self.reservation.release()
        self.worker.close_stream(self.stream_id, finished=finished)
