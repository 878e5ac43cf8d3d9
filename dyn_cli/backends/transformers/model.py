"""Computes the scheduler's steps, each in one forward pass."""

import argparse
import asyncio
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from dyn_cli.backends.batching.arguments import fit_context, limits_from
from dyn_cli.backends.batching.engine import BatchingEngine
from dyn_cli.backends.batching.kv_offload import Connector
from dyn_cli.backends.batching.scheduler import SampledToken, ScheduledRequest, TokenChunk
from dyn_cli.backends.common.kv_offload import check_prefix_caching, with_cache_identity
from dyn_cli.backends.common.vocabulary import build_grammar_vocabulary
from dyn_cli.backends.transformers.arguments import parse
from dyn_cli.backends.transformers.attention import UnsupportedAttention
from dyn_cli.backends.transformers.batch import Batch
from dyn_cli.backends.transformers.kv_store import KVStore
from dyn_cli.backends.transformers.loading import (
    context_limit,
    load_config,
    load_model,
    unsupported,
)
from dyn_cli.backends.transformers.sampler import restrict, sample, score
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError, EngineError, MigrationFailed
from dyn_cli.core.request import Request, Sampling
from dyn_cli.grammar.libraries import GrammarLibraries, accept_token, compute_token_mask
from dyn_cli.grammar.protocol import GrammarMatcher
from dyn_cli.kvcache.offload.tensors import TensorCache

log = logging.getLogger(__name__)

_GPU_CACHE_SHARE = 0.7  # of what the weights leave; the rest is for activations
_CPU_CACHE_SHARE = 0.125
_MAX_CPU_CACHE_BYTES = 4 * 2**30


def start(launch: EngineLaunch) -> BatchingEngine:
    # torch is slower when its work moves between threads, so one thread loads and steps.
    thread = ThreadPoolExecutor(1, "torch")
    try:
        return thread.submit(_start, launch, thread).result()
    except BaseException:
        thread.shutdown(wait=False)
        raise


