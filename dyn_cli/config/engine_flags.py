"""Merges the engine's flags from the file and the command line, and screens them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dyn_cli.config.sources import EngineFlag
from dyn_cli.core.backend import Backend, Needless, Refused
from dyn_cli.core.errors import ConfigError


def merge_engine_flags(
    file: Sequence[EngineFlag], command_line: Sequence[EngineFlag], aliases: Mapping[str, str]
) -> list[EngineFlag]:
    """The file's flags that the command line leaves alone, then the command line's."""
    typed = [_path(flag, aliases) for flag in command_line]

    def survivors(flag: EngineFlag) -> Iterator[EngineFlag]:
        path = _path(flag, aliases)
        if any(path[: len(other)] == other for other in typed):
            return
        # Engines let one dotted key replace a whole JSON value, which would lose the file's others.
        if any(other[: len(path)] == path for other in typed) and (keys := _json_object(flag)):
            for key, value in keys.items():
                dotted = (f"--{flag.name}.{key}", json.dumps(value))
                yield from survivors(replace(flag, args=dotted))
        else:
            yield flag

    return [kept for flag in file for kept in survivors(flag)] + list(command_line)


def remove_server_flags(
    flags: Sequence[EngineFlag], backend: Backend
) -> tuple[list[EngineFlag], list[str]]:
    """Takes out the flags of the engine's own server. Returns the rest, and notices."""
    kept, notices = [], []
    for flag in flags:
        name = _path(flag, backend.aliases)[0]
        match None if flag.verbatim else backend.server_flags.get(name):
            case None:
                kept.append(flag)
            case Needless(reason):
                notices.append(f"--{flag.name} is not needed: {reason}")
            case Refused(_, harmless) if flag.name.startswith("no-") or (
                flag.values and set(flag.values) <= set(harmless)
            ):
                notices.append(f"{' '.join(flag.args)} is not needed: that is how dyn works.")
            case Refused(reason):
                raise ConfigError(f"{flag.origin}: dyn does not support --{name}. {reason}")
    return kept, notices


def _path(flag: EngineFlag, aliases: Mapping[str, str]) -> list[str]:
    """What the flag sets: its long positive name, then any dotted keys."""
    name, *keys = flag.name.removeprefix("no-").split(".")
    return [aliases.get(name, name), *keys]


def _json_object(flag: EngineFlag) -> dict[str, Any]:
    try:
        value = json.loads(flag.values[0])
    except (IndexError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
