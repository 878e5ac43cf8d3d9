"""The description of a download, and the choice of one complete set of weight files for it.

The launcher and the download process both import this module, so it must stay light.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from dyn_cli.core.backend import MISTRAL_WEIGHTS
from dyn_cli.core.errors import ConfigError

_INDEX_FILES = {
    MISTRAL_WEIGHTS: "consolidated.safetensors.index.json",
    "model*.safetensors": "model.safetensors.index.json",
    "pytorch_model*.bin": "pytorch_model.bin.index.json",
}
_COMPLETE_WEIGHTS = (MISTRAL_WEIGHTS, "model.safetensors", "model*-of-*.safetensors")


class DownloadJob(Struct, frozen=True, kw_only=True):
    """The files of one Hub repository that the download process should fetch."""

    repo: str
    revision: str | None
    cache_dir: str | None
    with_code: bool
    """Whether to fetch Python files too, for `--trust-remote-code`."""
    weights: tuple[str, ...] = ()
    """File patterns in order of preference. If there are none, only the small files are fetched."""
    token: str | None = None
    """The value of `--hf-token`. Without it, huggingface_hub looks in its usual places."""
    gguf_tag: str | None = None
    """The quantization or name of a GGUF file, which is then the only thing to fetch."""


def choose_weight_files(
    names: Collection[str], patterns: Iterable[str], fetch: Callable[[str], Path]
) -> list[str]:
    """Return the files of the first format in `patterns` that the repository has.

    If the format has an index, that decides the files, which may be in any subdirectory. `fetch`
    downloads a file and returns its local path.
    """
    top_level = [name for name in names if "/" not in name]
    for pattern in patterns:
        matching = [name for name in top_level if fnmatchcase(name, pattern)]
        index = _INDEX_FILES.get(pattern, "")
        indexed = _read_index(fetch(index)) if index in names else []
        chosen = [name for name in indexed if name in names]
        if not indexed or len(chosen) < len(indexed):  # converted models often keep a stale index
            chosen += matching
        if chosen:
            extras = _list_extra_safetensors(top_level) if pattern.endswith(".safetensors") else []
            return list(dict.fromkeys(chosen + extras))
    return []


def has_all_weights(directory: Path, pattern: str) -> bool:
    """Return whether an earlier download into `directory` left every file of one format."""
    index = directory / _INDEX_FILES.get(pattern, "")
    if index.is_file() and all((directory / name).is_file() for name in _read_index(index)):
        return True
    names = [path.name for path in directory.glob(pattern)]
    if index.is_file() and not set(names).isdisjoint(_read_index(index)):
        return False
    # A shard's name, `model-00001-of-00004.safetensors`, says how many there should be.
    totals = (re.search(r"-\d+-of-(\d+)\.", name) for name in names)
    return len(names) >= max((int(total[1]) for total in totals if total), default=1)


def is_cached(directory: Path, patterns: Sequence[str]) -> bool:
    """Return whether the format that an engine would pick from `directory` is complete."""
    for pattern in patterns:
        if has_all_weights(directory, pattern):
            return True
        index = directory / _INDEX_FILES.get(pattern, "")
        indexed = _read_index(index) if index.is_file() else []
        if any(directory.glob(pattern)) or any((directory / name).is_file() for name in indexed):
            return False
    return False


def prefer_cached_format(directory: Path, patterns: Sequence[str]) -> Sequence[str]:
    """Skip Mistral's format if the same weights are already here in Hugging Face's."""
    has_other = has_all_weights(directory, "model*.safetensors")
    if has_other and len(patterns) > 1 and not any(directory.glob(MISTRAL_WEIGHTS)):
        return [pattern for pattern in patterns if pattern != MISTRAL_WEIGHTS]
    return patterns


def _list_extra_safetensors(top_level: Iterable[str]) -> list[str]:
    """Return files such as `mtp.safetensors`, which engines load although no index names them."""
    return [
        name
        for name in top_level
        if name.endswith(".safetensors")
        and not any(fnmatchcase(name, p) for p in _COMPLETE_WEIGHTS)
    ]


def _read_index(path: Path) -> list[str]:
    try:
        return list(dict.fromkeys(json.loads(path.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"The weight index {path} has no valid weight_map. Use another --revision, or pass a "
            "directory with a corrected copy of the model."
        ) from error
