"""Starts vLLM with the user's arguments, plus the settings that dyn needs."""

import argparse
import os
import secrets
from functools import partial
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from dyn_cli.backends.common.grammars import select_grammar_backends
from dyn_cli.backends.common.nodes import check_no_data_parallelism, choose_network
from dyn_cli.backends.vllm.arguments import parse_engine_args
from dyn_cli.backends.vllm.engine import LoadStatLogger, VllmEngine
from dyn_cli.backends.vllm.kv_events import build_events_config
from dyn_cli.backends.vllm.kv_offload import add_connector, unsupported_layers_error
from dyn_cli.backends.vllm.model_config import describe_error, resolve_tokenizer_mode
from dyn_cli.backends.vllm.nixl import configure_nixl
from dyn_cli.backends.vllm.prefill_batching import should_batch_prefills
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.engine import RankLoad
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.grammar import GrammarBackend
from dyn_cli.core.nodes import EngineNode

_USAGE_CONTEXT = UsageContext.OPENAI_API_SERVER  # selects the default batch sizes of `vllm serve`
_STRUCTURED_OUTPUTS_FLAG = "--structured-outputs-config"
_UNSUPPORTED_STRUCTURED_OUTPUTS_KEYS = {
    "disable_additional_properties": "Set additionalProperties to false in the schema instead.",
    **dict.fromkeys(
        ("reasoning_parser", "enable_in_reasoning"),
        "Use --reasoning-parser instead: dyn's grammars leave the reasoning unconstrained.",
    ),
}


def start_engine(launch: EngineLaunch) -> VllmEngine:
    args = _parse_launch_args(launch)
    uses_nixl = configure_nixl(args, launch)
    if launch.offload:  # before dyn's own settings, which are not part of the cache key
        add_connector(args, launch)
    grammar_backends = _select_grammar_backends(launch, args.structured_outputs_config)
    _apply_dyn_settings(args, launch)
    config = _create_engine_config(args, launch)

    launch.announce("loading weights")
    loads = [RankLoad()] * config.parallel_config.data_parallel_size
    llm = AsyncLLM.from_vllm_config(
        config,
        usage_context=_USAGE_CONTEXT,
        stat_loggers=[partial(LoadStatLogger, loads)],
        enable_log_requests=args.enable_log_requests,
        aggregate_engine_logging=args.aggregate_engine_logging,
        disable_log_stats=args.disable_log_stats,
    )
    _disable_grammar_backend_check(llm)
    if not getattr(llm.renderer.tokenizer, "is_tekken", True):
        # vLLM cannot give llguidance a SentencePiece tokenizer in Mistral's own format.
        grammar_backends = tuple(name for name in grammar_backends if name != "llguidance")
    adapters = {
        module.name: LoRARequest(
            module.name, lora_id, module.path, is_3d_lora_weight=module.is_3d_lora_weight
        )
        for lora_id, module in enumerate(args.lora_modules, 1)
    }
    batch_prefills = should_batch_prefills(config, launch.args)
    return VllmEngine(
        llm,
        config,
        loads,
        adapters,
        grammar_backends,
        batch_prefills=batch_prefills,
        uses_nixl=uses_nixl,
    )


def follow_leader(launch: EngineLaunch) -> None:
    """Run this host's ranks, as `vllm serve --headless` does, until one of them exits."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    args = _parse_launch_args(launch)
    configure_nixl(args, launch)
    _apply_dyn_settings(args, launch)
    config = _create_engine_config(args, launch)
    launch.announce("running its ranks of the engine")
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)


def _parse_launch_args(launch: EngineLaunch) -> argparse.Namespace:
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as `vllm serve` does
    args = parse_engine_args(launch.args)
    args.device_ids = None  # the launcher applied this flag, so this process sees only those GPUs
    args.otlp_traces_endpoint = launch.otlp_traces_endpoint
    if launch.node:
        _join_nodes(args, launch.node)
    return args


def _join_nodes(args: argparse.Namespace, node: EngineNode) -> None:
    check_no_data_parallelism(args.data_parallel_size)
    if args.distributed_executor_backend not in (None, "mp"):
        raise ConfigError("With --nnodes, --distributed-executor-backend must be mp. Remove it.")
    choose_network(node, "VLLM_HOST_IP")
    args.nnodes, args.node_rank, args.distributed_executor_backend = node.num_nodes, node.rank, "mp"
    args.master_addr, args.master_port = node.leader_host, node.leader_port


def _apply_dyn_settings(args: argparse.Namespace, launch: EngineLaunch) -> None:
    args.max_logprobs = launch.card.max_logprobs
    args.served_model_name = list(launch.card.names)
    args.tokenizer_mode = resolve_tokenizer_mode(launch.card)
    args.kv_events_config = build_events_config(launch.scratch_dir)
    if not any(arg.startswith("--seed") for arg in launch.args):
        # With vLLM's default seed of 0, all workers would sample the same responses.
        # The ranks of one engine need the same seed, and all of its hosts know the random port.
        args.seed = launch.node.leader_port if launch.node else secrets.randbits(31)
    values = vars(args)  # not every release has all of these arguments
    is_speculative = any(map(values.get, ("speculative_config", "spec_method", "spec_model")))
    has_metrics_off = values.get("per_request_spec_decode_metrics") == "none"
    if launch.wants_speculation and is_speculative and has_metrics_off:
        args.per_request_spec_decode_metrics = "summary"


def _create_engine_config(args: argparse.Namespace, launch: EngineLaunch) -> Any:
    """Return the `VllmConfig`, or reject a model that dyn cannot serve before its weights load."""
    try:
        engine_args = AsyncEngineArgs.from_cli_args(args)
        is_follower = bool(launch.node and launch.node.rank)
        config = engine_args.create_engine_config(_USAGE_CONTEXT, headless=is_follower)
    except (ValueError, NotImplementedError, VLLMClientError) as error:
        raise ConfigError(f"vLLM rejects its settings: {describe_error(error)}") from error
    model_config = config.model_config
    if launch.offload and (model_config.is_hybrid or model_config.is_attention_free):
        raise unsupported_layers_error()
    # With a reasoning parser, vLLM would enforce a grammar only after the reasoning has ended.
    # dyn's grammars describe the whole output, reasoning included.
    config.structured_outputs_config.reasoning_parser = ""
    return config


def _select_grammar_backends(launch: EngineLaunch, user_config: Any) -> tuple[GrammarBackend, ...]:
    """Return the usable grammar backends, given the user's `--structured-outputs-config`."""
    for key, fix in _UNSUPPORTED_STRUCTURED_OUTPUTS_KEYS.items():
        if getattr(user_config, key, None):
            raise ConfigError(f"dyn does not support {_STRUCTURED_OUTPUTS_FLAG}.{key}. {fix}")
    name = {"auto": None, "guidance": "llguidance"}.get(user_config.backend, user_config.backend)
    return tuple(select_grammar_backends(launch, f"{_STRUCTURED_OUTPUTS_FLAG}.backend", name))


def _disable_grammar_backend_check(llm: Any) -> None:
    """Stop vLLM from validating each grammar and choosing its backend, since dyn does both.

    vLLM's check would compile the grammar on the worker's event loop, and can choose a backend
    that ignores some of the schema's keywords.
    """
    llm.input_processor.structured_outputs_config = None
