"""The generator of docs/reference/backends.md, which reads each backend's declaration."""

import argparse
from collections import defaultdict
from collections.abc import Iterator

from dyn_cli.api import Backend, Needless, Refused
from dyn_cli.backends.registry import BUILT_IN, load_backend
from dyn_cli.core.features import COMMON_FIELDS
from scripts.docs.feature_table import LEGEND, format_feature_table
from scripts.docs.markdown import format_names, format_plain_text, format_table

_INTRODUCTION = """\
# Backend features and flags

This page lists what each built-in backend declares. The [guide](../guides/backends/index.md)
explains how to choose and check a backend."""

_FEATURES = f"""\
## Features

These request fields work on every backend: {format_names(COMMON_FIELDS)}.

{LEGEND}"""

_VERSIONS = """\
## Engine versions

dyn warns about an engine version outside the expected range, and rejects one that is known to fail.
[What has been tested where](../tested.md) names the versions that have actually run."""

_SERVER_FLAGS = """\
## Flags of the engines' own servers

dyn replaces each engine's HTTP server, and implements many of that server's flags as
[its own options](configuration.md). The flags below are the remainder. dyn prints a notice for an
*unnecessary* flag and continues. A *rejected* flag stops the launch."""

_BUILT_IN_ENGINES = ("transformers", "llamacpp", "sim")


def render() -> Iterator[str]:
    backends = [load_backend(name) for name in BUILT_IN]
    yield _INTRODUCTION
    yield _FEATURES
    yield from _format_features(backends)
    yield _VERSIONS
    yield format_table(
        ["Backend", "Expected versions", "Rejected versions"],
        (_format_versions(backend) for backend in backends if backend.tested),
    )
    yield _SERVER_FLAGS
    for backend in backends:
        if backend.server_flags:
            yield f"### `{backend.name}`"
            yield _format_server_flags(backend)
    for backend in map(load_backend, _BUILT_IN_ENGINES):
        yield f"## Flags of `{backend.name}`"
        flags = (_format_flag(action) for action in backend.parser()._actions)
        yield format_table(["Flag", "Default", "Description"], flags)


def _format_features(backends: list[Backend]) -> Iterator[str]:
    yield format_feature_table(backends)
    yield format_table(
        ["Backend", "Feature", "Note"],
        (
            [f"`{backend.name}`", f"`{name}`", format_plain_text(note)]
            for backend in backends
            for name, note in backend.features.notes.items()
        ),
    )


def _format_versions(backend: Backend) -> list[str]:
    rejected = f"Before {backend.oldest_working}" if backend.oldest_working else "None"
    return [f"`{backend.name}`", " to ".join(backend.tested), rejected]


def _format_server_flags(backend: Backend) -> str:
    """Return a table with one row for each group of flags that are treated alike."""
    groups: dict[Needless | Refused, list[str]] = defaultdict(list)
    for name, treatment in backend.server_flags.items():
        groups[treatment].append(f"--{name}")
    rows = []
    for treatment, flags in groups.items():
        if isinstance(treatment, Needless):
            action = "Unnecessary"
        elif treatment.harmless:
            action = f"Rejected, except for {format_names(treatment.harmless)}"
        else:
            action = "Rejected"
        rows.append([format_names(flags), action, format_plain_text(treatment.reason)])
    return format_table(["Flags", "Treatment", "Reason"], rows)


def _format_flag(action: argparse.Action) -> list[str]:
    if isinstance(action.default, bool):
        default = "on" if action.default else "off"
    else:
        default = "" if action.default is None else f"`{action.default}`"
    description = format_plain_text((action.help or "") % vars(action))
    if action.choices:
        description += f" ({format_names(action.choices)})"
    return [format_names(action.option_strings), default, description]
