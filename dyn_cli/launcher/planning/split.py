"""Gives each pool its role in the prefill/decode split, and the host tier that the split needs."""

from collections.abc import Sequence

from dyn_cli.config.settings import KvOffloadSettings, PoolSettings, ServerSettings
from dyn_cli.config.sources import EngineFlag
from dyn_cli.core.backend import Backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import TierCapacity
from dyn_cli.core.kv_transfer import SplitFlags, WorkerRole
from dyn_cli.process.limits import read_available_memory

_DEFAULT_HOST_BYTES = 4 * 2**30  # for each worker: 32,768 tokens of Llama 3.1 8B
_MAX_MEMORY_SHARE = 0.25


def read_split_flags(backend: Backend, flags: Sequence[EngineFlag]) -> SplitFlags:
    names = (backend.aliases.get(flag.name, flag.name) for flag in flags)
    values = (next(iter(flag.values), "") for flag in flags)
    return backend.read_split_flags(dict(zip(names, values, strict=True)))


def choose_role(pool: PoolSettings, split: SplitFlags) -> WorkerRole:
    if pool.role and split.role and pool.role != split.role:
        raise ConfigError(
            f"{pool.resolved['dyn-role'].origin}: the pool {pool.name} has the role {pool.role}, "
            f"but the engine's flags ask for {split.role}. Leave the role to one of them."
        )
    return pool.role or split.role or "both"


def find_sharing_problem(settings: ServerSettings, backend: Backend) -> str | None:
    """Return the reason why workers cannot pull from each other's host tiers, if there is one."""
    links = settings.links
    if not (backend.supports_kv_offload and backend.uses_dyn_host_tier):
        return f"the {backend.name} backend does not use dyn's host tier"
    if not settings.shares_kv:
        return "--no-dyn-kv-sharing is set"
    if links and links.certfile and not links.cafile:
        return "the workers use TLS, and have no --dyn-link-cafile to verify each other"
    return None


def read_default_host_budget() -> int:
    """Return the bytes that all host tiers may take together, without `--dyn-kv-host-size`."""
    return int(read_available_memory() * _MAX_MEMORY_SHARE)


def size_default_host_tier(budget: int, num_workers: int) -> KvOffloadSettings:
    """Return the host tier of one of `num_workers` workers."""
    host_bytes = min(_DEFAULT_HOST_BYTES, max(budget // num_workers >> 20, 1) << 20)
    return KvOffloadSettings(TierCapacity(host_bytes), TierCapacity(), None)
