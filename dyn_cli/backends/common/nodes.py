"""The steps that every adapter takes for an engine that spans several hosts."""

import os

import psutil

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.nodes import EngineNode


def choose_network(node: EngineNode, host_variable: str) -> None:
    """Have the engine use the interface over which the launchers have met, unless it is told one.

    By itself, an engine goes by the default route or the host's name, which often give another.
    """
    os.environ.setdefault(host_variable, node.own_host)
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == node.own_host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def check_no_data_parallelism(num_ranks: int) -> None:
    if num_ranks > 1:
        raise ConfigError(
            "With --nnodes, dyn supports tensor and pipeline parallelism, but not data "
            "parallelism. Remove that flag, and run one worker for each replica instead."
        )
