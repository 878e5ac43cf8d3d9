"""Merges the engine's flags from several sources, and removes those of the engine's own server."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dyn_cli.config.sources import EngineFlag
from dyn_cli.core.backend import Backend, Needless, Refused
from dyn_cli.core.errors import ConfigError


def merge_engine_flags(
    base: Sequence[EngineFlag], overrides: Sequence[EngineFlag], aliases: Mapping[str, str]
) -> list[EngineFlag]:
    """Return the flags of `base` that `overrides` does not set, followed by `overrides`.

    `aliases` maps the engine's short flags to their long names, so that `-tp` overrides
    `--tensor-parallel-size`.
    """
    overridden_paths = [_get_key_path(flag, aliases) for flag in overrides]

    def remove_overridden(flag: EngineFlag) -> Iterator[EngineFlag]:
        path = _get_key_path(flag, aliases)
        if any(path[: len(other)] == other for other in overridden_paths):
            return
        is_partly_overridden = any(other[: len(path)] == path for other in overridden_paths)
        members = _parse_json_members(flag) if is_partly_overridden else {}
        if not members:
            yield flag
        # An engine lets one dotted flag replace a whole JSON value, which would lose the value's
        # other keys. So the value is split into one dotted flag per key.
        for key, value in members.items():
            dotted_args = (f"--{flag.name}.{key}", json.dumps(value))
            yield from remove_overridden(replace(flag, args=dotted_args))

    return [kept for flag in base for kept in remove_overridden(flag)] + list(overrides)


def remove_server_flags(
    flags: Sequence[EngineFlag], backend: Backend
) -> tuple[list[EngineFlag], list[str]]:
    """Remove the flags that configure the engine's own HTTP server, which dyn does not start.

    Return the remaining flags, and a notice for each flag that was removed. A flag that asks for
    behavior that dyn cannot provide raises an error.
    """
    kept, notices = [], []
    for flag in flags:
        name = _get_key_path(flag, backend.aliases)[0]
        match None if flag.verbatim else backend.server_flags.get(name):
            case None:
                kept.append(flag)
            case Needless(reason):
                notices.append(f"--{flag.name} is not needed: {reason}")
            case Refused(_, harmless) if flag.name.startswith("no-") or (
                flag.values and set(flag.values) <= set(harmless)
            ):
                notices.append(f"{' '.join(flag.args)} is not needed: dyn always works that way.")
            case Refused(reason):
                raise ConfigError(f"{flag.origin}: dyn does not support --{name}. {reason}")
    return kept, notices


def _get_key_path(flag: EngineFlag, aliases: Mapping[str, str]) -> list[str]:
    """Return what a flag sets: its long name without `no-`, followed by any dotted keys."""
    name, *keys = flag.name.removeprefix("no-").split(".")
    return [aliases.get(name, name), *keys]


def _parse_json_members(flag: EngineFlag) -> dict[str, Any]:
    """Return the members of the flag's value if that is a JSON object, and otherwise nothing."""
    try:
        value = json.loads(flag.values[0])
    except (IndexError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
