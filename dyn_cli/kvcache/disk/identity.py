"""Tells apart the blocks of engines that would not compute the same bytes."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from dyn_cli.kvcache.disk import writing
from dyn_cli.kvcache.disk.access import lock_directory, make_private
from dyn_cli.kvcache.disk.store import ROOT

# Blocks are found by token ids, so the tokenizer has no say in them.
_IRRELEVANT = (
    *(".*", "*.md", "*.txt", "*.log", "*.jinja", "*.png", "*.jpg", "*.pdf", "LICENSE*", "NOTICE*"),
    *("tokenizer*", "vocab*", "*_tokens*.json", "chat_template*", "generation_config.json"),
)
_THREADS = 8


def compute_space_id(about: Mapping[str, object]) -> bytes:
    text = json.dumps(about, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).digest()[:16]


def compute_weights_digest(weights: Path, disk_dir: str) -> str:
    """Of the names and contents of the files in a model's or an adapter's folder, or of one file.

    Sizes and dates are no proof: tools that copy weights often keep both.
    """
    make_private(root := Path(disk_dir, ROOT))
    make_private(memos := root / "digests")
    files = sorted(_relevant_files(weights)) if weights.is_dir() else [weights]
    # Workers start together, and one of them reading the weights is enough. The launcher has a
    # deadline for the start.
    with lock_directory(memos, math.inf), ThreadPoolExecutor(_THREADS) as threads:
        digests = threads.map(partial(_file_digest, memos), files)
        names = (file.relative_to(weights).as_posix() for file in files)
        return compute_space_id(dict(zip(names, digests, strict=True))).hex()


def _relevant_files(folder: Path) -> Iterable[Path]:
    for path in (*folder.iterdir(), *folder.glob("*/*.safetensors")):
        if path.is_file() and not any(fnmatch(path.name, pattern) for pattern in _IRRELEVANT):
            yield path


def _file_digest(memos: Path, path: Path) -> str:
    found = path.stat()
    # No program can set the last of these, and every write changes it.
    version = f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    memo = memos / compute_space_id({"path": str(path.resolve())}).hex()
    with suppress(OSError, ValueError):
        digest, _, of_version = memo.read_text().partition(" ")
        if of_version == version:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # on a full disk, the next start reads the file again
        writing.write(memo, [f"{digest} {version}".encode()])
    return digest