def _start(launch: EngineLaunch, thread: ThreadPoolExecutor) -> BatchingEngine:
    args = parse(launch.args, from_dyn=True)
    device, config = _device(args), load_config(args)
    limit = context_limit(config)
    if (args.max_model_len or 0) > limit:
        raise ConfigError(
            f"--max-model-len is {args.max_model_len}, but this model's context is {limit} tokens. "
            "Lower it."
        )
    if args.num_blocks:
        fit_context(args.max_model_len, limit, limits_from(args, args.num_blocks))
    offload = None
    if launch.offload:
        check_prefix_caching(args)
        # No other flag changes the KV without showing in the tensors' layout.
        settings = {"trust_remote_code": args.trust_remote_code}
        offload = with_cache_identity(launch, f"transformers {transformers.__version__}", settings)

    launch.announce("loading weights")
    module = load_model(args, config, device)
    trial = _trial_store(module)
    block_bytes = args.block_size * trial.bytes_per_slot
    useful_blocks = args.max_num_seqs * -(-(args.max_model_len or limit) // args.block_size)
    limits = limits_from(args, max(1, min(_cache_bytes(device) // block_bytes, useful_blocks)))
    info = EngineInfo(
        backend="transformers",
        version=transformers.__version__,
        dp_size=1,
        block_size=limits.block_size,
        blocks_per_rank=limits.num_blocks,
        prefix_caching=limits.prefix_caching,
        context_length=fit_context(args.max_model_len, limit, limits),
        vocab_size=config.get_text_config().vocab_size,
        grammar_backends=launch.grammar_backends,
        resumes=True,
    )
    log.info(
        "%s on %s; context %d tokens; cache of %d blocks, %d MiB when full",
        *(module.dtype, device, info.context_length),
        *(limits.num_blocks, limits.num_blocks * block_bytes // 2**20),
    )
    store = trial.resized(limits.num_blocks * limits.block_size)
    grammars = GrammarLibraries(build_grammar_vocabulary(launch.card, info.vocab_size))
    model = TorchModel(module, store, limits.block_size, thread, grammars)
    if offload is None:
        return BatchingEngine(info, limits, model)
    cache = TensorCache(store.by_block(limits.block_size))
    return BatchingEngine(info, limits, model, [Connector(offload, cache, limits.block_size, 0)])


class TorchModel:
    def __init__(
        self,
        module: Any,
        store: KVStore,
        block_size: int,
        thread: ThreadPoolExecutor,
        grammars: GrammarLibraries,
    ) -> None:
        self._module = module
        self._store = store
        self._block_size = block_size
        self._thread = thread
        self._grammars = grammars
        self._matchers: dict[ScheduledRequest, GrammarMatcher] = {}

    async def prepare(self, job: ScheduledRequest) -> None:
        if grammar := job.request.grammar:
            matcher = await self._grammars.matcher(grammar)
            if not await asyncio.to_thread(all, map(matcher.accept, job.request.generated)):
                raise MigrationFailed("another worker's grammar refuses its tokens")
            self._matchers[job] = matcher

    def forget(self, job: ScheduledRequest) -> None:
        self._matchers.pop(job, None)

    async def step(self, chunks: Sequence[TokenChunk]) -> list[SampledToken | EngineError | None]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._step, chunks)

    def close(self) -> None:
        self._thread.shutdown()

    @torch.inference_mode()
    def _step(self, chunks: Sequence[TokenChunk]) -> list[SampledToken | EngineError | None]:
        rows = iter(_forward(self._module, chunks, self._store, self._block_size))
        return [self._finish(chunk, rows) for chunk in chunks]

    def _finish(
        self, chunk: TokenChunk, rows: Iterator[torch.Tensor]
    ) -> SampledToken | EngineError | None:
        job, sampling = chunk.job, chunk.job.request.sampling
        job.prompt_logprobs += [
            score(next(rows), job.token_ids[position + 1], sampling.prompt_logprobs or 0)
            for position in chunk.scored
        ]
        if not chunk.samples:
            return None
        logits = next(rows)
        try:
            token_id = self._draw(logits if sampling.logprobs is None else logits.clone(), job)
        except EngineError as error:
            return error
        if sampling.logprobs is None:
            return SampledToken([token_id])
        return SampledToken([token_id], logprobs=[score(logits, token_id, sampling.logprobs)])

    def _draw(self, logits: torch.Tensor, job: ScheduledRequest) -> int:
        if (matcher := self._matchers.get(job)) is None:
            return sample(logits, job)
        restrict(logits, compute_token_mask(matcher, self._grammars.vocabulary))
        accept_token(matcher, token_id := sample(logits, job))
        return token_id


@torch.inference_mode()
def _forward(
    module: Any, chunks: Sequence[TokenChunk], store: KVStore, block_size: int
) -> torch.Tensor:
    """For each chunk, a row of logits per scored position, and then one if it samples."""
    batch = Batch(chunks, store, block_size, module.device)
    logits: torch.Tensor = module(
        input_ids=batch.token_ids,
        position_ids=batch.positions,
        use_cache=False,
        logits_to_keep=batch.logit_rows,
        dyn_batch=batch,
    ).logits
    return logits[0].float()


def _trial_store(module: Any) -> KVStore:
    """With the KV of one token. That also shows whether every layer uses the paged cache."""
    store = KVStore(1)
    job = ScheduledRequest(
        Request(id="", token_ids=[0], sampling=Sampling(max_tokens=1)), [0], blocks=[0]
    )
    try:
        _forward(module, [TokenChunk(job, 0, 1)], store, block_size=1)
    except UnsupportedAttention as error:
        raise unsupported(module.config, str(error)) from error
    if len(store.layers) != module.config.get_text_config().num_hidden_layers:
        raise unsupported(module.config, "some of their layers are not attention")
    return store


def _device(args: argparse.Namespace) -> torch.device:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"--device cuda: torch {torch.__version__} finds no GPU. Install a CUDA build of "
            "torch, or pass --device cpu."
        )
    return torch.device("cuda" if args.device != "cpu" and torch.cuda.is_available() else "cpu")


def _cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info()[0] * _GPU_CACHE_SHARE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(int(memory * _CPU_CACHE_SHARE), _MAX_CPU_CACHE_BYTES)
