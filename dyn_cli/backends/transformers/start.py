"""Builds the transformers backend's engine: loads the model and sizes its KV cache."""

import argparse
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers

from dyn_cli.backends.batching.arguments import (
    add_scheduler_info,
    build_scheduler_config,
    check_max_model_len,
    resolve_context_length,
    resolve_media_limits,
    resolve_task,
)
from dyn_cli.backends.batching.engine import BatchingEngine
from dyn_cli.backends.batching.kv_offload import BatchOffloadConnector
from dyn_cli.backends.batching.pooling_engine import PoolingEngine
from dyn_cli.backends.batching.sampling_runner import build_on_model_thread
from dyn_cli.backends.batching.scheduler import cdiv
from dyn_cli.backends.common.grammars import build_grammar_vocabulary
from dyn_cli.backends.common.kv_offload import check_prefix_caching, with_cache_identity
from dyn_cli.backends.transformers.arguments import parse_launch_args
from dyn_cli.backends.transformers.loading import (
    build_unsupported_error,
    check_paged_attention,
    get_context_limit,
    load_hf_config,
    load_model,
    load_weights,
)
from dyn_cli.backends.transformers.paged_runner import PagedModelRunner, profile_kv_cache
from dyn_cli.backends.transformers.pooling import (
    TorchPooler,
    check_embedding_model,
    count_positions,
)
from dyn_cli.backends.transformers.vision import VISION_MODEL_TYPES, ImageEncoder
from dyn_cli.backends.transformers.whisper import WhisperModelRunner
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.model_card import ModelCard
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.kvcache.offload.tensors import TensorCache
from dyn_cli.process.limits import read_total_memory

log = logging.getLogger(__name__)

# The default size of the KV cache. The help line of --num-blocks repeats these numbers.
_GPU_CACHE_FRACTION = 0.7  # of the memory that the weights leave free; activations need the rest
_CPU_CACHE_FRACTION = 0.125  # of the host's memory
_MAX_CPU_CACHE_BYTES = 4 * 2**30
_MAX_WHISPER_SEQUENCES = 8  # They are not batched, so more would only take memory.


def start_engine(launch: EngineLaunch) -> BatchingEngine | PoolingEngine:
    # torch is slower when its work moves between threads, so one thread both loads the model and
    # computes every step.
    return build_on_model_thread("torch", partial(_build_engine, launch))


def _build_engine(
    launch: EngineLaunch, torch_thread: ThreadPoolExecutor
) -> BatchingEngine | PoolingEngine:
    args = parse_launch_args(launch.args)
    device, hf_config = _select_device(args.device), load_hf_config(args)
    build = {"generate": _build_text_engine, "transcribe": _build_whisper_engine}.get(
        resolve_task(args, launch.card), _build_pooling_engine
    )
    return build(launch, args, hf_config, device, torch_thread)


def _build_pooling_engine(
    launch: EngineLaunch,
    args: argparse.Namespace,
    hf_config: Any,
    device: torch.device,
    torch_thread: ThreadPoolExecutor,
) -> BatchingEngine | PoolingEngine:
    card, task = launch.card, resolve_task(args, launch.card)
    if hf_config.is_encoder_decoder and task == "embed":
        raise build_unsupported_error(hf_config, "they have an encoder and a decoder")
    if task == "embed":
        check_embedding_model(card)
    launch.announce("loading weights")
    name = "AutoModel" if task == "embed" else "AutoModelForSequenceClassification"
    model = load_weights(getattr(transformers, name), args, hf_config, device)
    model.config.use_cache = False
    model_limit = count_positions(model, get_context_limit(hf_config))
    _check_max_model_len(args, model_limit)
    trained_limit = min(card.pooling.max_tokens or model_limit, model_limit)
    info = EngineInfo(
        backend="transformers",
        version=transformers.__version__,
        context_length=args.max_model_len or trained_limit,
        vocab_size=hf_config.get_text_config().vocab_size,
        prefix_caching=False,
        task=task,
    )
    pooler = TorchPooler(model, card, task, torch_thread)
    return PoolingEngine(info, pooler.pool_batch, args.max_num_batched_tokens)


def _build_whisper_engine(
    launch: EngineLaunch,
    args: argparse.Namespace,
    hf_config: Any,
    device: torch.device,
    torch_thread: ThreadPoolExecutor,
) -> BatchingEngine | PoolingEngine:
    model_limit = hf_config.max_target_positions
    _check_max_model_len(args, model_limit)
    launch.announce("loading weights")
    model = load_weights(transformers.WhisperForConditionalGeneration, args, hf_config, device)
    args.enable_prefix_caching = False  # Every prompt has the same tokens.
    args.max_num_seqs = min(args.max_num_seqs, _MAX_WHISPER_SEQUENCES)
    config = build_scheduler_config(args, args.max_num_seqs * cdiv(model_limit, args.block_size))
    info = EngineInfo(
        backend="transformers",
        version=transformers.__version__,
        context_length=resolve_context_length(args.max_model_len, model_limit, config),
        vocab_size=hf_config.vocab_size,
        prefix_caching=False,
        resumes=True,
        max_running=config.max_num_seqs,
        task="transcribe",
    )
    grammars = GrammarLibraries(build_grammar_vocabulary(launch.card, info.vocab_size))
    return BatchingEngine(info, config, WhisperModelRunner(model, args, torch_thread, grammars))


