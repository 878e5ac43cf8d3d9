"""Starts SGLang, on sockets that no other worker shares."""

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
from dyn_cli.backends.sglang.arguments import adapter_names, parse
from dyn_cli.backends.sglang.engine import SglangEngine
from dyn_cli.backends.sglang.kv_offload import add_hicache
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.features import NOT_GENERATIVE
from dyn_cli.core.model_card import ModelCard

_ATTENTION_DP_PORTS = 8
_BELOW_EPHEMERAL_PORTS = range(10_000, 22_000, _ATTENTION_DP_PORTS)


def start(launch: EngineLaunch) -> SglangEngine:
    args = parse(launch.args)
    # The launcher has applied these, so this process sees only the GPUs that they chose.
    args.base_gpu_id, args.gpu_id_step = 0, 1
    if launch.offload:
        add_hicache(args, launch)
    # Events hold prompts, so they go over private sockets and not TCP.
    endpoints = f"ipc://{launch.scratch_dir}/kv", f"ipc://{launch.scratch_dir}/replay"
    args.kv_events_config = json.dumps(
        {
            "publisher": "zmq",
            "bind": True,
            "endpoint": endpoints[0],
            "replay_endpoint": endpoints[1],
            "format": "dynamo",  # in the default one, an adapter's pages have the model's hashes
        }
    )
    args.incremental_streaming_output = True
    args.served_model_name = launch.card.name.replace(":", "_")  # it reserves colons for adapters
    args.custom_sigquit_handler = _child_failed
    if args.grammar_backend != "none":
        usable = select_grammar_backends(launch, "--grammar-backend", args.grammar_backend)
        args.grammar_backend = usable[0] if usable else "none"
    _name_every_end_token(args, launch.card)
    _keep_ranks_private(args, launch.scratch_dir)
    if args.enable_metrics:  # it makes its folder in this one
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(launch.scratch_dir)
    os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"  # before temperature, as on other engines

    launch.announce("loading weights")
    try:
        engine = sglang.Engine(server_args=ServerArgs.from_cli_args(args))
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise ConfigError(f"SGLang rejects its settings: {error}") from error
    if not engine.tokenizer_manager.is_generation:
        raise ConfigError(f"SGLang runs this as an embedding or scoring model. {NOT_GENERATIVE}")
    return SglangEngine(engine, adapter_names(args), *endpoints)


def _name_every_end_token(args: argparse.Namespace, card: ModelCard) -> None:
    """SGLang's grammars end only on the configs' end tokens, which may lack the tokenizer's."""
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


def _child_failed(*_: object) -> None:
    """SGLang's own handler would kill this process, which looks like a lack of memory."""
    raise LaunchError("one of SGLang's processes failed; see the root cause above")


def _keep_ranks_private(args: argparse.Namespace, scratch_dir: Path) -> None:
    if args.dp_size == 1:  # replicas would all meet in the one file, so they keep SGLang's ports
        rendezvous = (scratch_dir / "rendezvous").as_uri()
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", rendezvous)
    if getattr(args, "attn_dp_size", 1) > 1 or getattr(args, "enable_dp_attention", False):
        args.dist_init_addr = f"127.0.0.1:{_free_port_range()}"  # or all workers use the same


def _free_port_range() -> int:
    """Its first port. A random one, since workers look at the same moment."""
    for first in random.sample(_BELOW_EPHEMERAL_PORTS, 100):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + _ATTENTION_DP_PORTS):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise LaunchError(f"No {_ATTENTION_DP_PORTS} neighbouring ports are free for attention DP")
