"""`dyn cache`: shows, verifies or clears a KV cache on disk, even while servers are using it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.sizes import format_size
from dyn_cli.kvcache.disk import block_file
from dyn_cli.kvcache.disk.store import DISK_ERRORS, ROOT_DIR_NAME, DiskStore

_READER_THREADS = 4


def run_cache(directory: Path, *, verify: bool, clear: bool, as_json: bool) -> bool:
    """Print a report on the cache in `directory`. Return False if damaged blocks were found."""
    if verify and clear:
        raise ConfigError("--verify cannot be combined with --clear. Pass one of them.")
    if directory.name == ROOT_DIR_NAME:  # the cache's own subdirectory, which the report prints
        directory = directory.parent
    if not (directory / ROOT_DIR_NAME).exists():
        raise ConfigError(
            f"{directory} holds no KV cache. Pass the directory that --dyn-kv-disk-dir was given."
        )
    try:
        with closing(DiskStore(directory)) as store:
            counts = {}
            if verify:
                counts = _verify_blocks(store)
            elif clear:
                counts = _clear_blocks(store)
            report = _build_report(store, counts)
    except DISK_ERRORS as error:
        raise ConfigError(f"Cannot use the KV cache in {directory}: {error}.") from error
    print(json.dumps(report, indent=2) if as_json else _format_report(report))
    return not report.get("damaged_blocks")


def _verify_blocks(store: DiskStore) -> dict[str, int]:
    """Read every block, remove the damaged ones, and return the counts for the report."""
    names = store.reconcile()
    with ThreadPoolExecutor(_READER_THREADS) as threads:
        results = list(threads.map(block_file.is_valid, map(store.get_path, names)))
    # The store checks these again under its lock, since a server may have just rewritten one.
    suspects = [name for name, is_valid in zip(names, results, strict=True) if not is_valid]
    damaged = sum(map(store.discard_if_damaged, suspects))
    return {"verified_blocks": len(names), "damaged_blocks": damaged}


def _clear_blocks(store: DiskStore) -> dict[str, int]:
    blocks = sum(usage.blocks for usage in store.list_spaces())
    store.clear()
    return {"cleared_blocks": blocks}


def _build_report(store: DiskStore, counts: dict[str, int]) -> dict[str, Any]:
    """Return the `--json` report. A space holds the blocks of one model and KV cache layout."""
    spaces: list[dict[str, Any]] = [
        usage._asdict() | {"space": usage.space.hex(), "about": store.read_about(usage.space)}
        for usage in sorted(store.list_spaces(), key=lambda usage: -usage.last_used)
    ]
    totals = {name: sum(space[name] for space in spaces) for name in ("blocks", "bytes")}
    return {"folder": str(store.root), **totals, **counts, "spaces": spaces}


def _format_report(report: dict[str, Any]) -> str:
    lines = []
    if "verified_blocks" in report:
        outcome = "none is damaged"
        if report["damaged_blocks"]:
            outcome = f"{report['damaged_blocks']} were damaged or missing, and have been removed"
        lines.append(f"Verified {report['verified_blocks']} blocks: {outcome}.")
    if "cleared_blocks" in report:
        lines.append(f"Removed {report['cleared_blocks']} blocks.")
    lines.append(f"{report['folder']}: {report['blocks']} blocks, {format_size(report['bytes'])}")
    for space in report["spaces"]:
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(space["last_used"]))
        size = f"{space['blocks']} blocks, {format_size(space['bytes'])}"
        lines += ["", f"Space {space['space']}: {size}, last used {last_used}"]
        if isinstance(space["about"], dict):
            lines += [f"  {key:12}{_format_value(value)}" for key, value in space["about"].items()]
    return "\n".join(lines)


def _format_value(value: object) -> str:
    return " | ".join(map(str, value)) if isinstance(value, list) else str(value)
