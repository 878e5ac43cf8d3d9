"""The batch scheduler, which decides what each engine step computes.

The scheduler has no clock, I/O or tensors, so `dyn replay` can also run it on simulated time. As in
vLLM, there are no separate prefill and decode phases: each step advances every running sequence's
`num_computed_tokens` towards its length, within a token budget.
"""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from dyn_cli.core.blocks import BlockHash, CacheIdentity
from dyn_cli.core.media import MediaExpansion, MediaSpan, expand_prompt
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import EngineOutput, FinishReason, Logprob, Request, Speculation
from dyn_cli.kvcache.block_pool import BlockPool


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    """The size of one rank's KV cache, and the limits on its batches."""

    block_size: int
    num_blocks: int
    """Must hold the longest allowed sequence, so that the oldest one can always finish."""
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool = True


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """The scheduler's state for one sequence. Instances compare and hash by identity."""

    request: Request
    token_ids: list[int]
    """The prompt, followed by the tokens generated so far."""
    num_computed_tokens: int = 0
    """The number of leading tokens whose KV is in `block_ids`."""
    block_ids: list[int] = field(default_factory=list)
    block_hashes: list[BlockHash] = field(default_factory=list)
    """The hashes that `hash_full_blocks` has computed so far."""
    cached_tokens: int | None = None
    """The prefix cache hit at first admission.

    A hit after preemption is not counted, because the sequence computed those tokens itself.
    """
    is_paused: bool = False
    """Whether the sequence sits out the steps, because its next token mask is not ready."""
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """The model runner appends one entry for each of a chunk's `logprob_positions`."""
    media: Sequence[MediaSpan] = ()
    """The spans of the prompt's media, once `expand_media` has been called."""

    @property
    def pending_logprob_positions(self) -> range:
        """The prompt positions whose logits are still needed to complete `prompt_logprobs`."""
        if self.request.sampling.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), len(self.request.token_ids) - 1)

    @property
    def num_generated(self) -> int:
        """The number of output tokens, including those generated before a migration."""
        return len(self.token_ids) - len(self.request.token_ids)

    def hash_full_blocks(self, block_size: int) -> list[BlockHash]:
        """Return the hash of every full block, computing only those that are new."""
        identity = CacheIdentity(self.request.cache_salt, self.request.adapter, self.media)
        num_blocks = len(self.token_ids) // block_size
        identity.extend_hashes(self.block_hashes, self.token_ids, block_size, num_blocks)
        return self.block_hashes

    def expand_media(self, card: ModelCard, expansions: Sequence[MediaExpansion]) -> None:
        """Replace the placeholders in the prompt. Call this before the sequence is queued."""
        request = self.request
        prompt, self.media = expand_prompt(request.token_ids, card.media, request.media, expansions)
        self.request = replace(request, token_ids=prompt)
        self.token_ids = prompt + request.generated


# The next two records are created for every token. A `Struct` that the garbage collector does not
# track is the cheapest kind to create.


class TokenChunk(Struct, frozen=True, gc=False):
    """The tokens `start:end` of a sequence, to be computed in one step."""

    seq: ScheduledSequence
    start: int
    end: int

    @property
    def needs_sampling(self) -> bool:
        """Whether the chunk yields a new token: true for decodes and for a prefill's last chunk."""
        return self.end == len(self.seq.token_ids)

    @property
    def logprob_positions(self) -> range:
        """The positions in this chunk whose logits are needed for prompt logprobs."""
        pending = self.seq.pending_logprob_positions
        return range(max(self.start, pending.start), min(self.end, pending.stop))


class SampledToken(Struct, frozen=True, gc=False):
    """One step's output for a sequence: a token, or several with speculative decoding."""

    token_ids: Sequence[int]
    is_last: bool = False
    """Whether the sequence ends here even without a stop token, as sim's replies do."""
    logprobs: Sequence[Logprob] | None = None
    speculation: Speculation | None = None
    """The sequence's speculative decoding counts so far."""


OffloadLookup = Callable[[ScheduledSequence, int, int], int | None]
"""Returns how many more tokens the host and disk tiers can load into a sequence's blocks.

The arguments are the sequence, the number of its tokens found in the device cache, and the most
that may come from any cache. None means that the tiers do not know yet, so ask again later.
"""


