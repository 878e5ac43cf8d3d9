"""Decides what each step computes. It has no clock, no I/O and no tensors."""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct

from dyn_cli.core.blocks import BlockHash, hash_blocks, root_hash
from dyn_cli.core.request import EngineOutput, FinishReason, Logprob, Request, Speculation
from dyn_cli.kvcache.block_pool import BlockPool


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    block_size: int
    num_blocks: int
    """Enough for the longest sequence, so that the oldest one can always finish."""
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool = True


@dataclass(eq=False, slots=True)
class ScheduledRequest:
    """A request inside the scheduler."""

    request: Request
    token_ids: list[int]
    """The prompt, then what was generated."""
    computed: int = 0
    """How many leading tokens have their KV in `blocks`."""
    blocks: list[int] = field(default_factory=list)
    hashes: list[BlockHash] = field(default_factory=list)
    cached_tokens: int | None = None
    """The prefix hit at first admission. A hit after preemption is the job's own work."""
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """The model adds to these, for the `scored` positions of each chunk."""

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_logprobs` still needs."""
        if self.request.sampling.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), len(self.request.token_ids) - 1)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.token_ids)

    def full_blocks(self, size: int) -> list[BlockHash]:
        if len(self.hashes) < len(self.token_ids) // size:
            salt, adapter = self.request.cache_salt, self.request.adapter
            parent = self.hashes[-1] if self.hashes else root_hash(salt, adapter)
            self.hashes += hash_blocks(self.token_ids[len(self.hashes) * size :], size, parent)
        return self.hashes


class TokenChunk(Struct, frozen=True, gc=False):
    """Tokens `start` to `end` of a job, to be computed in this step."""

    job: ScheduledRequest
    start: int
    end: int

    @property
    def samples(self) -> bool:
        """False for all but the last chunk of a prefill."""
        return self.end == len(self.job.token_ids)

    @property
    def scored(self) -> range:
        unscored = self.job.unscored
        return range(max(self.start, unscored.start), min(self.end, unscored.stop))


class SampledToken(Struct, frozen=True, gc=False):
    token_ids: Sequence[int]
    ends: bool = False
    """The model has nothing more to say, even without a stop token."""
    logprobs: Sequence[Logprob] | None = None
    speculation: Speculation | None = None
    """The job's counts so far."""


Loadable = Callable[[ScheduledRequest, int, int], int | None]
"""Given the tokens that are cached and those that may be: how many more a lower tier can load into
the job's blocks. None means that it does not know yet."""


class BatchScheduler:
    """By priority, then by arrival. When blocks run out, the newest job goes back to the queue."""

    def __init__(self, limits: SchedulerConfig, loadable: Loadable = lambda *_: 0) -> None:
        self.limits = limits
        self._loadable = loadable
        self.pool = BlockPool(limits.num_blocks)
        self.waiting: deque[ScheduledRequest] = deque()
        self.running: list[ScheduledRequest] = []
        self.loading: dict[ScheduledRequest, int] = {}
        """Jobs that hold blocks and wait for a lower tier, each with the tokens on their way."""

    def add(self, job: ScheduledRequest) -> None:
        insort_right(self.waiting, job, key=_priority)

    def remove(self, job: ScheduledRequest) -> None:
        """Between steps only, and not while it is `loading`. A job that has left is no error."""
        if job in self.running:
            self.running.remove(job)
            self._release(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def finish_load(self, job: ScheduledRequest, *, succeeded: bool) -> None:
        """Let a job run once its load has ended. After a failure it computes those tokens."""
        size, loaded_tokens = self.limits.block_size, self.loading.pop(job)
        end = job.computed + loaded_tokens if succeeded else job.computed
        for n in range(job.computed // size, end // size):
            self.pool.remember(job.blocks[n], job.full_blocks(size)[n])
        job.computed = end
        self._run(job)

    def schedule(self) -> list[TokenChunk]:
        budget, size = self.limits.max_num_batched_tokens, self.limits.block_size
        chunks: list[TokenChunk] = []
        while budget and (len(chunks) < len(self.running) or self._admit()):
            if len(chunks) == len(self.running):  # the admitted job is loading
                continue
            job = self.running[len(chunks)]
            if len(job.token_ids) > len(job.blocks) * size and not self._grow(job):
                break
            end = min(len(job.token_ids), job.computed + budget)
            chunks.append(TokenChunk(job, job.computed, end))
            budget -= end - job.computed
        return chunks

    def complete(self, chunk: TokenChunk, sampled: SampledToken | None) -> EngineOutput | None:
        """Records a computed chunk. A job that finishes leaves the scheduler."""
        job, size = chunk.job, self.limits.block_size
        job.computed = chunk.end
        if chunk.start // size < chunk.end // size and self.limits.prefix_caching:
            for n in range(chunk.start // size, chunk.end // size):
                self.pool.remember(job.blocks[n], job.full_blocks(size)[n])
        if sampled is None:
            return None
        before = len(job.token_ids)
        is_first = before == len(job.request.token_ids)
        if finish := self._append(job, sampled):
            self.remove(job)
        token_ids = job.token_ids[before:]
        return EngineOutput(
            token_ids,
            finish,
            job.cached_tokens or 0,
            list(sampled.logprobs[: len(token_ids)]) if sampled.logprobs else None,
            job.prompt_logprobs if is_first else None,
            sampled.speculation,
        )

    def _admit(self) -> bool:
        """The first job that is not waiting for a lower tier, if there is room for it."""
        size = self.limits.block_size
        room = self.limits.max_num_seqs - len(self.running) - len(self.loading)
        for job in islice(self.waiting, room):
            # Only KV is cached, so a position whose logits are needed is always computed.
            first_needed = job.unscored.start if job.unscored else len(job.token_ids) - 1
            cached = self.pool.match(job.full_blocks(size)[: first_needed // size])
            if (loaded := self._loadable(job, len(cached) * size, first_needed)) is not None:
                return self._start(job, cached, loaded)
        return False

    def _start(self, job: ScheduledRequest, cached: Sequence[int], loaded_tokens: int) -> bool:
        size = self.limits.block_size
        blocks = self.pool.acquire(self._blocks_needed(job) - len(cached), cached)
        if blocks is None:
            return False
        job.blocks, job.computed = blocks, len(cached) * size
        self.waiting.remove(job)
        if loaded_tokens:
            self.loading[job] = loaded_tokens
        else:
            self._run(job)
        return True

    def _run(self, job: ScheduledRequest) -> None:
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
        self.running.append(job)

    def _grow(self, job: ScheduledRequest) -> bool:
        """Finds blocks for all of the job's tokens. False if the job itself had to yield."""
        while (blocks := self.pool.acquire(self._blocks_needed(job) - len(job.blocks))) is None:
            newest = self.running.pop()
            self._release(newest)
            insort_left(self.waiting, newest, key=_priority)
            if newest is job:
                return False
        job.blocks += blocks
        return True

    def _append(self, job: ScheduledRequest, sampled: SampledToken) -> FinishReason | None:
        sampling = job.request.sampling
        for generated, token_id in enumerate(sampled.token_ids, job.generated + 1):
            job.token_ids.append(token_id)
            if token_id in sampling.stop_token_ids and generated > sampling.min_tokens:
                return "stop"
            if generated >= sampling.max_tokens:
                return "length"
        return "stop" if sampled.ends else None

    def _release(self, job: ScheduledRequest) -> None:
        self.pool.release(job.blocks)
        job.blocks, job.computed = [], 0

    def _blocks_needed(self, job: ScheduledRequest) -> int:
        return -(-len(job.token_ids) // self.limits.block_size)


def _priority(job: ScheduledRequest) -> int:
    return job.request.sampling.priority
