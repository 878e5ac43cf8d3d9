"""Starts SGLang with the user's arguments, plus the settings that dyn needs."""

import argparse
import json
import os
import random
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import sglang
from sglang.srt.server_args import ServerArgs

from dyn_cli.backends.common.grammars import select_grammar_backends
from dyn_cli.backends.sglang.arguments import list_adapter_names, parse_engine_args
from dyn_cli.backends.sglang.engine import SglangEngine
from dyn_cli.backends.sglang.kv_offload import add_hicache
from dyn_cli.backends.sglang.pooling import configure_pooling
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.model_card import ModelCard

_ATTENTION_DP_PORTS = 8
_BELOW_EPHEMERAL_PORTS = range(10_000, 22_000, _ATTENTION_DP_PORTS)


def start_engine(launch: EngineLaunch) -> SglangEngine:
    args = parse_engine_args(launch.args)
    # The launcher applied these flags, so this process sees only the GPUs that they selected.
    args.base_gpu_id, args.gpu_id_step = 0, 1
    if launch.offload:
        add_hicache(args, launch)  # before dyn's own settings, which are not part of the cache key
    endpoints = _enable_cache_events(args, launch.scratch_dir)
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
    _isolate_rendezvous(args, launch.scratch_dir)
    if args.enable_metrics:  # SGLang creates its metrics directory inside this one
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(launch.scratch_dir)
    # Report logprobs before temperature scaling, as the other engines do.
    os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"

    launch.announce("loading weights")
    try:
        engine = sglang.Engine(server_args=ServerArgs.from_cli_args(args))
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise ConfigError(f"SGLang rejects its settings: {error}") from error
    return SglangEngine(engine, launch.card, list_adapter_names(args), *endpoints)


def _enable_cache_events(args: argparse.Namespace, scratch_dir: Path) -> tuple[str, str]:
    """Make SGLang publish KV cache events, and return the event and replay endpoints."""
    # Events contain prompts, so they go over private Unix sockets and not over TCP.
    endpoint, replay_endpoint = f"ipc://{scratch_dir}/kv", f"ipc://{scratch_dir}/replay"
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
    return endpoint, replay_endpoint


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


def _isolate_rendezvous(args: argparse.Namespace, scratch_dir: Path) -> None:
    """Give this worker's ranks a torch.distributed rendezvous that no other worker shares."""
    # Data-parallel replicas would all meet in the same file, so they keep SGLang's TCP ports.
    if args.dp_size == 1:
        rendezvous = (scratch_dir / "rendezvous").as_uri()
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", rendezvous)
    if getattr(args, "attn_dp_size", 1) > 1 or getattr(args, "enable_dp_attention", False):
        # By default, every worker would use the same ports.
        args.dist_init_addr = f"127.0.0.1:{_find_free_port_range()}"


def _find_free_port_range() -> int:
    """Return the first port of a free range, chosen at random since workers search concurrently."""
    for first in random.sample(_BELOW_EPHEMERAL_PORTS, 100):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + _ATTENTION_DP_PORTS):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise LaunchError(
        f"Attention data parallelism needs {_ATTENTION_DP_PORTS} consecutive free ports, "
        "and none were found"
    )
