"""Computes a block's space, which keeps apart engines that would compute different KV bytes.

A space is a hash of a description: the digests of the weights, the engine and its settings, and
each rank's tensor layout. Workers with the same description share their blocks. Any change starts
an empty space, so a stale block can never be loaded.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from dyn_cli.kvcache.disk.filesystem import lock_directory, make_private, write_file
from dyn_cli.kvcache.disk.store import ROOT_DIR_NAME

# Files that cannot change a block's bytes. The tokenizer is one: blocks are keyed by token ids.
_IGNORED_FILES = (
    *(".*", "*.md", "*.txt", "*.log", "*.jinja", "*.png", "*.jpg", "*.pdf", "LICENSE*", "NOTICE*"),
    *("tokenizer*", "vocab*", "*_tokens*.json", "chat_template*", "generation_config.json"),
)
_HASHING_THREADS = 8


def compute_space_id(description: Mapping[str, object]) -> bytes:
    """Return the first 16 bytes of the SHA-256 of the description as compact, sorted JSON."""
    text = json.dumps(description, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).digest()[:16]


def compute_weights_digest(weights: Path, disk_dir: str) -> str:
    """Hash the names and contents of the files in a model's or adapter's directory, or one file.

    Sizes and modification times would not be enough, since tools that copy weights often keep both.
    Each file's hash is cached under `disk_dir`, so it is read again only after it changes.
    """
    root = Path(disk_dir, ROOT_DIR_NAME)
    cache_dir = root / "digests"
    make_private(root)
    make_private(cache_dir)
    files = sorted(_iter_model_files(weights)) if weights.is_dir() else [weights]
    # Workers start together, and with the lock only the first reads the weights. The wait needs no
    # timeout of its own, because the launcher's startup timeout covers it.
    with lock_directory(cache_dir, math.inf), ThreadPoolExecutor(_HASHING_THREADS) as threads:
        digests = threads.map(partial(_compute_file_digest, cache_dir), files)
        names = (file.relative_to(weights).as_posix() for file in files)
        return compute_space_id(dict(zip(names, digests, strict=True))).hex()


def _iter_model_files(directory: Path) -> Iterable[Path]:
    for path in (*directory.iterdir(), *directory.glob("*/*.safetensors")):
        if path.is_file() and not any(fnmatch(path.name, pattern) for pattern in _IGNORED_FILES):
            yield path


def _compute_file_digest(cache_dir: Path, path: Path) -> str:
    status = path.stat()
    # Every write changes ctime, and unlike mtime no program can set it back.
    version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache_file = cache_dir / compute_space_id({"path": str(path.resolve())}).hex()
    with suppress(OSError, ValueError):
        digest, _, cached_version = cache_file.read_text().partition(" ")
        if cached_version == version:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # on a full disk, the next start just reads the file again
        write_file(cache_file, [f"{digest} {version}".encode()])
    return digest
