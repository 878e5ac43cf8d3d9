"""Starts TensorRT-LLM with the user's options, plus the settings that dyn needs."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorrt_llm import LLM
from tensorrt_llm.logger import logger

from dyn_cli.backends.common.grammars import select_grammar_backends
from dyn_cli.backends.trtllm import settings
from dyn_cli.backends.trtllm.arguments import merge_options
from dyn_cli.backends.trtllm.disaggregation import add_transceiver
from dyn_cli.backends.trtllm.engine import TrtllmEngine
from dyn_cli.backends.trtllm.kv_offload import build_connector_options
from dyn_cli.backends.trtllm.tokenizer import build_tokenizer_options
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard

log = logging.getLogger(__name__)

_EVENT_BUFFER_SIZE = 100_000
_GRAMMAR_BACKEND_OPTION = "guided_decoding_backend"


def start_engine(launch: EngineLaunch) -> TrtllmEngine:
    arguments, notices = settings.read_settings(launch.args)
    for notice in notices:
        log.info(notice)
    if arguments.log_level:
        logger.set_level(arguments.log_level)
    for directory in arguments.module_dirs:
        _import_modules(directory)
    card = launch.card
    options = settings.build_llm_kwargs(_enable_reports(add_transceiver(arguments.options, launch)))
    options |= build_tokenizer_options(card)
    if launch.otlp_traces_endpoint:
        options["otlp_traces_endpoint"] = launch.otlp_traces_endpoint
    if launch.offload:
        options |= build_connector_options(arguments.options, launch)
    usable = select_grammar_backends(
        launch, _GRAMMAR_BACKEND_OPTION, options.get(_GRAMMAR_BACKEND_OPTION)
    )
    if usable and not options.get("skip_tokenizer_init"):
        options[_GRAMMAR_BACKEND_OPTION] = usable[0]

    launch.announce("loading weights")
    try:
        llm = LLM(model=card.model_dir, trust_remote_code=card.trust_remote_code, **options)
    except (ValueError, NotImplementedError) as error:
        raise settings.to_config_error(error) from error
    return TrtllmEngine(llm, card, _read_vocab_size(llm, card), has_role=launch.role != "both")


def _enable_reports(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with iteration statistics and KV cache events turned on by default."""
    defaults: dict[str, Any] = {"enable_iter_perf_stats": True}
    if (options.get("kv_cache_config") or {}).get("enable_block_reuse") is not False:
        defaults["kv_cache_config"] = {"event_buffer_max_size": _EVENT_BUFFER_SIZE}
    # An empty `kv_cache_config:` must not erase the event buffer's size.
    changes = {k: v for k, v in options.items() if not (v is None and k in defaults)}
    return merge_options(defaults, changes)


def _import_modules(directory: Path) -> None:
    from tensorrt_llm.tools.importlib_utils import import_custom_module_from_dir

    try:
        import_custom_module_from_dir(directory)
    except Exception as error:  # the user's code can fail in any way
        raise ConfigError(f"--custom_module_dirs: cannot import {directory}: {error}") from error


def _read_vocab_size(llm: Any, card: ModelCard) -> int:
    """Return the width of the logits, which a bias must match. The tokenizer is often smaller."""
    loaded = getattr(llm, "_hf_model_config", None)
    if loaded is not None:
        return int(loaded.get_text_config().vocab_size)
    config = json.loads(Path(card.model_dir, "config.json").read_bytes())
    return int((config | config.get("text_config", {}))["vocab_size"])
