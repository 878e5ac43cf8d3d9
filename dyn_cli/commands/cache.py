"""`dyn cache`: shows, verifies or clears a disk tier. Servers may be using it meanwhile."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.sizes import format_size
from dyn_cli.kvcache.disk import block_file
from dyn_cli.kvcache.disk.store import DISK_ERRORS, ROOT, DiskStore

_READERS = 4


def cache(directory: Path, *, verify: bool, clear: bool, as_json: bool) -> bool:
    """False if it found damage."""
    if verify and clear:
        raise ConfigError("--verify and --clear exclude each other. Pass one.")
    if directory.name == ROOT:
        directory = directory.parent
    if not (directory / ROOT).exists():
        raise ConfigError(f"{directory} holds no KV cache. Pass what --dyn-kv-disk-dir was given.")
    try:
        with closing(DiskStore(directory)) as folder:
            report = _work(folder, verify=verify, clear=clear)
    except DISK_ERRORS as error:
        raise ConfigError(f"Cannot use the KV cache in {directory}: {error}.") from error
    print(json.dumps(report, indent=2) if as_json else _text(report))
    return not report.get("damaged_blocks")


def _work(folder: DiskStore, *, verify: bool, clear: bool) -> dict[str, Any]:
    done = {}
    if verify:
        names = folder.reconcile()
        with ThreadPoolExecutor(_READERS) as threads:
            verdicts = list(threads.map(block_file.is_sound, map(folder.path, names)))
        suspects = [name for name, is_sound in zip(names, verdicts, strict=True) if not is_sound]
        done["verified_blocks"] = len(names)
        done["damaged_blocks"] = sum(map(folder.discard_if_damaged, suspects))
    if clear:
        done["cleared_blocks"] = sum(space.blocks for space in folder.usage())
        folder.clear()
    spaces: list[dict[str, Any]] = [
        usage._asdict() | {"space": usage.space.hex(), "about": folder.about(usage.space)}
        for usage in sorted(folder.usage(), key=lambda usage: -usage.last_used)
    ]
    totals = {name: sum(space[name] for space in spaces) for name in ("blocks", "bytes")}
    return {"folder": str(folder.root), **totals, **done, "spaces": spaces}


def _text(report: dict[str, Any]) -> str:
    lines = []
    if "verified_blocks" in report:
        damaged = report["damaged_blocks"]
        verdict = f"{damaged} were damaged or missing, and are removed" if damaged else "all sound"
        lines.append(f"Verified {report['verified_blocks']} blocks: {verdict}.")
    if "cleared_blocks" in report:
        lines.append(f"Removed {report['cleared_blocks']} blocks.")
    lines.append(f"{report['folder']}: {report['blocks']} blocks, {format_size(report['bytes'])}")
    for space in report["spaces"]:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(space["last_used"]))
        size = f"{space['blocks']} blocks, {format_size(space['bytes'])}"
        lines += ["", f"{space['space']}: {size}, last used {used}"]
        if isinstance(about := space["about"], dict):
            lines += [f"  {name:12}{_plain(value)}" for name, value in about.items()]
    return "\n".join(lines)


def _plain(value: object) -> object:
    return " | ".join(map(str, value)) if isinstance(value, list) else value
