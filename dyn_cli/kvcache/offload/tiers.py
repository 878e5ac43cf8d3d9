"""Host memory and the disk behind it, as one cache.

Every block passes through a host slot. A block that was saved from the device is written through to
disk at once, so evicting it from the host later needs no write. A block that is only on disk is
read into a slot before it can be loaded. Each disk read or write pins its slot while it runs.

This module also publishes the host tier's KV events. `DiskTier` publishes its own.
"""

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


class OffloadTiers:
    """The host tier and the optional disk tier of one data-parallel rank.

    Callers must hold the lock of `changed`, which is notified whenever a slot has been filled.
    """

    def __init__(
        self,
        host: HostTier,
        buffer: SharedHostBuffer,
        disk: DiskTier | None,
        publisher: TierEventPublisher,
    ) -> None:
        self.changed = threading.Condition()
        self.host = host
        self.disk = disk
        self._buffer = buffer
        self._publisher = publisher

    @property
    def is_disk_stalled(self) -> bool:
        return self.disk is not None and self.disk.is_stalled

    def can_load(self, block_hash: BlockHash) -> bool:
        """Return whether a block is in host memory, or can be read from disk."""
        block = self.host.get(block_hash)
        if block:
            return block.state in ("reading", "ready")  # a save or a pull may yet be cancelled
        return self._is_on_disk(block_hash) and not self.is_disk_stalled

    def is_being_read(self, block_hash: BlockHash) -> bool:
        block = self.host.get(block_hash)
        return block is not None and block.state == "reading"

    def pin_for_load(self, block_hash: BlockHash, parent: BlockHash | None) -> HostBlock | None:
        """Pin a block for which `can_load` is true, and start reading it if it is only on disk.

        Return None if there is no slot to read it into.
        """
        block = self.host.get(block_hash)
        if block:
            self.host.pin(block)
            self.host.touch(block)
            return block
        block = self.host.allocate(block_hash, parent, "reading")
        if block:
            assert self.disk is not None
            self.host.pin(block)  # a second pin for the read, which may outlive the request
            self._publish_evictions()
            read = self.disk.read(block_hash, self._buffer.get_slot_views(block.slot))
            read.add_done_callback(partial(self._on_read_done, block))
        return block

    def pin_if_present(self, block_hash: BlockHash, parent: BlockHash | None) -> HostBlock | None:
        """Pin a block that is in host memory, that is on its way there, or that can be read."""
        is_present = self.host.get(block_hash) or self.can_load(block_hash)
        return self.pin_for_load(block_hash, parent) if is_present else None

    def allocate_for_pull(
        self, block_hash: BlockHash, parent: BlockHash | None
    ) -> HostBlock | None:
        """Do as `allocate_for_save` does, for a block that comes from a peer."""
        block = self.host.allocate(block_hash, parent, "pulling")
        self._publish_evictions()
        return block

    def list_views(self, blocks: Iterable[HostBlock]) -> list[memoryview]:
        """Return the bytes of pinned blocks, in order. This needs no lock."""
        return [view for block in blocks for view in self._buffer.get_slot_views(block.slot)]

    def allocate_for_save(
        self, block_hash: BlockHash, parent: BlockHash | None
    ) -> HostBlock | None:
        """Return a pinned slot to save a block to, or None. Pass it to `finish_filling` later."""
        # If a disk keeps the evicted parents, a prompt larger than the host tier can pass through.
        has_disk = self.disk is not None
        block = self.host.allocate(block_hash, parent, "saving", may_evict_parent=has_disk)
        self._publish_evictions()
        return block

    def finish_filling(self, blocks: Sequence[HostBlock], *, ok: bool) -> None:
        """End a save, a read or a pull: make the blocks ready or discard them, and unpin them."""
        if ok and blocks:
            self._publisher.publish(BlocksStored([block.hash for block in blocks], "host"))
        for block in blocks:
            if ok:
                block.state = "ready"
                self._write_through(block)
            else:
                self.host.discard(block)
            self.host.unpin(block)
        self.changed.notify_all()

    def unpin(self, blocks: Iterable[HostBlock]) -> None:
        for block in blocks:
            self.host.unpin(block)

    def touch(self, block_hash: BlockHash) -> bool:
        """Mark a block in host memory as used. Return False if neither tier has the block."""
        block = self.host.get(block_hash)
        if block is None:
            return self._is_on_disk(block_hash)
        self.host.touch(block)
        self._write_through(block)  # in case the disk dropped or evicted it
        return True

    def touch_on_disk(self, prefix: Sequence[BlockHash]) -> None:
        """Mark as used as much of a prefix as the disk has."""
        if self.disk is not None:
            last_on_disk = next(filter(self._is_on_disk, reversed(prefix)), None)
            if last_on_disk:
                self.disk.touch(last_on_disk)

    def _is_on_disk(self, block_hash: BlockHash) -> bool:
        return self.disk is not None and block_hash in self.disk

    def _write_through(self, block: HostBlock) -> None:
        """Start writing a ready block to disk, unless it is there or on its way already."""
        if self.disk is None or block.state != "ready" or self.disk.is_stalled:
            return
        if block.is_writing_to_disk or block.hash in self.disk:
            return
        block.is_writing_to_disk = True
        self.host.pin(block)
        write = self.disk.write(
            key=block.hash,
            parent=block.parent or NO_HASH,
            router_hash=block.hash,
            payload=self._buffer.get_slot_views(block.slot),
        )
        write.add_done_callback(lambda _: self._on_write_done(block))

    def _on_read_done(self, block: HostBlock, read: Future[bool]) -> None:
        with self.changed:
            self.finish_filling([block], ok=read.result())

    def _on_write_done(self, block: HostBlock) -> None:
        with self.changed:
            block.is_writing_to_disk = False
            self.host.unpin(block)

    def _publish_evictions(self) -> None:
        evicted = self.host.take_evicted()
        if evicted:
            self._publisher.publish(BlocksRemoved(evicted, "host"))
