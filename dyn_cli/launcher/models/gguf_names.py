"""The two ways to name a GGUF model: a file's path, or a Hub repository with a quantization."""

import os.path
import re
from collections.abc import Iterable
from typing import NamedTuple

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path
from dyn_cli.processing.gguf.header import SPLIT_SUFFIX, list_part_names

# Ollama's users write the Hub's host first.
_HUB_NAME = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+):([\w./+-]+)")
_QUANTIZATION = re.compile(r"(?:^|[-._/])((?:I?Q|TQ|BF|FP?|MXFP|NVFP)\d\w*)$", re.IGNORECASE)


class HubGguf(NamedTuple):
    """The parts of `org/repo:Q4_K_M`."""

    repo: str
    tag: str
    """A quantization, or a file's name in the repository."""


def parse_hub_gguf(model: str) -> HubGguf | None:
    match = _HUB_NAME.fullmatch(model)
    return HubGguf(*match.groups()) if match and not os.path.lexists(model) else None


def is_gguf_model(model: str) -> bool:
    """Return whether MODEL names a GGUF model, without reading it."""
    if os.path.isdir(expand_user_path(model)):  # noqa: PTH112 (pathlib's raises for a long name)
        return False
    return _is_gguf_file(model) or parse_hub_gguf(model) is not None


def choose_gguf_files(repo: str, tag: str, names: Iterable[str]) -> list[str]:
    """Return the one file of a repository that `tag` names, or all of its parts."""
    models = _group_by_model(names)
    if not models:
        raise ConfigError(f"{repo} has no GGUF files. Remove `:{tag}`, or name another repository.")
    wanted = _get_stem(tag).lower()
    ending = re.compile(rf"[-._/]{re.escape(wanted)}$", re.IGNORECASE)
    matches = [stem for stem in models if stem.lower() == wanted]
    matches = matches or [stem for stem in models if ending.search(stem)]
    if not matches:
        raise ConfigError(f"{repo} has no GGUF file for {tag}. {suggest_gguf_names(repo, models)}")
    if len(matches) > 1:
        choices = ", ".join(f"{repo}:{stem}.gguf" for stem in matches)
        raise ConfigError(f"{repo} has several GGUF files for {tag}. Pass one of {choices}.")
    return list_part_names(models[matches[0]])


def suggest_gguf_names(repo: str, stems: Iterable[str]) -> str:
    """Return a sentence that lists the quantizations of a repository, given `list_gguf_stems`."""
    found = ((_QUANTIZATION.search(stem), stem) for stem in stems)
    tags = sorted({match[1].upper() if match else f"{stem}.gguf" for match, stem in found})
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    return f"Choose one of {', '.join(tags)}, and write it as {repo}:{example}."


def list_gguf_stems(names: Iterable[str]) -> list[str]:
    """Return the name of each GGUF model among some files, without extension or part number."""
    return list(_group_by_model(names))


def _group_by_model(names: Iterable[str]) -> dict[str, str]:
    """Return one file for each stem. If a model is there both whole and split, the whole one."""
    models: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if _is_gguf_file(name) and "mmproj" not in name.lower():  # those are vision projectors
            models.setdefault(_get_stem(name), name)
    return models


def _get_stem(name: str) -> str:
    return SPLIT_SUFFIX.sub("", name)[: -len(".gguf")] if _is_gguf_file(name) else name


def _is_gguf_file(name: str) -> bool:
    return name.lower().endswith(".gguf")
