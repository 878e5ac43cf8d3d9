"""Decides which blocks to load into an engine's KV cache, and which to save from it.

For each step, the engine's scheduler calls:

1. `match` for each request that it might start, to learn how many tokens can be loaded;
2. `schedule` for each request that it runs;
3. `plan`, and sends the result to the `TransferWorker` of every rank.

An engine that can let a request wait accepts a match with `begin_load`, and the copy then overlaps
the other requests' steps. Otherwise the load is part of the plan for the request's first step.

Two rules keep the bytes right:

- `match` promises a block only once it is in host memory, verified and pinned. A promised load
  therefore always finds its bytes, however the disk behaves.
- A save runs in the background, and the engine may reuse its device blocks meanwhile. So each plan
  lists the saves whose blocks its step overwrites. The ranks *settle* those before the step: they
  cancel a save that has not started, and wait for one that has.

Saving is best effort. A block that finds no free slot before its request ends is dropped.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import NamedTuple

from dyn_cli.core.blocks import BlockHash, CacheIdentity
from dyn_cli.core.media import MediaSpan
from dyn_cli.kvcache.events.publisher import TierEventPublisher
from dyn_cli.kvcache.offload.host_tier import HostBlock
from dyn_cli.kvcache.offload.protocol import BlockTransfer, TransferPlan, TransferResult
from dyn_cli.kvcache.offload.tiers import OffloadTiers

_RETRY_COST_S = 0.002  # about how long an idle engine takes to call `match` again
_SLOT_WAIT_TIMEOUT_S = 1
_STALL_CHECK_INTERVAL_S = 0.1
_NO_BLOCK = -1  # in place of a device block that has left a sliding window


@dataclass(slots=True)
class _RequestState:
    """One request's blocks. A *position* is the index of a block within the request."""

    identity: CacheIdentity
    hashes: list[BlockHash] = field(default_factory=list)
    """The hash at each position, as far as any has been needed."""
    first_matched_at: float = field(default_factory=time.monotonic)
    first_missing: int = 0
    """The first position at which the engine's own cache did not have the whole block."""
    pinned: list[HostBlock] = field(default_factory=list)
    """The host blocks that `match` holds for the positions from `first_missing` on."""
    device_blocks: list[int] = field(default_factory=list)
    num_freed: int = 0
    """How many leading device blocks have left a sliding window."""
    num_full: int = 0
    """How many leading device blocks are computed to their end."""
    num_offloaded: int = 0
    """How many leading blocks are in a tier, or on their way there."""

    def get_parent_hash(self, position: int) -> BlockHash | None:
        return self.hashes[position - 1] if position else None

    def reset_after_preemption(self) -> None:
        self.device_blocks = []
        self.num_freed = self.num_full = self.num_offloaded = 0
        self.first_matched_at = time.monotonic()


class _BlockCopy(NamedTuple):
    """One block of a load or a save. The host block stays pinned until the transfer ends."""

    device_block: int
    host_block: HostBlock


