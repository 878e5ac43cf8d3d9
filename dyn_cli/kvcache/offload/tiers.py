"""Host memory with the disk behind it. Every block passes through the host on its way."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial

from dyn_cli.core.blocks import BlockHash, BlocksRemoved, BlocksStored
from dyn_cli.kvcache.disk.block_file import NO_HASH
from dyn_cli.kvcache.disk.tier import DiskTier
from dyn_cli.kvcache.events.publisher import TierEventPublisher
from dyn_cli.kvcache.offload.host_memory import SharedHostBuffer
from dyn_cli.kvcache.offload.host_tier import HostBlock, HostTier


class Tiers:
    """Callers hold `changed`, which is notified whenever a block has been read from disk."""

    def __init__(
        self,
        host: HostTier,
        slab: SharedHostBuffer,
        disk: DiskTier | None,
        reporter: TierEventPublisher,
    ):
        self.changed = threading.Condition()
        self.host = host
        self.disk = disk
        self._slab = slab
        self._reporter = reporter

    def can_load(self, block_hash: BlockHash) -> bool:
        if block := self.host.get(block_hash):
            return block.state != "saving"
        return self._is_on_disk(block_hash) and not self.is_stalled

    @property
    def is_stalled(self) -> bool:
        return self.disk is not None and self.disk.is_stalled

    def claim(self, block_hash: BlockHash, parent: BlockHash | None) -> HostBlock | None:
        """Pins a block that `can_load`, reading it if need be. None if there is no slot for it."""
        if block := self.host.get(block_hash):
            self.host.pin(block)
            self.host.touch(block)
        elif block := self.host.reserve(block_hash, parent, "reading"):
            assert self.disk is not None
            self.host.pin(block)  # for the read, which may outlive the request
            self._publish_evictions()
            read = self.disk.read(block_hash, self._slab.parts(block.slot))
            read.add_done_callback(partial(self._was_read, block))
        return block

    def is_being_read(self, block_hash: BlockHash) -> bool:
        return (block := self.host.get(block_hash)) is not None and block.state == "reading"

    def refresh(self, block_hash: BlockHash) -> bool:
        """Notes that a block was used. False if no tier has it."""
        if block := self.host.get(block_hash):
            self.host.touch(block)
            self._write_through(block)
        return bool(block) or self._is_on_disk(block_hash)

    def reserve(self, block_hash: BlockHash, parent: BlockHash | None) -> HostBlock | None:
        """A pinned slot to save a block to, which `filled` gives back."""
        # With a disk to take it, a chain that is longer than the host tier may flow through.
        block = self.host.reserve(block_hash, parent, "saving", spares_parent=self.disk is None)
        self._publish_evictions()
        return block

    def filled(self, blocks: Sequence[HostBlock], *, ok: bool) -> None:
        if ok:
            self._reporter.publish(BlocksStored([block.hash for block in blocks], "host"))
        for block in blocks:
            if ok:
                block.state = "ready"
                self._write_through(block)
            else:
                self.host.discard(block)
            self.host.unpin(block)

    def release(self, blocks: Iterable[HostBlock]) -> None:
        for block in blocks:
            self.host.unpin(block)

    def touch_on_disk(self, chain: Sequence[BlockHash]) -> None:
        if self.disk and (last := next(filter(self._is_on_disk, reversed(chain)), None)):
            self.disk.touch(last)

    def _is_on_disk(self, block_hash: BlockHash) -> bool:
        return self.disk is not None and block_hash in self.disk

    def _was_read(self, block: HostBlock, read: Future[bool]) -> None:
        with self.changed:
            self.filled([block], ok=read.result())
            self.changed.notify_all()

    def _write_through(self, block: HostBlock) -> None:
        if self.disk is None or block.state != "ready" or self.disk.is_stalled:
            return
        if not (block.is_writing or block.hash in self.disk):
            block.is_writing = True
            self.host.pin(block)
            payload = self._slab.parts(block.slot)
            write = self.disk.write(block.hash, block.parent or NO_HASH, block.hash, payload)
            write.add_done_callback(lambda _: self._was_written(block))

    def _was_written(self, block: HostBlock) -> None:
        with self.changed:
            block.is_writing = False
            self.host.unpin(block)

    def _publish_evictions(self) -> None:
        if evicted := self.host.take_evicted():
            self._reporter.publish(BlocksRemoved(evicted, "host"))