def _build_text_engine(
    launch: EngineLaunch,
    args: argparse.Namespace,
    hf_config: Any,
    device: torch.device,
    torch_thread: ThreadPoolExecutor,
) -> BatchingEngine | PoolingEngine:
    check_paged_attention(hf_config)
    has_vision = _can_take_images(launch.card, hf_config)
    model_limit = get_context_limit(hf_config)
    _check_max_model_len(args, model_limit)
    offload = _prepare_offload(launch, args) if launch.offload else None

    launch.announce("loading weights")
    model = load_model(args, hf_config, device, with_vision=has_vision)
    image_encoder = ImageEncoder(model, launch.card, args) if has_vision else None
    one_token_cache = profile_kv_cache(model)
    block_bytes = args.block_size * one_token_cache.bytes_per_slot
    # A larger cache than a full batch of full contexts would only hold older prefixes.
    max_blocks = args.max_num_seqs * cdiv(args.max_model_len or model_limit, args.block_size)
    default_num_blocks = max(1, min(_compute_cache_budget(device) // block_bytes, max_blocks))
    config = build_scheduler_config(args, default_num_blocks)
    info = EngineInfo(
        backend="transformers",
        version=transformers.__version__,
        dp_size=1,
        context_length=model_limit,
        vocab_size=hf_config.get_text_config().vocab_size,
        grammar_backends=launch.grammar_backends,
        media=resolve_media_limits(args, ["image"] if has_vision else []),
        hashes_media=True,
    )
    info = add_scheduler_info(info, config, args.max_model_len)
    log.info(
        "Loaded the model as %s on %s. Context length: %d tokens. KV cache: %d blocks, %d MiB when "
        "full.",
        model.dtype,
        device,
        info.context_length,
        config.num_blocks,
        config.num_blocks * block_bytes // 2**20,
    )

    kv_cache = one_token_cache.allocate_like(config.num_blocks * config.block_size)
    grammars = GrammarLibraries(build_grammar_vocabulary(launch.card, info.vocab_size))

    def load_checkpoint(path: str) -> Any:
        changed = argparse.Namespace(**vars(args) | {"model": path, "dtype": dtype})
        return load_model(changed, hf_config, device, with_vision=has_vision)

    dtype = model.dtype  # The KV cache has this type, whatever a new checkpoint has.
    runner = PagedModelRunner(
        model,
        launch.card,
        kv_cache,
        config.block_size,
        torch_thread,
        grammars,
        image_encoder,
        load_checkpoint,
    )
    connectors = []
    if offload:
        device_cache = TensorCache(kv_cache.view_as_blocks(config.block_size))
        connectors = [BatchOffloadConnector(offload, device_cache, config.block_size, dp_rank=0)]
    return BatchingEngine(info, config, runner, connectors)


def _can_take_images(card: ModelCard, hf_config: Any) -> bool:
    is_supported = hf_config.model_type in VISION_MODEL_TYPES
    if "image" in card.media and not is_supported:
        log.warning(
            "The transformers backend serves %s models without images. For images, pass --backend "
            "vllm or --backend sglang.",
            hf_config.model_type,
        )
    return "image" in card.media and is_supported


def _select_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"--device cuda: torch {torch.__version__} finds no GPU. Install a CUDA build of "
            "torch, or pass --device cpu."
        )
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _check_max_model_len(args: argparse.Namespace, model_limit: int) -> None:
    """Reject a `--max-model-len` that cannot work, before the weights take their time to load."""
    check_max_model_len(args.max_model_len, model_limit)
    if args.num_blocks:
        config = build_scheduler_config(args, args.num_blocks)
        resolve_context_length(args.max_model_len, model_limit, config)


def _prepare_offload(launch: EngineLaunch, args: argparse.Namespace) -> OffloadConfig:
    check_prefix_caching(args)
    # Every other flag that changes the KV also changes the tensors' layout, which is part of the
    # disk cache's keys already.
    settings = {"trust_remote_code": args.trust_remote_code}
    if args.mm_processor_kwargs:
        settings["mm_processor_kwargs"] = args.mm_processor_kwargs
    return with_cache_identity(launch, f"transformers {transformers.__version__}", settings)


def _compute_cache_budget(device: torch.device) -> int:
    """Return how many bytes the KV cache may take by default. Call this after loading weights."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info()
        return int(free_bytes * _GPU_CACHE_FRACTION)
    host_bytes = read_total_memory()
    return min(int(host_bytes * _CPU_CACHE_FRACTION), _MAX_CPU_CACHE_BYTES)
