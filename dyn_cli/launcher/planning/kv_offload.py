"""Checks the KV tiers against the machine, and gives each worker its share of them."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from dyn_cli.config.settings import KvOffloadSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.sizes import format_size
from dyn_cli.kvcache.disk.store import DISK_ERRORS, FULL, DiskStore
from dyn_cli.kvcache.offload.host_memory import read_available_memory

_NEXT_TO_NOTHING = 2**20


def check_tiers(tiers: KvOffloadSettings) -> Iterator[str]:
    """Raises for what cannot work, and yields notices of the rest."""
    if not hasattr(os, "memfd_create"):
        raise ConfigError("The --dyn-kv-* options need Linux. Leave them out.")
    for name, budget in (("host", tiers.host), ("disk", tiers.disk)):
        if budget.blocks and budget.bytes:
            yield f"--dyn-kv-{name}-blocks overrides --dyn-kv-{name}-size."
    if not tiers.host.blocks and tiers.host.bytes > (free := read_available_memory()):
        raise ConfigError(
            f"The host tier of {format_size(tiers.host.bytes)} is more than the {format_size(free)} of "
            "memory that is available. Set a lower --dyn-kv-host-size."
        )
    if tiers.disk_dir:
        yield from _check_disk(tiers.disk_dir, 0 if tiers.disk.blocks else tiers.disk.bytes)


def share_of(tiers: KvOffloadSettings, workers: int, scratch_dir: Path) -> OffloadConfig:
    return OffloadConfig(
        scratch_dir=str(scratch_dir), host=tiers.host, disk=tiers.disk, disk_dir=tiers.disk_dir
    ).among(workers)


def _check_disk(directory: str, limit_bytes: int) -> Iterator[str]:
    """A folder that is only full, or busy, may still have blocks to load."""
    try:
        with closing(DiskStore(directory)) as folder:
            stored = folder.total_bytes()
            folder.probe()
    except TimeoutError:
        yield f"Warning: another process keeps {directory} locked, so the disk tier waits."
    except DISK_ERRORS as error:
        if not _is_full(directory, error):
            raise ConfigError(
                f"--dyn-kv-disk-dir: cannot write to {directory}: "
                f"{getattr(error, 'strerror', None) or error}. Pass a folder on a local disk."
            ) from error
        yield f"Warning: the disk of {directory} is full."
    else:
        if limit_bytes > (room := stored + shutil.disk_usage(directory).free):
            yield f"Warning: {directory} has room for only {format_size(room)} of the disk tier."


def _is_full(directory: str, error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in FULL
    return shutil.disk_usage(directory).free < _NEXT_TO_NOTHING  # SQLite does not always say
