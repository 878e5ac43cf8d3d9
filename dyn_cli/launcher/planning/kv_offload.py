"""Checking the KV cache's host and disk tiers against this machine, and dividing them up."""

import os
import shutil
from contextlib import closing
from pathlib import Path

from dyn_cli.config.settings import KvOffloadSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.sizes import format_size
from dyn_cli.ipc.control import LogMessage
from dyn_cli.kvcache.disk.store import DISK_ERRORS, DISK_FULL_ERRNOS, DiskStore
from dyn_cli.process.limits import read_available_memory

_MIN_FREE_BYTES = 2**20


def check_tiers(tiers: KvOffloadSettings) -> list[LogMessage]:
    """Raise `ConfigError` for settings that cannot work, and return any lesser findings."""
    if not hasattr(os, "memfd_create"):
        raise ConfigError("The --dyn-kv-* options work only on Linux. Remove them.")
    messages = [
        LogMessage(f"--dyn-kv-{name}-blocks overrides --dyn-kv-{name}-size.", "info")
        for name, capacity in (("host", tiers.host), ("disk", tiers.disk))
        if capacity.blocks and capacity.bytes
    ]
    available = read_available_memory()
    if not tiers.host.blocks and tiers.host.bytes > available:
        raise ConfigError(
            f"The host tier of {format_size(tiers.host.bytes)} is more than the "
            f"{format_size(available)} of memory that is available. Lower --dyn-kv-host-size."
        )
    if tiers.disk_dir:
        warning = _check_disk(tiers.disk_dir, 0 if tiers.disk.blocks else tiers.disk.bytes)
        if warning:
            messages.append(LogMessage(warning, "warning"))
    return messages


def build_offload_config(tiers: KvOffloadSettings, parts: int, scratch_dir: Path) -> OffloadConfig:
    """Return the tiers of one worker, which gets one of `parts` equal parts of the host tier."""
    return OffloadConfig(
        scratch_dir=str(scratch_dir), host=tiers.host, disk=tiers.disk, disk_dir=tiers.disk_dir
    ).divide_among(parts)


def _check_disk(directory: str, limit_bytes: int) -> str | None:
    """Raise if the disk tier's directory is unusable, and otherwise return a warning or None.

    A directory that is only full or locked is still usable, because it may have blocks to load.
    """
    try:
        with closing(DiskStore(directory)) as store:
            stored_bytes = store.count_used_bytes()
            store.check_writable()
    except TimeoutError:
        return f"Another process has locked {directory}. The disk tier will wait for the lock."
    except DISK_ERRORS as error:
        if _is_disk_full(directory, error):
            return f"The disk that holds {directory} is full."
        raise ConfigError(
            f"--dyn-kv-disk-dir: cannot write to {directory}: "
            f"{getattr(error, 'strerror', None) or error}. Pass a directory on a local disk."
        ) from error
    room = stored_bytes + shutil.disk_usage(directory).free
    if limit_bytes > room:
        return f"{directory} has room for only {format_size(room)} of the disk tier."
    return None


def _is_disk_full(directory: str, error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in DISK_FULL_ERRNOS
    # SQLite's errors do not always name a full disk as their cause.
    return shutil.disk_usage(directory).free < _MIN_FREE_BYTES
