"""Builds the llamacpp backend's engine: loads the GGUF file and sizes its KV cache."""

import argparse
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from dyn_cli.backends.batching.arguments import (
    add_scheduler_info,
    build_scheduler_config,
    check_max_model_len,
)
from dyn_cli.backends.batching.engine import BatchingEngine
from dyn_cli.backends.batching.sampling_runner import build_on_model_thread
from dyn_cli.backends.batching.scheduler import cdiv
from dyn_cli.backends.common.grammars import build_grammar_vocabulary, has_tokenizer_json
from dyn_cli.backends.llamacpp import XLLAMACPP_VERSION
from dyn_cli.backends.llamacpp.arguments import build_parser
from dyn_cli.backends.llamacpp.kv_cache import LlamaKvCache, count_sequence_ids
from dyn_cli.backends.llamacpp.library import list_cpu_features
from dyn_cli.backends.llamacpp.model import ContextConfig, LlamaContext, LlamaModel, TokenRun
from dyn_cli.backends.llamacpp.model_runner import LlamaModelRunner
from dyn_cli.backends.llamacpp.threads import count_default_threads
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.process.limits import read_total_memory
from dyn_cli.processing.tokenizer.loading import load_tokenizer

log = logging.getLogger(__name__)

# The default size of the KV cache. The help line of --num-blocks repeats these numbers. llama.cpp
# takes this memory at once, and a full prefix cache takes as much again.
_MIN_CACHE_TOKENS = 16384
_CACHE_FRACTION = 1 / 16  # of the host's memory
_MAX_CACHE_BYTES = 2 * 2**30

_TOKENIZER_TEST_TEXT = "Hello, world! It's 2024:\n\n    naïve_code(x) == 雪 and 🦊."


def start_engine(launch: EngineLaunch) -> BatchingEngine:
    # OpenMP keeps a team of threads for each caller, so one thread makes every call.
    return build_on_model_thread("llama.cpp", partial(_build_engine, launch))


def _build_engine(launch: EngineLaunch, thread: ThreadPoolExecutor) -> BatchingEngine:
    args, card = build_parser().read(launch.args), launch.card
    assert card.gguf, "the launcher has checked the model's format"
    launch.announce("loading weights")
    model = LlamaModel(card.gguf.path)
    _check_model(model, args, card)
    _compare_tokenizers(model, card)
    if model.has_recurrent_layers and args.enable_prefix_caching:
        log.info("The model has recurrent layers, so the llamacpp backend cannot reuse prefixes.")
        args.enable_prefix_caching = False

    smallest = ContextConfig(
        num_cells=2,
        num_sequence_ids=1,
        max_batch_tokens=2,
        threads=args.threads or count_default_threads(os.environ),
        kv_cache_dtype=args.kv_cache_dtype,
        flash_attention=args.flash_attn,
    )
    token_bytes = _measure_token_bytes(model, smallest)
    config = build_scheduler_config(args, _choose_num_blocks(model, args, token_bytes))
    info = EngineInfo(
        backend="llamacpp",
        version=XLLAMACPP_VERSION,
        context_length=model.context_length,
        vocab_size=model.vocab_size,
        grammar_backends=launch.grammar_backends,
    )
    info = add_scheduler_info(info, config, args.max_model_len)
    context_config = replace(
        smallest,
        num_cells=config.num_blocks * config.block_size,
        num_sequence_ids=count_sequence_ids(config),
        max_batch_tokens=config.max_num_batched_tokens,
    )
    context = LlamaContext(model, context_config)
    log.info(
        "Loaded %s. Threads: %d, with %s. Context length: %d tokens. KV cache: %d blocks, %d MiB.",
        Path(card.gguf.path).name,
        context_config.threads,
        " ".join(list_cpu_features()) or "no vector instructions",
        info.context_length,
        config.num_blocks,
        context_config.num_cells * token_bytes // 2**20,
    )
    kv_cache = LlamaKvCache(model, context, config)
    grammars = GrammarLibraries(build_grammar_vocabulary(card, info.vocab_size))
    runner = LlamaModelRunner(model, context, kv_cache, thread, grammars)
    return BatchingEngine(info, config, runner)


def _check_model(model: LlamaModel, args: argparse.Namespace, card: ModelCard) -> None:
    if not model.is_decoder_only:
        raise ConfigError(
            f"{card.name} is an encoder-decoder or diffusion model, and the llamacpp backend runs "
            "only decoder-only models. Serve it with llama.cpp's own programs."
        )
    check_max_model_len(args.max_model_len, model.context_length)
    # llama.cpp would export only the part of such a block that is inside the window.
    if args.enable_prefix_caching and 0 < model.sliding_window < args.block_size:
        raise ConfigError(
            f"--block-size is {args.block_size}, but this model's sliding window has only "
            f"{model.sliding_window} tokens. Lower --block-size."
        )


def _compare_tokenizers(model: LlamaModel, card: ModelCard) -> None:
    """Warn if the prompts would differ from llama.cpp's, as with the wrong `--tokenizer`."""
    if not has_tokenizer_json(card):
        return
    ours = list(load_tokenizer(card).encode(_TOKENIZER_TEST_TEXT).ids)
    theirs = model.tokenize(_TOKENIZER_TEST_TEXT)
    if ours != theirs:
        log.warning(
            "dyn's tokenizer encodes a test text as %s, and llama.cpp's as %s. If the responses "
            "are poor, pass the repository that the GGUF file was made from as --tokenizer.",
            ours,
            theirs,
        )


def _measure_token_bytes(model: LlamaModel, config: ContextConfig) -> int:
    """Return by how much one token grows the KV cache. This also pages the weights in."""
    sizes = []
    with closing(LlamaContext(model, config)) as context:
        for position in range(2):
            context.decode([TokenRun(0, position, [0], [position])])
            sizes.append(context.measure_sequence(0))
    return max(1, sizes[1] - sizes[0])


def _choose_num_blocks(model: LlamaModel, args: argparse.Namespace, token_bytes: int) -> int:
    """Return the KV cache's size for a launch without `--num-blocks`."""
    host_bytes = read_total_memory()
    affordable = min(int(host_bytes * _CACHE_FRACTION), _MAX_CACHE_BYTES) // token_bytes
    wanted = max(args.max_model_len or model.context_length, _MIN_CACHE_TOKENS)
    return cdiv(max(min(wanted, affordable), args.max_model_len or 1), args.block_size)