class OffloadScheduler:
    """Plans the transfers of one data-parallel rank.

    Call it from the engine's scheduler thread. Only `complete_transfer` runs on other threads.
    """

    def __init__(
        self, tiers: OffloadTiers, publisher: TierEventPublisher, block_size: int, block_bytes: int
    ) -> None:
        self._tiers = tiers
        self._publisher = publisher
        self._block_size = block_size
        self._block_bytes = block_bytes
        self._requests: dict[Hashable, _RequestState] = {}
        self._transfer_numbers = count(1)
        # Collected for the next plan.
        self._next_load: list[_BlockCopy] = []
        self._next_save: list[_BlockCopy] = []
        self._overwritten_blocks: set[int] = set()
        self._has_failed_save = False
        # Transfers in flight, by number.
        self._loads: dict[int, list[_BlockCopy]] = {}
        self._saves: dict[int, list[_BlockCopy]] = {}
        self._save_sources: dict[int, set[int]] = {}  # the device blocks that each save reads

    def match(
        self,
        request_id: Hashable,
        token_ids: Sequence[int],
        computed_tokens: int,
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
        media: Sequence[MediaSpan] = (),
        reusable_tokens: int | None = None,
        waits: bool = False,
    ) -> int | None:
        """Return how many tokens after the engine's own `computed_tokens` can be loaded.

        None means "ask again later": blocks are still being read from disk, or host slots may soon
        become free. With `waits`, the call blocks for the reads, and does not wait for slots.
        `reusable_tokens` limits the match, by default to all but the last token.

        The engine may call this any number of times, and must call it again after a preemption.
        """
        block_size, request = self._block_size, self._requests.get(request_id)
        if request is None:
            identity = CacheIdentity(cache_salt, adapter, media)
            request = self._requests[request_id] = _RequestState(identity)
        elif request.device_blocks:
            request.reset_after_preemption()
        if reusable_tokens is None:  # the last token is always computed, for its logits
            reusable_tokens = len(token_ids) - 1
        end_position = reusable_tokens // block_size
        request.identity.extend_hashes(request.hashes, token_ids, block_size, end_position)
        with self._tiers.changed:
            if request.first_missing != computed_tokens // block_size:
                self._unpin_match(request)
                request.first_missing = computed_tokens // block_size
            had_enough_slots = self._pin_match(request, end_position)
            if not self._wait_for_reads(request, waits):
                return None
            num_ready = len(list(takewhile(lambda block: block.state == "ready", request.pinned)))
            if not (had_enough_slots or waits) and self._should_wait_for_slots(request, num_ready):
                return None
            self._unpin_match(request, keep=num_ready)
        return max(0, (request.first_missing + num_ready) * block_size - computed_tokens)

    def begin_load(
        self, request_id: Hashable, device_blocks: Sequence[int], end: int
    ) -> BlockTransfer | None:
        """Plan a background load of the last match, up to token `end`.

        `device_blocks` lists all of the request's blocks, and a negative one is not loaded. A rank
        may start the transfer once it has settled the next plan.
        """
        request = self._requests[request_id]
        self._overwritten_blocks.update(device_blocks[request.first_missing :])
        with self._tiers.changed:
            copies = self._accept_match(request, device_blocks, end // self._block_size)
            return self._start_transfer(copies, self._loads)

    def decline_match(self, request_id: Hashable, device_blocks: Sequence[int]) -> None:
        """Release the last match, because the engine fills the request's blocks in another way.

        Another connector may write to them before the request is scheduled.
        """
        request = self._requests[request_id]
        self._overwritten_blocks.update(device_blocks[request.first_missing :])
        if request.pinned:
            with self._tiers.changed:
                self._unpin_match(request)

    def schedule(
        self,
        request_id: Hashable,
        token_ids: Sequence[int],
        new_blocks: Sequence[int],
        start: int,
        end: int,
        freed_tokens: int = 0,
    ) -> None:
        """Record that the next step computes a request's tokens from `start` to `end`.

        `new_blocks` are the device blocks that the request has gained since the last call. `start`
        includes the matched tokens that the engine accepted. `token_ids` must have no draft tokens.
        The first `freed_tokens` have left a sliding window, so their blocks may be another
        request's by now.
        """
        request, block_size = self._requests[request_id], self._block_size
        # The hits in the engine's own cache are only read. Every other new block gets overwritten.
        num_hits = 0 if request.device_blocks else request.first_missing
        self._overwritten_blocks.update(new_blocks[num_hits:])
        request.device_blocks += new_blocks
        for position in range(request.num_freed, freed_tokens // block_size):
            request.device_blocks[position] = _NO_BLOCK
            request.num_freed = position + 1
        request.num_full = min(end, len(token_ids)) // block_size
        # Most decode steps fill no block, and so skip the lock.
        if request.pinned or request.num_offloaded < request.num_full:
            request.identity.extend_hashes(request.hashes, token_ids, block_size, request.num_full)
            with self._tiers.changed:
                first_computed = start // block_size
                self._next_load += self._accept_match(
                    request, request.device_blocks, first_computed
                )
                self._plan_save(request)

    def plan(self) -> TransferPlan:
        """Return the transfers for the step that the calls since the last plan describe."""
        with self._tiers.changed:
            if self._has_failed_save:
                # Running requests may still have those blocks on the device, so check them again.
                self._has_failed_save = False
                for request in self._requests.values():
                    request.num_offloaded = 0
            overwritten, self._overwritten_blocks = self._overwritten_blocks, set()
            settle = [
                number
                for number, sources in self._save_sources.items()
                if not sources.isdisjoint(overwritten)
            ]
            load = self._start_transfer(self._next_load, self._loads)
            save = self._start_transfer(self._next_save, self._saves)
            if save:
                self._save_sources[save.number] = set(save.device_blocks)
        return TransferPlan(settle, load, save)

    def finish(self, request_id: Hashable) -> bool:
        """Forget a request, however it ended, and even if it was never matched.

        Return True if a save is still reading from the request's device blocks.
        """
        request = self._requests.pop(request_id, None)
        if request is None:
            return False
        num_unsaved = request.num_full - request.num_offloaded
        if num_unsaved > 0:
            self._publisher.add_stats("host", dropped_blocks=num_unsaved)
        with self._tiers.changed:
            self._unpin_match(request)
            self._tiers.touch_on_disk(request.hashes[: request.num_full])
            sources = self._save_sources.values()
            return any(not blocks.isdisjoint(request.device_blocks) for blocks in sources)

    def complete_transfer(self, result: TransferResult) -> None:
        """Release the host blocks of a transfer that every rank has finished or cancelled."""
        with self._tiers.changed:
            copies = self._loads.pop(result.number, None)
            if copies:
                self._tiers.unpin(copy.host_block for copy in copies)
                if result.ok:
                    self._publisher.record_load(
                        "host", len(copies), self._block_bytes, result.seconds
                    )
                else:
                    self._publisher.add_stats("host", errors=1)
                return
            copies = self._saves.pop(result.number)
            del self._save_sources[result.number]
            self._has_failed_save |= not result.ok
            self._tiers.finish_filling([copy.host_block for copy in copies], ok=result.ok)
        if result.ok:
            self._publisher.record_save("host", len(copies), self._block_bytes, result.seconds)
        else:
            self._publisher.add_stats("host", dropped_blocks=len(copies))

    # The methods below run under `self._tiers.changed`.

    def _pin_match(self, request: _RequestState, end_position: int) -> bool:
        """Extend the match to the first miss. Return False if host slots ran out before that."""
        for position in range(request.first_missing + len(request.pinned), end_position):
            block_hash = request.hashes[position]
            if not self._tiers.can_load(block_hash):
                break
            block = self._tiers.pin_for_load(block_hash, request.get_parent_hash(position))
            if block is None:
                return False
            request.pinned.append(block)
        return True

    def _unpin_match(self, request: _RequestState, keep: int = 0) -> None:
        self._tiers.unpin(request.pinned[keep:])
        del request.pinned[keep:]

    def _wait_for_reads(self, request: _RequestState, waits: bool) -> bool:
        """Return True if no disk read for the match is still worth waiting for."""
        tiers = self._tiers

        def count_reads() -> int:
            if tiers.is_disk_stalled:
                return 0
            # A failed read ends the match, so the reads after it do not matter.
            usable = takewhile(lambda block: block.state != "discarded", request.pinned)
            return sum(block.state == "reading" for block in usable)

        while waits and count_reads():
            tiers.changed.wait(_STALL_CHECK_INTERVAL_S)
        # If the reads should finish before the engine could ask again, wait for them here.
        if tiers.disk is not None and count_reads() * tiers.disk.last_read_s < _RETRY_COST_S:
            tiers.changed.wait_for(lambda: not count_reads(), _RETRY_COST_S)
        return not count_reads()

    def _should_wait_for_slots(self, request: _RequestState, num_ready: int) -> bool:
        """Return whether a match that ran out of slots may still grow, as others release theirs."""
        return (
            num_ready == len(request.pinned)
            and self._tiers.host.num_pinned > num_ready
            and time.monotonic() - request.first_matched_at < _SLOT_WAIT_TIMEOUT_S
        )

    def _accept_match(
        self, request: _RequestState, device_blocks: Sequence[int], end_position: int
    ) -> list[_BlockCopy]:
        """Turn the match before `end_position` into copies, and unpin the rest.

        If the engine's own hit ended inside a block, that device block is the request's private
        copy, so the load may replace all of it.
        """
        self._unpin_match(request, keep=max(0, end_position - request.first_missing))
        copies = []
        for position, block in enumerate(request.pinned, request.first_missing):
            if device_blocks[position] < 0:  # outside a sliding window
                self._tiers.unpin([block])
            else:
                copies.append(_BlockCopy(device_blocks[position], block))
        request.pinned = []
        return copies

    def _plan_save(self, request: _RequestState) -> None:
        """Save the full blocks that no tier has. If one must wait, resume in the next step."""
        for position in range(request.num_offloaded, request.num_full):
            block_hash, device_block = request.hashes[position], request.device_blocks[position]
            if self._tiers.is_being_read(block_hash):  # the read may yet find the file damaged
                return
            if not self._tiers.touch(block_hash):
                if device_block < 0:
                    return
                block = self._tiers.allocate_for_save(block_hash, request.get_parent_hash(position))
                if block is None:
                    return
                self._next_save.append(_BlockCopy(device_block, block))
            request.num_offloaded += 1

    def _start_transfer(
        self, pending: list[_BlockCopy], in_flight: dict[int, list[_BlockCopy]]
    ) -> BlockTransfer | None:
        """Move the copies out of `pending` into a new entry of `in_flight`, if there are any."""
        if not pending:
            return None
        number = next(self._transfer_numbers)
        copies = in_flight[number] = list(pending)
        pending.clear()
        device_blocks = [copy.device_block for copy in copies]
        return BlockTransfer(number, device_blocks, [copy.host_block.slot for copy in copies])
