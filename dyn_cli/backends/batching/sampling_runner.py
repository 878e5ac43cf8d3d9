"""The part of a model runner that turns each step's logits into tokens, for any array library."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Generic, Protocol, TypeVar

from dyn_cli.backends.batching.engine import ChunkResult
from dyn_cli.backends.batching.scheduler import SampledToken, ScheduledSequence, TokenChunk
from dyn_cli.backends.batching.token_masks import TokenMasks
from dyn_cli.core.errors import EngineError, MigrationFailed
from dyn_cli.core.request import Logprob
from dyn_cli.grammar.libraries import GrammarLibraries

Logits = TypeVar("Logits")
"""One position's float32 logits, as a torch tensor or a numpy array."""
Built = TypeVar("Built")

MIN_TEMPERATURE = 1e-5  # sampling is greedy below this
NO_TOKEN_LEFT = "allowed_token_ids or bad_words leave no token to continue the response."


def build_on_model_thread(name: str, build: Callable[[ThreadPoolExecutor], Built]) -> Built:
    """Call `build` on a new thread, which it gets as its argument, to keep for every step."""
    thread = ThreadPoolExecutor(1, name)
    try:
        return thread.submit(build, thread).result()
    except BaseException:
        thread.shutdown(wait=False)
        raise


class TokenSampler(Protocol[Logits]):
    """The arithmetic of sampling. Each backend has a module with these functions."""

    def sample(self, logits: Logits, seq: ScheduledSequence) -> int:
        """Return the sequence's next token. May change `logits` in place."""

    def apply_token_mask(self, logits: Logits, mask: bytearray) -> None: ...

    def compute_logprob(self, logits: Logits, token_id: int, num_top: int) -> Logprob: ...

    def copy_logits(self, logits: Logits) -> Logits: ...


class SamplingModelRunner(ABC, Generic[Logits]):
    """A `ModelRunner` that runs a model on a thread of its own, and samples under grammars."""

    def __init__(
        self, thread: ThreadPoolExecutor, grammars: GrammarLibraries, sampler: TokenSampler[Logits]
    ) -> None:
        self._thread = thread
        self._grammars = grammars
        self._sampler = sampler
        self._masks: dict[ScheduledSequence, TokenMasks] = {}

    @abstractmethod
    def compute_logits(self, chunks: Sequence[TokenChunk]) -> Iterable[Logits]:
        """Return the logits of the positions that need them.

        Each chunk in turn has one row for each of its `logprob_positions`, then one if it samples.
        """

    async def add_sequence(self, seq: ScheduledSequence) -> None:
        if seq.request.grammar is None:
            return
        matcher = await self._grammars.create_matcher(seq.request.grammar)
        # A migrated sequence's matcher must first advance past the tokens generated so far.
        if not await asyncio.to_thread(all, map(matcher.accept, seq.request.generated)):
            raise MigrationFailed("the new worker's grammar rejects the tokens generated so far")
        vocabulary = self._grammars.vocabulary
        self._masks[seq] = await asyncio.to_thread(TokenMasks, seq, matcher, vocabulary)

    def remove_sequence(self, seq: ScheduledSequence) -> None:
        self._masks.pop(seq, None)

    async def step(self, chunks: Sequence[TokenChunk]) -> list[ChunkResult]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._compute_step, chunks)

    def close(self) -> None:
        self._thread.shutdown()

    def _compute_step(self, chunks: Sequence[TokenChunk]) -> list[ChunkResult]:
        logits_rows = iter(self.compute_logits(chunks))
        return [self._process_logits(chunk, logits_rows) for chunk in chunks]

    def _process_logits(self, chunk: TokenChunk, logits_rows: Iterator[Logits]) -> ChunkResult:
        """Consume a chunk's rows of logits: record its prompt logprobs, and then sample."""
        seq, sampling, sampler = chunk.seq, chunk.seq.request.sampling, self._sampler
        for position in chunk.logprob_positions:
            token_id, num_top = seq.token_ids[position + 1], sampling.prompt_logprobs or 0
            logprob = sampler.compute_logprob(next(logits_rows), token_id, num_top)
            seq.prompt_logprobs.append(logprob)
        if not chunk.needs_sampling:
            return None
        logits = next(logits_rows)
        # Sampling changes the logits in place, and logprobs must come from the original ones.
        changeable = logits if sampling.logprobs is None else sampler.copy_logits(logits)
        try:
            token_id = self._sample(changeable, seq)
        except EngineError as error:
            return error
        if sampling.logprobs is None:
            return SampledToken([token_id])
        logprob = sampler.compute_logprob(logits, token_id, sampling.logprobs)
        return SampledToken([token_id], logprobs=[logprob])

    def _sample(self, logits: Logits, seq: ScheduledSequence) -> int:
        """Sample a token, among those that the sequence's grammar allows if it has one."""
        masks = self._masks.get(seq)
        if masks is None:
            return self._sampler.sample(logits, seq)
        self._sampler.apply_token_mask(logits, masks.get())
        token_id = self._sampler.sample(logits, seq)
        masks.advance(token_id)
        return token_id


def draw_uniform(seq: ScheduledSequence) -> float:
    """Return the random number from 0 to 1 that picks the sequence's next token.

    With a seed, the number depends only on the seed and the position. So batching, preemption and
    migration do not change it.
    """
    seed = seq.request.sampling.seed
    return Random(None if seed is None else f"{seed}/{seq.num_generated}").random()


def list_bad_word_endings(seq: ScheduledSequence) -> list[int]:
    """Return the tokens that would complete one of the request's `bad_words` if they came next."""
    endings = []
    for *prefix, last in seq.request.bad_words_token_ids:
        start = len(seq.token_ids) - len(prefix)
        if start >= len(seq.request.token_ids) and seq.token_ids[start:] == prefix:
            endings.append(last)
    return endings
