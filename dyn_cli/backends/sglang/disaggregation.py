"""SGLang's prefill/decode split, in which both engines get a request and meet in its room."""

import argparse
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
import sglang

from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError, HandoffFailed
from dyn_cli.core.nodes import RENDEZVOUS_PORTS
from dyn_cli.core.ports import find_free_ports
from dyn_cli.core.request import Request

_SHARED_SETTINGS = ("disaggregation_transfer_backend", "page_size", "dtype", "kv_cache_dtype")


def configure_disaggregation(args: argparse.Namespace, launch: EngineLaunch) -> None:
    """Give SGLang the worker's role, and a prefill worker its own bootstrap server."""
    if launch.role == "both":
        if args.disaggregation_mode != "null":
            raise ConfigError(
                "--disaggregation-mode needs workers of both roles. Replace it with "
                "--dyn-prefill-workers, or add a pool for the other role."
            )
        return
    if launch.role == "decode" and launch.offload:
        raise ConfigError(
            "SGLang's decode workers have no prefix cache to offload. Remove the --dyn-kv-* "
            "options, or give them only to a dyn worker with --dyn-role prefill."
        )
    args.disaggregation_mode, args.host = launch.role, launch.host
    if any(arg.startswith("--disaggregation-bootstrap-port") for arg in launch.args):
        return
    if launch.node:  # Every host's ranks register with the leader's server.
        args.disaggregation_bootstrap_port = launch.node.leader_port + RENDEZVOUS_PORTS - 1
    else:
        args.disaggregation_bootstrap_port = find_free_ports()


class RoomAssigner:
    """Names the room for each request of an engine that has a role."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.is_decode = settings["disaggregation_mode"] == "decode"
        self.handoff_format = {"the engine": f"sglang {sglang.__version__}"} | {
            f"--{name.replace('_', '-')}": str(settings[name]) for name in _SHARED_SETTINGS
        }
        self._server = settings["host"], settings["disaggregation_bootstrap_port"]

    def create_handoff(self, dp_rank: int) -> bytes:
        """Return a new room on this prefill engine."""
        return msgspec.msgpack.encode((*self._server, secrets.randbits(63), dp_rank))

    def create_warm_up_handoff(self, dp_rank: int) -> bytes:
        """Return a room in which SGLang pretends to transfer KV, and connects to nothing."""
        from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST

        return msgspec.msgpack.encode((FAKE_BOOTSTRAP_HOST, self._server[1], dp_rank, dp_rank))

    def build_kwargs(self, request: Request) -> dict[str, Any]:
        """Return the arguments of `async_generate` that put a request in its handoff's room."""
        if not request.handoff:
            raise HandoffFailed(
                "SGLang's decode worker cannot continue this response without a prefill worker."
            )
        host, port, room, prefill_dp_rank = msgspec.msgpack.decode(request.handoff)
        kwargs = {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}
        return kwargs | ({"disagg_prefill_dp_rank": prefill_dp_rank} if self.is_decode else {})
