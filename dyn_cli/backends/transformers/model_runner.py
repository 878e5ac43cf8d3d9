"""The transformers backend's model runner, which computes each step in one forward pass."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from dyn_cli.backends.batching.engine import ChunkResult
from dyn_cli.backends.batching.scheduler import SampledToken, ScheduledSequence, TokenChunk
from dyn_cli.backends.batching.token_masks import TokenMasks
from dyn_cli.backends.transformers.attention import UnsupportedAttention
from dyn_cli.backends.transformers.batch import InputBatch
from dyn_cli.backends.transformers.kv_cache import PagedKvCache
from dyn_cli.backends.transformers.loading import build_unsupported_error
from dyn_cli.backends.transformers.sampler import apply_token_mask, compute_logprob, sample
from dyn_cli.core.errors import EngineError, MigrationFailed
from dyn_cli.core.request import Request, Sampling
from dyn_cli.grammar.libraries import GrammarLibraries


class TorchModelRunner:
    """A `ModelRunner` that runs a Hugging Face model on a thread of its own."""

    def __init__(
        self,
        model: Any,
        kv_cache: PagedKvCache,
        block_size: int,
        torch_thread: ThreadPoolExecutor,
        grammars: GrammarLibraries,
    ) -> None:
        self._model = model
        self._kv_cache = kv_cache
        self._block_size = block_size
        self._torch_thread = torch_thread
        self._grammars = grammars
        self._masks: dict[ScheduledSequence, TokenMasks] = {}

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
        logits_rows = iter(_compute_logits(self._model, chunks, self._kv_cache, self._block_size))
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


def profile_kv_cache(model: Any) -> PagedKvCache:
    """Run the model on one token, and return a one-slot cache with the shape of each layer's KV.

    Raises `ConfigError` if the run shows that some layer does not use paged attention.
    """
    kv_cache = PagedKvCache(num_slots=1)
    request = Request(id="", token_ids=[0], sampling=Sampling(max_tokens=1))
    seq = ScheduledSequence(request, token_ids=[0], block_ids=[0])
    try:
        _compute_logits(model, [TokenChunk(seq, 0, 1)], kv_cache, block_size=1)
    except UnsupportedAttention as error:
        raise build_unsupported_error(model.config, str(error)) from error
    if len(kv_cache.layers) != model.config.get_text_config().num_hidden_layers:
        raise build_unsupported_error(model.config, "some of their layers are not attention")
    return kv_cache


@torch.inference_mode()
def _compute_logits(
    model: Any, chunks: Sequence[TokenChunk], kv_cache: PagedKvCache, block_size: int
) -> Tensor:
    """Run one forward pass, and return float32 logits for the positions that need them.

    Each chunk in turn has one row for each of its `logprob_positions`, then one if it samples.
    """
    batch = InputBatch(chunks, kv_cache, block_size, model.device)
    logits: Tensor = model(
        input_ids=batch.token_ids,
        position_ids=batch.positions,
        use_cache=False,
        logits_to_keep=batch.logits_indices,
        dyn_batch=batch,
    ).logits
    return logits[0].float()
