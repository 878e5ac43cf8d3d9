"""One run of a sequence on one worker, with the prefill leg or the peer that supplies its KV."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dyn_cli.core.errors import DynError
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
    prefill_leg: "PrefillLeg | None" = None
    """Set from the start of a split request until the decode worker's first output."""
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
        assert self.worker.engine
        on_device = self.route.matched_tokens.get("device", 0) // self.worker.engine.block_size
        return KvTransfer(
            handoff=handoff,
            peer=peer,
            hashes=list(self.route.hashes),
            num_device_blocks=on_device,
        )

    def set_isolation(self, state: IsolationState) -> None:
        self.isolation, self.started_at = state, time.monotonic()

    def release_sources(self) -> None:
        """Let go of the workers that had the prompt's KV."""
        leg, self.prefill_leg = self.prefill_leg, None
        if leg:
            leg.attempt.close(finished=False)
        if self._peer_stream:
            (peer, stream_id), self._peer_stream = self._peer_stream, None
            peer.close_stream(stream_id, finished=True)

    def close(self, *, finished: bool) -> None:
        """End the attempt, and abort it unless it has `finished`."""
        self.record.ended_at = time.monotonic()
        self.release_sources()
        self.reservation.release()
        self.worker.close_stream(self.stream_id, finished=finished)


@dataclass(slots=True)
class PrefillLeg(IdleStream):
    """The listener of a split request's stream on its prefill worker.

    That worker keeps the prompt's KV until the stream is closed. A draining one is waited for.
    """

    on_handoff: Callable[[bytes], None]
    on_computed: Callable[[WorkerAttempt, int], None]
    on_error: Callable[[DynError], None]
    on_lost: Callable[[WorkerAttempt | None], None]
    """A function that gets the leg's attempt if the worker crashed, and None if it drained."""
    attempt: WorkerAttempt = field(init=False)
    cached_tokens: int | None = None

    def on_output(self, output: SequenceOutput) -> None:
        if output.delta is None:
            assert output.failure
            self.on_error(output.failure.to_error())
            return
        if output.delta.finish:
            self.cached_tokens = output.cached_tokens
            self.on_computed(self.attempt, output.cached_tokens)
        if output.result:
            self.on_handoff(output.result)

    def on_isolation_changed(self, state: IsolationState) -> None:
        self.attempt.set_isolation(state)

    def on_worker_lost(self, *, crashed: bool) -> None:
        self.on_lost(self.attempt if crashed else None)
