"""Builds the sim backend's engine from its flags."""

import threading
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from dyn_cli import __version__
from dyn_cli.backends.batching.arguments import (
    add_scheduler_info,
    build_scheduler_config,
    resolve_media_limits,
    resolve_task,
)
from dyn_cli.backends.batching.engine import BatchingEngine
from dyn_cli.backends.batching.kv_offload import BatchOffloadConnector
from dyn_cli.backends.batching.pooling_engine import PoolingEngine
from dyn_cli.backends.batching.scheduler import cdiv
from dyn_cli.backends.common.grammars import build_grammar_vocabulary
from dyn_cli.backends.common.kv_offload import check_prefix_caching, with_cache_identity
from dyn_cli.backends.common.transformers_processing import load_auto_tokenizer
from dyn_cli.backends.sim.arguments import DEFAULT_CACHE_TOKENS, parse_args
from dyn_cli.backends.sim.kv_cache import SimKvCache
from dyn_cli.backends.sim.model_runner import SimModelRunner, SimTokenizer
from dyn_cli.backends.sim.pooling import SimPooler
from dyn_cli.backends.sim.timing import SimTiming
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.processing.tokenizer.loading import load_tokenizer

_DEFAULT_CONTEXT_LENGTH = 8192


def start_engine(launch: EngineLaunch) -> BatchingEngine | PoolingEngine:
    args = parse_args(launch.args)
    tokenizer = _load_sim_tokenizer(launch.card)
    card, task = launch.card, resolve_task(args, launch.card)
    model_limit = card.context_length or _DEFAULT_CONTEXT_LENGTH
    if task == "embed":
        model_limit = card.pooling.max_tokens or model_limit
    if task != "generate":
        args.enable_prefix_caching = False
    cache_tokens = max(DEFAULT_CACHE_TOKENS, args.max_model_len or model_limit)
    config = build_scheduler_config(args, default_num_blocks=cdiv(cache_tokens, args.block_size))
    info = EngineInfo(
        backend="sim",
        version=__version__,
        dp_size=args.data_parallel_size,
        cache_events=args.cache_events,
        context_length=model_limit,
        vocab_size=max(tokenizer.vocab.values()) + 1,
        reports_speculation=True,
        takes_backend_options=True,
        grammar_backends=launch.grammar_backends,
        task=task,
        media=resolve_media_limits(args, card.media),
        hashes_media=True,
        can_sleep=args.wake_s is not None,
    )
    info = add_scheduler_info(info, config, args.max_model_len)
    launch.announce("loading")
    time.sleep(args.startup_s)

    if task in ("embed", "classify"):
        pooler = SimPooler(task, card.pooling, args.step_ms / 1000)
        info = replace(info, dp_size=1, media={}, max_running=None, can_sleep=False)
        return PoolingEngine(info, pooler.pool_batch, config.max_num_batched_tokens)
    kv_caches, connectors = [], []
    if launch.offload:
        check_prefix_caching(args)
        # sim has no weights, so the model's config identifies its blocks on disk.
        model_config = Path(launch.card.model_dir, "config.json")
        offload = with_cache_identity(launch, "sim", {}, weights=model_config).divide_among(
            info.dp_size
        )
        kv_caches = [SimKvCache(config) for _ in range(info.dp_size)]
        connectors = [
            BatchOffloadConnector(offload, kv_cache, config.block_size, dp_rank)
            for dp_rank, kv_cache in enumerate(kv_caches)
        ]
    runner = SimModelRunner(
        card=launch.card,
        tokenizer=tokenizer,
        grammars=GrammarLibraries(build_grammar_vocabulary(launch.card, info.vocab_size)),
        timing=SimTiming.from_flags(args),
        reply_tokens=args.reply_tokens,
        reply_script=args.reply_script,
        media_tokens=args.media_tokens,
        wake_s=args.wake_s or 0,
        kv_caches=kv_caches,
    )
    return BatchingEngine(info, config, runner, connectors)


def follow_leader(launch: EngineLaunch) -> None:
    """Stand in for a further host of the engine, which computes nothing."""
    threading.Event().wait()


def _load_sim_tokenizer(card: ModelCard) -> SimTokenizer:
    """Load the tokenizer directly if possible, because importing transformers takes seconds."""
    try:
        tokenizer = load_tokenizer(card)
    except ConfigError:
        fallback = load_auto_tokenizer(card)
        encode = partial(fallback.encode, add_special_tokens=False)
        return SimTokenizer(fallback.get_vocab(), encode, fallback.decode)
    return SimTokenizer(
        tokenizer.get_vocab(),
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        partial(tokenizer.decode, skip_special_tokens=False),
    )
