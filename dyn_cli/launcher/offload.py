"""Checks the KV tiers against the machine, and gives each worker its share of them."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from dyn_cli.config.settings import TierSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.offload import Offload
from dyn_cli.core.sizes import size_text
from dyn_cli.kvcache.disk.folder import DISK_ERRORS, Folder
from dyn_cli.kvcache.memory import available_memory


def check_tiers(tiers: TierSettings) -> Iterator[str]:
    """Raises for what cannot work, and yields notices of the rest."""
    if not hasattr(os, "memfd_create"):
        raise ConfigError("The --dyn-kv-* options need Linux. Leave them out.")
    for name, budget in (("host", tiers.host), ("disk", tiers.disk)):
        if budget.blocks and budget.bytes:
            yield f"--dyn-kv-{name}-blocks overrides --dyn-kv-{name}-size."
    if not tiers.host.blocks and tiers.host.bytes > (free := available_memory()):
        raise ConfigError(
            f"The host tier of {size_text(tiers.host.bytes)} is more than the {size_text(free)} of "
            "memory that is available. Set a lower --dyn-kv-host-size."
        )
    if tiers.disk_dir:
        yield from _check_disk(tiers.disk_dir, 0 if tiers.disk.blocks else tiers.disk.bytes)


def share_of(tiers: TierSettings, workers: int, scratch_dir: Path) -> Offload:
    return Offload(
        scratch_dir=str(scratch_dir), host=tiers.host, disk=tiers.disk, disk_dir=tiers.disk_dir
    ).among(workers)


def _check_disk(directory: str, limit_bytes: int) -> Iterator[str]:
    try:
        with closing(Folder(directory)) as folder:
            stored = sum(space.bytes for space in folder.usage())
            folder.probe()
    except DISK_ERRORS as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            yield f"Warning: {directory} is full, so the disk tier can save nothing new."
            return
        raise ConfigError(
            f"--dyn-kv-disk-dir: cannot write to {directory}: "
            f"{getattr(error, 'strerror', None) or error}. Pass a folder on a local disk."
        ) from error
    if limit_bytes and stored > limit_bytes:
        yield (
            f"Warning: {directory} holds {size_text(stored)}, more than --dyn-kv-disk-size. The "
            "first save will evict the rest."
        )
    if limit_bytes > (room := stored + shutil.disk_usage(directory).free):
        yield f"Warning: {directory} has room for {size_text(room)}, less than --dyn-kv-disk-size."
