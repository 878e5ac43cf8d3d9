"""Starts TensorRT-LLM, with the settings that dyn needs on top of the user's."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorrt_llm import LLM
from tensorrt_llm.logger import logger

from dyn_cli.backends.common.grammars import select_grammar_backends
from dyn_cli.backends.trtllm import settings
from dyn_cli.backends.trtllm.arguments import merged
from dyn_cli.backends.trtllm.engine import TrtllmEngine
from dyn_cli.backends.trtllm.kv_offload import connector_options
from dyn_cli.backends.trtllm.tokenizer import tokenizer_options
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard

log = logging.getLogger(__name__)

_EVENT_BUFFER = 100_000
_GRAMMARS = "guided_decoding_backend"


def start(launch: EngineLaunch) -> TrtllmEngine:
    arguments, notices = settings.read(launch.args)
    for notice in notices:
        log.info(notice)
    if arguments.log_level:
        logger.set_level(arguments.log_level)
    for folder in arguments.module_dirs:
        _import_modules(folder)
    card = launch.card
    options = settings.constructor_arguments(_with_reports(arguments.options))
    options |= tokenizer_options(card)
    if launch.offload:
        options |= connector_options(arguments.options, launch)
    usable = select_grammar_backends(launch, _GRAMMARS, options.get(_GRAMMARS))
    if usable and not options.get("skip_tokenizer_init"):
        options[_GRAMMARS] = usable[0]

    launch.announce("loading weights")
    try:
        llm = LLM(model=card.model_dir, trust_remote_code=card.trust_remote_code, **options)
    except (ValueError, NotImplementedError) as error:
        raise settings.rejection(error) from error
    return TrtllmEngine(llm, card, _vocab_size(llm, card))


def _with_reports(options: Mapping[str, Any]) -> dict[str, Any]:
    """Load statistics and cache events are both off unless asked for."""
    ours: dict[str, Any] = {"enable_iter_perf_stats": True}
    if (options.get("kv_cache_config") or {}).get("enable_block_reuse") is not False:
        ours["kv_cache_config"] = {"event_buffer_max_size": _EVENT_BUFFER}
    # An empty `kv_cache_config:` must not take the events with it.
    return merged(ours, {k: v for k, v in options.items() if not (v is None and k in ours)})


def _import_modules(folder: Path) -> None:
    from tensorrt_llm.tools.importlib_utils import import_custom_module_from_dir

    try:
        import_custom_module_from_dir(folder)
    except Exception as error:  # the user's code can fail in any way
        raise ConfigError(f"--custom_module_dirs: cannot import {folder}: {error}") from error


def _vocab_size(llm: Any, card: ModelCard) -> int:
    """The width of the logits, which a bias must match. The tokenizer's is often smaller."""
    if (loaded := getattr(llm, "_hf_model_config", None)) is not None:
        return int(loaded.get_text_config().vocab_size)
    config = json.loads(Path(card.model_dir, "config.json").read_bytes())
    return int((config | config.get("text_config", {}))["vocab_size"])
