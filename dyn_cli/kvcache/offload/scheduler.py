"""Decides, beside an engine's scheduler, what is loaded into its cache and what is saved from it.

For each step the engine calls `match` for the requests that it might start, `schedule` for those
that it runs, and then `plan`. Blocks reach host memory, checked, before `match` promises them, so a
promised load finds its bytes.

An engine that can let a request wait takes a match with `begin_load`, and the copy runs beside the
other requests' steps. Otherwise the load is part of the plan for the request's first step.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import NamedTuple

from dyn_cli.core.blocks import BlockHash, hash_blocks, root_hash
from dyn_cli.kvcache.events.publisher import TierEventPublisher
from dyn_cli.kvcache.offload.host_tier import HostBlock
from dyn_cli.kvcache.offload.protocol import BlockTransfer, Done, TransferPlan
from dyn_cli.kvcache.offload.tiers import Tiers

_ROUND_S = 0.002  # about what it costs to ask an idle engine to come back for a request
_WAIT_FOR_SLOTS_S = 1
_STALL_CHECK_S = 0.1


@dataclass(slots=True)
class _Request:
    root: BlockHash
    hashes: list[BlockHash] = field(default_factory=list)
    asked_at: float = field(default_factory=time.monotonic)
    first_missing: int = 0
    """The position of the first block that the engine does not have whole."""
    claimed: list[HostBlock] = field(default_factory=list)
    """From there on."""
    blocks: list[int] = field(default_factory=list)
    """On the device."""
    freed: int = 0
    """How many of those the engine has taken back."""
    full: int = 0
    """How many of those are computed to their end."""
    kept: int = 0
    """How many leading blocks a tier has, or is about to have."""

    def parent(self, position: int) -> BlockHash | None:
        return self.hashes[position - 1] if position else None


class _Copy(NamedTuple):
    device_block: int
    host_block: HostBlock


class OffloadScheduler:
    """For the scheduler's thread, apart from `ended`."""

    def __init__(
        self, tiers: Tiers, reporter: TierEventPublisher, block_size: int, block_bytes: int
    ):
        self._tiers = tiers
        self._reporter = reporter
        self._block_size = block_size
        self._block_bytes = block_bytes
        self._requests: dict[Hashable, _Request] = {}
        self._numbers = count(1)
        self._next_load: list[_Copy] = []
        self._next_save: list[_Copy] = []
        self._overwritten: set[int] = set()
        self._lost_a_save = False
        self._loads: dict[int, list[_Copy]] = {}
        self._saves: dict[int, list[_Copy]] = {}
        self._sources: dict[int, set[int]] = {}  # the device blocks of each of those saves

    def match(
        self,
        request_id: Hashable,
        token_ids: Sequence[int],
        computed_tokens: int,
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
        reusable_tokens: int | None = None,
        waits: bool = False,
    ) -> int | None:
        """How many tokens after the engine's own `computed_tokens` can be loaded.

        None means ask again later; with `waits`, it blocks instead. It may be asked any number of
        times, and after a preemption it must be.
        """
        size = self._block_size
        if (request := self._requests.get(request_id)) is None:
            request = self._requests[request_id] = _Request(root_hash(cache_salt, adapter))
        elif request.blocks:
            request.blocks, request.freed, request.full, request.kept = [], 0, 0, 0
            request.asked_at = time.monotonic()
        # The last token is always computed, since its logits are not cached.
        end = (len(token_ids) - 1 if reusable_tokens is None else reusable_tokens) // size
        self._hash(request, token_ids, end)
        with self._tiers.changed:
            if request.first_missing != computed_tokens // size:
                self._release(request)
                request.first_missing = computed_tokens // size
            lacks_slots = not self._claim(request, end)
            if not self._await_reads(request, waits):
                return None
            ready = len(list(takewhile(lambda block: block.state == "ready", request.claimed)))
            if lacks_slots and not waits and ready == len(request.claimed):
                others_hold_slots = self._tiers.host.pinned > ready
                if others_hold_slots and time.monotonic() - request.asked_at < _WAIT_FOR_SLOTS_S:
                    return None
            self._release(request, keep=ready)
        return max(0, (request.first_missing + ready) * size - computed_tokens)

    def begin_load(
        self, request_id: Hashable, blocks: Sequence[int], end: int
    ) -> BlockTransfer | None:
        """Plan a background load of the last match, up to token `end`, into the request's blocks.

        The transfer may start once the next plan is settled. A negative block is not loaded.
        """
        request = self._requests[request_id]
        self._overwritten.update(blocks[request.first_missing :])
        with self._tiers.changed:
            copies = self._take_claimed(request, blocks, end // self._block_size)
            return self._transfer(copies, self._loads)

    def schedule(
        self,
        request_id: Hashable,
        token_ids: Sequence[int],
        new_blocks: Sequence[int],
        start: int,
        end: int,
        freed_tokens: int = 0,
    ) -> None:
        """This step computes the request's tokens from `start` to `end`.

        `start` counts the loaded tokens that the engine took. `token_ids` has no drafts. The first
        `freed_tokens` have left a sliding window, so their blocks may be another request's by now.
        """
        request, size = self._requests[request_id], self._block_size
        # A prefix hit is only read. All other blocks that are new to a request get overwritten.
        self._overwritten.update(new_blocks[0 if request.blocks else request.first_missing :])
        request.blocks += new_blocks
        for position in range(request.freed, freed_tokens // size):
            request.blocks[position], request.freed = -1, position + 1
        request.full = min(end, len(token_ids)) // size
        if request.claimed or request.kept < request.full:
            self._hash(request, token_ids, request.full)
            with self._tiers.changed:
                self._next_load += self._take_claimed(request, request.blocks, start // size)
                self._plan_save(request)

    def plan(self) -> TransferPlan:
        with self._tiers.changed:
            if self._lost_a_save:  # running requests still have their part of it
                self._lost_a_save = False
                for request in self._requests.values():
                    request.kept = 0
            fresh, self._overwritten = self._overwritten, set()
            settle = [n for n, sources in self._sources.items() if not sources.isdisjoint(fresh)]
            load = self._transfer(self._next_load, self._loads)
            if save := self._transfer(self._next_save, self._saves):
                self._sources[save.number] = set(save.device_blocks)
        return TransferPlan(settle, load, save)

    def finish(self, request_id: Hashable) -> bool:
        """For any end, of any request. True if a save is still reading from its blocks."""
        if (request := self._requests.pop(request_id, None)) is None:
            return False
        if unsaved := max(0, request.full - request.kept):
            self._reporter.count("host", dropped_blocks=unsaved)
        with self._tiers.changed:
            self._release(request)
            self._tiers.touch_on_disk(request.hashes[: request.full])
            return any(not blocks.isdisjoint(request.blocks) for blocks in self._sources.values())

    def ended(self, done: Done) -> None:
        """Every rank has finished or dropped this transfer."""
        with self._tiers.changed:
            if copies := self._loads.pop(done.number, None):
                self._tiers.release(copy.host_block for copy in copies)
                if done.ok:
                    self._reporter.loaded("host", len(copies), self._block_bytes, done.seconds)
                else:
                    self._reporter.count("host", errors=1)
                return
            copies = self._saves.pop(done.number)
            del self._sources[done.number]
            self._lost_a_save |= not done.ok
            self._tiers.filled([copy.host_block for copy in copies], ok=done.ok)
        if done.ok:
            self._reporter.saved("host", len(copies), self._block_bytes, done.seconds)
        else:
            self._reporter.count("host", dropped_blocks=len(copies))

    def _hash(self, request: _Request, token_ids: Sequence[int], blocks: int) -> None:
        size, known = self._block_size, len(request.hashes)
        if known < blocks:
            tokens = token_ids[known * size : blocks * size]
            request.hashes += hash_blocks(tokens, size, request.parent(known) or request.root)

    def _claim(self, request: _Request, end: int) -> bool:
        """False if it stopped for want of a slot."""
        for position in range(request.first_missing + len(request.claimed), end):
            if not self._tiers.can_load(block_hash := request.hashes[position]):
                break
            if (block := self._tiers.claim(block_hash, request.parent(position))) is None:
                return False
            request.claimed.append(block)
        return True

    def _await_reads(self, request: _Request, waits: bool) -> bool:
        """True once there is nothing more to wait for."""
        tiers = self._tiers

        def reads() -> int:
            usable = takewhile(lambda block: block.state != "lost", request.claimed)
            return 0 if tiers.is_stalled else sum(block.state == "reading" for block in usable)

        while waits and reads():
            tiers.changed.wait(_STALL_CHECK_S)
        if tiers.disk is not None and reads() * tiers.disk.seconds_per_read < _ROUND_S:
            tiers.changed.wait_for(lambda: not reads(), _ROUND_S)
        return not reads()

    def _release(self, request: _Request, keep: int = 0) -> None:
        self._tiers.release(request.claimed[keep:])
        del request.claimed[keep:]

    def _take_claimed(self, request: _Request, blocks: Sequence[int], end: int) -> list[_Copy]:
        """A block that the engine matched in part is its own copy, and is replaced whole."""
        self._release(request, keep=max(0, end - request.first_missing))
        copies = []
        for position, block in enumerate(request.claimed, request.first_missing):
            if blocks[position] < 0:  # outside a sliding window
                self._tiers.release([block])
            else:
                copies.append(_Copy(blocks[position], block))
        request.claimed = []
        return copies

    def _plan_save(self, request: _Request) -> None:
        """What finds no slot is tried again in the request's next step."""
        for position in range(request.kept, request.full):
            block_hash, device_block = request.hashes[position], request.blocks[position]
            if self._tiers.is_being_read(block_hash):  # and it may turn out to be damaged
                return
            if not self._tiers.refresh(block_hash):
                parent = request.parent(position)
                if device_block < 0 or not (block := self._tiers.reserve(block_hash, parent)):
                    return
                self._next_save.append(_Copy(device_block, block))
            request.kept += 1

    def _transfer(
        self, copies: list[_Copy], open_ones: dict[int, list[_Copy]]
    ) -> BlockTransfer | None:
        """Empties `copies`."""
        if not copies:
            return None
        number = next(self._numbers)
        taken = open_ones[number] = list(copies)
        copies.clear()
        return BlockTransfer(
            number, [c.device_block for c in taken], [c.host_block.slot for c in taken]
        )
