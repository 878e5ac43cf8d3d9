"""The two ends of a pull: serving a host tier's blocks, and filling one with a peer's."""

import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

from dyn_cli.core.errors import LinkError
from dyn_cli.ipc.channel import MAX_FRAME_BYTES, encode_frame, receive_blocking
from dyn_cli.ipc.link import LinkRejected
from dyn_cli.kvcache.events.publisher import TierEventPublisher
from dyn_cli.kvcache.offload.host_tier import HostBlock
from dyn_cli.kvcache.offload.tiers import OffloadTiers
from dyn_cli.kvcache.sharing.protocol import BlockKey, BlockOffer, BlockRequest
from dyn_cli.kvcache.sharing.sockets import (
    STALL_TIMEOUT_S,
    PeerConnector,
    receive_into_views,
    send_views,
)

log = logging.getLogger(__name__)

_FILL_TIMEOUT_S = STALL_TIMEOUT_S / 2  # The peer that waits for the offer must not give up first.
_ROOM_TIMEOUT_S = 2
_RETRY_PEER_S = 30


@dataclass(slots=True)
class SharedHostTier:
    """One rank's host tier as its peers see it. Each call blocks, and any thread may make one."""

    tiers: OffloadTiers
    publisher: TierEventPublisher
    connector: PeerConnector
    space: bytes
    _num_held: int = 0
    _silent_until: dict[str, float] = field(default_factory=dict)
    """The peers that have timed out, each with the time at which to try it again."""

    def serve_peer(self, connection: socket.socket) -> None:
        """Answer one `BlockRequest`."""
        with self.connector.accept(connection) as peer:
            request: BlockRequest = receive_blocking(peer, BlockRequest, MAX_FRAME_BYTES)
            if request.space != self.space:
                peer.sendall(encode_frame(LinkRejected("its weights or its KV layout differ")))
                return
            with self.hold_present(request.keys) as blocks:
                # A prefill's last blocks may still be on their way from the device.
                with self.tiers.changed:
                    self.tiers.changed.wait_for(lambda: _are_settled(blocks), _FILL_TIMEOUT_S)
                    ready = list(takewhile(lambda block: block.state == "ready", blocks))
                peer.sendall(encode_frame(BlockOffer(len(ready))))
                send_views(peer, self.tiers.list_views(ready))
                self.publisher.add_stats("host", served_blocks=len(ready))

    @contextmanager
    def hold_present(self, keys: Sequence[BlockKey]) -> Iterator[list[HostBlock]]:
        """Pin the leading blocks that the tiers have, during the `with` block."""
        with self.tiers.changed:
            pins = (self.tiers.pin_if_present(*key) for key in keys)
            blocks = list(filter(None, takewhile(bool, pins)))
        with self._count_as_held(blocks):
            yield blocks

    @contextmanager
    def hold_pulled(self, keys: Sequence[BlockKey], address: str) -> Iterator[int]:
        """Pin the blocks after pulling those that are missing, and yield the number pulled."""
        tiers = self.tiers
        with tiers.changed:
            # Other requests release their blocks once the engine has loaded them.
            spare = max(0, tiers.host.capacity_blocks - len(keys))
            tiers.changed.wait_for(lambda: self._num_held <= spare, _ROOM_TIMEOUT_S)
            blocks, missing = self._pin_or_allocate(keys)
        with self._count_as_held(blocks):
            num_pulled = 0
            try:
                num_pulled = self._try_to_pull(missing, address) if missing else 0
            finally:
                with tiers.changed:
                    tiers.finish_filling(missing[:num_pulled], ok=True)
                    tiers.finish_filling(missing[num_pulled:], ok=False)
            with tiers.changed:  # Another request may be pulling the start of the same prompt.
                tiers.changed.wait_for(lambda: all(block.state != "pulling" for block in blocks))
            yield num_pulled

    @contextmanager
    def _count_as_held(self, pinned: Sequence[HostBlock]) -> Iterator[None]:
        """Count pinned blocks as held during the `with` block, and then unpin them."""
        with self.tiers.changed:
            self._num_held += len(pinned)
        self.publisher.add_stats("host", held_blocks=len(pinned))
        try:
            yield
        finally:
            with self.tiers.changed:
                self.tiers.unpin(pinned)
                self._num_held -= len(pinned)
                self.tiers.changed.notify_all()
            self.publisher.add_stats("host", held_blocks=-len(pinned))

    def _pin_or_allocate(self, keys: Sequence[BlockKey]) -> tuple[list[HostBlock], list[HostBlock]]:
        """Return a pinned block for each key while slots last, and those of them that are empty."""
        blocks, missing = [], []
        for key in keys:
            block = self.tiers.pin_if_present(*key)
            if block is None:
                block = self.tiers.allocate_for_pull(*key)
                if block is None:
                    break
                self.tiers.host.pin(block)  # `finish_filling` releases the first pin.
                missing.append(block)
            blocks.append(block)
        return blocks, missing

    def _try_to_pull(self, blocks: Sequence[HostBlock], address: str) -> int:
        """Fill the leading blocks that the peer has, and return their number. A failure gives 0."""
        started = time.monotonic()
        if started < self._silent_until.get(address, 0):
            return 0
        try:
            num_blocks, num_bytes = self._pull(blocks, address)
        except (LinkError, OSError) as error:
            # A quick failure costs nothing, but each further request would wait for a silent peer.
            now = time.monotonic()
            if now - started > 1:
                self._silent_until[address] = now + _RETRY_PEER_S
            self.publisher.add_stats("host", failed_pulls=1)
            log.warning(
                "Pulling KV blocks from %s failed: %s. The prompt is computed here instead.",
                address,
                "it does not respond" if isinstance(error, BlockingIOError) else error,
            )
            return 0
        seconds = time.monotonic() - started
        self.publisher.add_stats(
            "host", pulled_blocks=num_blocks, pulled_bytes=num_bytes, pull_seconds=seconds
        )
        return num_blocks

    def _pull(self, blocks: Sequence[HostBlock], address: str) -> tuple[int, int]:
        """Return the number of blocks and the number of bytes that the peer has sent."""
        keys = [BlockKey(block.hash, block.parent) for block in blocks]
        with self.connector.connect(address) as peer:
            peer.sendall(encode_frame(BlockRequest(self.space, keys)))
            offer = receive_blocking(peer, BlockOffer | LinkRejected, MAX_FRAME_BYTES)
            if isinstance(offer, LinkRejected):
                raise offer.to_error()
            offered = blocks[: max(0, offer.num_blocks)]
            views = self.tiers.list_views(offered)
            receive_into_views(peer, views)
        return len(offered), sum(map(len, views))


def _are_settled(blocks: Sequence[HostBlock]) -> bool:
    return all(block.state in ("ready", "discarded") for block in reversed(blocks))
