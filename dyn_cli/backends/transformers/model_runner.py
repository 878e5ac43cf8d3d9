"""The transformers backend's model runner, which turns each step's logits into tokens."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from dyn_cli.backends.batching.engine import ChunkResult
from dyn_cli.backends.batching.scheduler import SampledToken, ScheduledSequence, TokenChunk
from dyn_cli.backends.batching.token_masks import TokenMasks
from dyn_cli.backends.transformers.sampler import apply_token_mask, compute_logprob, sample
from dyn_cli.core.errors import EngineError, MigrationFailed
from dyn_cli.grammar.libraries import GrammarLibraries


class TorchModelRunner(ABC):
    """A `ModelRunner` that runs a Hugging Face model on a thread of its own, and samples."""

    def __init__(self, torch_thread: ThreadPoolExecutor, grammars: GrammarLibraries) -> None:
        self._torch_thread = torch_thread
        self._grammars = grammars
        self._masks: dict[ScheduledSequence, TokenMasks] = {}

    @abstractmethod
    def compute_logits(self, chunks: Sequence[TokenChunk]) -> Tensor:
        """Return float32 logits for the positions that need them.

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
        return await loop.run_in_executor(self._torch_thread, self._compute_step, chunks)

    def close(self) -> None:
        self._torch_thread.shutdown()

    @torch.inference_mode()
    def _compute_step(self, chunks: Sequence[TokenChunk]) -> list[ChunkResult]:
        logits_rows = iter(self.compute_logits(chunks))
        return [self._process_logits(chunk, logits_rows) for chunk in chunks]

    def _process_logits(self, chunk: TokenChunk, logits_rows: Iterator[Tensor]) -> ChunkResult:
        """Consume a chunk's rows of logits: record its prompt logprobs, and then sample."""
        seq, sampling = chunk.seq, chunk.seq.request.sampling
        for position in chunk.logprob_positions:
            next_token_id = seq.token_ids[position + 1]
            seq.prompt_logprobs.append(
                compute_logprob(next(logits_rows), next_token_id, sampling.prompt_logprobs or 0)
            )
        if not chunk.needs_sampling:
            return None
        logits = next(logits_rows)
        try:
            # Sampling changes the logits in place, and logprobs must come from the original ones.
            token_id = self._sample(logits if sampling.logprobs is None else logits.clone(), seq)
        except EngineError as error:
            return error
        if sampling.logprobs is None:
            return SampledToken([token_id])
        logprob = compute_logprob(logits, token_id, sampling.logprobs)
        return SampledToken([token_id], logprobs=[logprob])

    def _sample(self, logits: Tensor, seq: ScheduledSequence) -> int:
        """Sample a token, among those that the sequence's grammar allows if it has one."""
        masks = self._masks.get(seq)
        if masks is None:
            return sample(logits, seq)
        apply_token_mask(logits, masks.get())
        token_id = sample(logits, seq)
        masks.advance(token_id)
        return token_id
