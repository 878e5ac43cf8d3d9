"""The settings of an engine that spans several hosts: `--nnodes` and the flags that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass

from dyn_cli.config.sources import DEFAULT_ORIGIN, OptionValue
from dyn_cli.core.errors import ConfigError

_DEFAULT_LEADER_PORT = 29501  # vLLM's default
_ADDRESS_OPTIONS = ("master-addr", "master-port", "dist-init-addr")


@dataclass(frozen=True, slots=True)
class NodeSettings:
    """The number of an engine's hosts, this host's rank among them, and where its leader waits."""

    count: int = 1
    rank: int = 0
    leader_host: str | None = None
    """None if the hosts find each other through etcd or Ray."""
    leader_port: int = 0


def build_node_settings(resolved: Mapping[str, OptionValue]) -> NodeSettings:
    """Return one pool's settings, or raise `ConfigError` if its flags contradict each other."""
    count, rank, headless = resolved["nnodes"], resolved["node-rank"], resolved["headless"]
    if rank.value >= count.value:
        raise ConfigError(
            f"{rank.origin}: --node-rank is {rank.value}, but must be below --nnodes, which is "
            f"{count.value}. Ranks count from 0."
        )
    if headless.value and not rank.value:
        raise ConfigError(
            f"{headless.origin}: --headless is for a follower. Add --nnodes, and a --node-rank "
            "above 0."
        )
    if count.value == 1:
        return NodeSettings()
    if resolved["dyn-ray"].value:
        for name in ("node-rank", *_ADDRESS_OPTIONS):
            if resolved[name].value:
                raise ConfigError(
                    f"{resolved[name].origin}: --{name} cannot be combined with --dyn-ray, because "
                    "Ray chooses the hosts. Remove it."
                )
        return NodeSettings(count.value)
    host, port, both = (resolved[name].value for name in _ADDRESS_OPTIONS)
    if both and (host or port):
        raise ConfigError("--dist-init-addr replaces --master-addr and --master-port. Keep one.")
    if both:
        host, _, port = both.rpartition(":")
    if not (host or resolved["dyn-discovery"].value):
        raise ConfigError(
            f"{count.origin}: the hosts of --nnodes need a way to meet. Pass --master-addr with "
            "the address of host 0, or use --dyn-ray, or dyn worker with --dyn-discovery."
        )
    default_port = _DEFAULT_LEADER_PORT if host else 0
    return NodeSettings(count.value, rank.value, host, int(port or default_port))


def list_needless_node_options(resolved: Mapping[str, OptionValue]) -> list[str]:
    """Return a notice for each address that was given for an engine on one host."""
    return [
        f"--{name} is not needed: without --nnodes, dyn gives each worker its own ports."
        for name in _ADDRESS_OPTIONS
        if resolved["nnodes"].value == 1 and resolved[name].origin != DEFAULT_ORIGIN
    ]