class BatchScheduler:
    """Schedules one rank's sequences by priority, and then by arrival.

    When blocks run out, the most recently admitted sequence is preempted: it releases its blocks,
    returns to the queue, and is recomputed later.
    """

    def __init__(
        self, config: SchedulerConfig, lookup_offloaded: OffloadLookup = lambda *_: 0
    ) -> None:
        self.config = config
        self._lookup_offloaded = lookup_offloaded
        self.pool = BlockPool(config.num_blocks)
        self.waiting: deque[ScheduledSequence] = deque()
        self.running: list[ScheduledSequence] = []
        self.loading: dict[ScheduledSequence, int] = {}
        """Sequences that hold blocks and wait for offloaded KV, with the tokens being loaded."""

    def add(self, seq: ScheduledSequence) -> None:
        insort_right(self.waiting, seq, key=_get_priority)

    def remove(self, seq: ScheduledSequence) -> None:
        """Remove a sequence and release its blocks. Does nothing if it was already removed.

        Call this only between steps, and never for a sequence in `loading`.
        """
        if seq in self.running:
            self.running.remove(seq)
            self._release_blocks(seq)
        elif seq in self.waiting:
            self.waiting.remove(seq)

    def finish_load(self, seq: ScheduledSequence, *, succeeded: bool) -> None:
        """Let a sequence run once its load has ended. After a failure it computes those tokens."""
        loaded_tokens = self.loading.pop(seq)
        if succeeded:
            start = seq.num_computed_tokens
            seq.num_computed_tokens += loaded_tokens
            self._cache_full_blocks(seq, start, seq.num_computed_tokens)
        self._mark_running(seq)

    def schedule(self) -> list[TokenChunk]:
        """Choose the next step's chunks: running sequences first, then newly admitted ones."""
        budget, block_size = self.config.max_num_batched_tokens, self.config.block_size
        chunks: list[TokenChunk] = []
        index = 0
        while budget and (index < len(self.running) or self._admit_next()):
            if index == len(self.running):  # the admitted sequence went to `loading`
                continue
            seq = self.running[index]
            index += 1
            if seq.is_paused:
                continue
            if len(seq.token_ids) > len(seq.block_ids) * block_size and not self._grow(seq):
                break
            start = seq.num_computed_tokens
            end = min(len(seq.token_ids), start + budget)
            chunks.append(TokenChunk(seq, start, end))
            budget -= end - start
        return chunks

    def complete(self, chunk: TokenChunk, sampled: SampledToken | None) -> EngineOutput | None:
        """Record a computed chunk, and return its output if it sampled a token.

        A sequence that finishes is removed from the scheduler.
        """
        seq, block_size = chunk.seq, self.config.block_size
        seq.num_computed_tokens = chunk.end
        # Most decode steps fill no block, so the first comparison saves them a call.
        if chunk.start // block_size < chunk.end // block_size and self.config.prefix_caching:
            self._cache_full_blocks(seq, chunk.start, chunk.end)
        if sampled is None:
            return None
        old_length = len(seq.token_ids)
        is_first_output = old_length == len(seq.request.token_ids)
        finish = self._append_tokens(seq, sampled)
        if finish:
            self.remove(seq)
        token_ids = seq.token_ids[old_length:]
        # The arguments are positional because keywords cost more, and this runs for every token.
        return EngineOutput(
            token_ids,
            finish,
            seq.cached_tokens or 0,
            list(sampled.logprobs[: len(token_ids)]) if sampled.logprobs else None,
            seq.prompt_logprobs if is_first_output else None,
            sampled.speculation,
        )

    def _admit_next(self) -> bool:
        """Admit the first waiting sequence whose offload lookup is done, if there is room."""
        block_size = self.config.block_size
        free_slots = self.config.max_num_seqs - len(self.running) - len(self.loading)
        for seq in islice(self.waiting, free_slots):
            # Logits are not cached, so every position whose logits are needed must be computed.
            pending = seq.pending_logprob_positions
            reusable_tokens = pending.start if pending else len(seq.token_ids) - 1
            hashes = seq.hash_full_blocks(block_size)[: reusable_tokens // block_size]
            cached_blocks = self.pool.match(hashes)
            tokens_to_load = self._lookup_offloaded(
                seq, len(cached_blocks) * block_size, reusable_tokens
            )
            if tokens_to_load is not None:
                return self._admit(seq, cached_blocks, tokens_to_load)
        return False

    def _admit(
        self, seq: ScheduledSequence, cached_blocks: Sequence[int], tokens_to_load: int
    ) -> bool:
        """Allocate all the blocks of a waiting sequence. Return False if too few are free."""
        num_new_blocks = self._count_blocks_needed(seq) - len(cached_blocks)
        block_ids = self.pool.acquire(num_new_blocks, cached_blocks)
        if block_ids is None:
            return False
        seq.block_ids = block_ids
        seq.num_computed_tokens = len(cached_blocks) * self.config.block_size
        self.waiting.remove(seq)
        if tokens_to_load:
            self.loading[seq] = tokens_to_load
        else:
            self._mark_running(seq)
        return True

    def _mark_running(self, seq: ScheduledSequence) -> None:
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.num_computed_tokens
        self.running.append(seq)

    def _grow(self, seq: ScheduledSequence) -> bool:
        """Allocate blocks for a running sequence's new tokens, preempting others if necessary.

        Return False if the sequence itself was preempted.
        """
        num_new_blocks = self._count_blocks_needed(seq) - len(seq.block_ids)
        while (block_ids := self.pool.acquire(num_new_blocks)) is None:
            preempted = self.running.pop()
            self._release_blocks(preempted)
            insort_left(self.waiting, preempted, key=_get_priority)
            if preempted is seq:
                return False
        seq.block_ids += block_ids
        return True

    def _append_tokens(self, seq: ScheduledSequence, sampled: SampledToken) -> FinishReason | None:
        """Append sampled tokens up to the first that ends the sequence, and return why it ended."""
        sampling = seq.request.sampling
        for num_generated, token_id in enumerate(sampled.token_ids, seq.num_generated + 1):
            seq.token_ids.append(token_id)
            if token_id in sampling.stop_token_ids and num_generated > sampling.min_tokens:
                return "stop"
            if num_generated >= sampling.max_tokens:
                return "length"
        return "stop" if sampled.is_last else None

    def _cache_full_blocks(self, seq: ScheduledSequence, start: int, end: int) -> None:
        """Add the blocks that the tokens `start:end` filled to the prefix cache."""
        block_size = self.config.block_size
        hashes = seq.hash_full_blocks(block_size)
        for index in range(start // block_size, end // block_size):
            self.pool.cache_block(seq.block_ids[index], hashes[index])

    def _release_blocks(self, seq: ScheduledSequence) -> None:
        self.pool.release(seq.block_ids)
        seq.block_ids = []
        seq.num_computed_tokens = 0

    def _count_blocks_needed(self, seq: ScheduledSequence) -> int:
        return cdiv(len(seq.token_ids), self.config.block_size)


def cdiv(numerator: int, denominator: int) -> int:
    """Divide, rounding up."""
    return -(-numerator // denominator)


def _get_priority(seq: ScheduledSequence) -> int:
    return seq.request.sampling.priority
