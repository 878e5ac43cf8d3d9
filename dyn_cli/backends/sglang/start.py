"""Starts SGLang with the user's arguments, plus the settings that dyn needs."""

import argparse
import json
import multiprocessing.connection
import os
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.server_args import ServerArgs

from dyn_cli.backends.common.grammars import select_grammar_backends
from dyn_cli.backends.common.nodes import check_no_data_parallelism, choose_network
from dyn_cli.backends.sglang.arguments import list_adapter_names, parse_engine_args
from dyn_cli.backends.sglang.disaggregation import configure_disaggregation
from dyn_cli.backends.sglang.engine import SglangEngine
from dyn_cli.backends.sglang.kv_offload import add_hicache
from dyn_cli.backends.sglang.pooling import configure_pooling
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.nodes import EngineNode
from dyn_cli.core.ports import find_free_ports
from dyn_cli.ipc.transport import join_host_and_port

_ATTENTION_DP_PORTS = 8


def start_engine(launch: EngineLaunch) -> SglangEngine:
    args = parse_engine_args(launch.args)
    endpoints = _name_event_endpoints(launch.scratch_dir)
    return SglangEngine(
        _create_engine(args, launch), launch.card, list_adapter_names(args), *endpoints
    )


def follow_leader(launch: EngineLaunch) -> None:
    """Run this host's ranks until one of them exits."""
    # Otherwise `Engine` would open a health server, and block until all of its ranks had exited.
    os.environ["SGLANG_BLOCK_NONZERO_RANK_CHILDREN"] = "0"
    _create_engine(parse_engine_args(launch.args), launch)
    launch.announce("running its ranks of the engine")
    sentinels = [process.sentinel for process in multiprocessing.active_children()]
    if sentinels:
        multiprocessing.connection.wait(sentinels)


def _create_engine(args: argparse.Namespace, launch: EngineLaunch) -> Any:
    # The launcher applied these flags, so this process sees only the GPUs that they selected.
    args.base_gpu_id, args.gpu_id_step = 0, 1
    args.otlp_traces_endpoint = launch.otlp_traces_endpoint or args.otlp_traces_endpoint
    if launch.offload:
        add_hicache(args, launch)  # before dyn's own settings, which are not part of the cache key
    configure_disaggregation(args, launch)
    _enable_cache_events(args, launch.scratch_dir)
    args.incremental_streaming_output = True
    # SGLang reads `model:adapter` as a LoRA adapter's name.
    args.served_model_name = launch.card.name.replace(":", "_")
    args.custom_sigquit_handler = _raise_child_failure
    if args.grammar_backend != "none":
        usable = select_grammar_backends(launch, "--grammar-backend", args.grammar_backend)
        args.grammar_backend = usable[0] if usable else "none"
    _override_end_tokens(args, launch.card)
    if args.is_embedding or launch.card.task in ("embed", "classify"):
        configure_pooling(args, launch.card)
    if launch.node:
        _join_nodes(args, launch.node)
    else:
        _isolate_rendezvous(args, launch.scratch_dir)
    if args.enable_metrics:  # SGLang creates its metrics directory inside this one
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(launch.scratch_dir)
    # Report logprobs before temperature scaling, as the other engines do.
    os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"

    launch.announce("loading weights")
    try:
        return sglang.Engine(server_args=ServerArgs.from_cli_args(args))
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise ConfigError(f"SGLang rejects its settings: {error}") from error


def _name_event_endpoints(scratch_dir: Path) -> tuple[str, str]:
    """Return the event and replay endpoints. Events contain prompts, so they avoid TCP."""
    return f"ipc://{scratch_dir}/kv", f"ipc://{scratch_dir}/replay"


def _enable_cache_events(args: argparse.Namespace, scratch_dir: Path) -> None:
    endpoint, replay_endpoint = _name_event_endpoints(scratch_dir)
    args.kv_events_config = json.dumps(
        {
            "publisher": "zmq",
            "bind": True,
            "endpoint": endpoint,
            "replay_endpoint": replay_endpoint,
            # In the default format, a LoRA adapter's pages get the same hashes as the base model's.
            "format": "dynamo",
        }
    )


def _override_end_tokens(args: argparse.Namespace, card: ModelCard) -> None:
    """Tell SGLang all of the model's end tokens, so that any of them can finish a grammar.

    SGLang's grammars end only on the tokens in the model's config files, which may not include the
    tokenizer's end token.
    """
    if len(card.eos_token_ids) < 2:
        return
    try:
        overrides = {
            "eos_token_id": card.eos_token_ids,
            **json.loads(args.json_model_override_args),
        }
    except (ValueError, TypeError) as error:
        raise ConfigError("--json-model-override-args must be a JSON object.") from error
    args.json_model_override_args = json.dumps(overrides)


def _raise_child_failure(*_: object) -> None:
    """Handle the SIGQUIT that a failed SGLang process sends during start-up.

    SGLang's own handler would SIGKILL this process, which the launcher would report as a possible
    lack of memory.
    """
    raise LaunchError("one of SGLang's processes failed; see the root cause above")


def _join_nodes(args: argparse.Namespace, node: EngineNode) -> None:
    check_no_data_parallelism(args.dp_size * getattr(args, "attn_dp_size", 1))
    choose_network(node, "SGLANG_HOST_IP")
    args.nnodes, args.node_rank = node.num_nodes, node.rank
    args.dist_init_addr = join_host_and_port(node.leader_host, node.leader_port)


def _isolate_rendezvous(args: argparse.Namespace, scratch_dir: Path) -> None:
    """Give this worker's ranks a torch.distributed rendezvous that no other worker shares."""
    # Data-parallel replicas would all meet in the same file, so they keep SGLang's TCP ports.
    if args.dp_size == 1:
        rendezvous = (scratch_dir / "rendezvous").as_uri()
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", rendezvous)
    if getattr(args, "attn_dp_size", 1) > 1 or getattr(args, "enable_dp_attention", False):
        # By default, every worker would use the same ports.
        args.dist_init_addr = f"127.0.0.1:{find_free_ports(_ATTENTION_DP_PORTS)}"
