"""`dyn backends`, which lists the installed engines and the features of each backend."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from dyn_cli.backends.registry import list_backend_names, load_backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import COMMON_FIELDS, FEATURES
from dyn_cli.launcher.planning.interpreter import Interpreter

_WIDTH = 100
_LABEL_WIDTH = 13
_FEATURE_LABELS = {"honoured": "supported", "inert": "ignored", "lacks": "unsupported"}


def list_backends(python: str | None, *, as_json: bool) -> str:
    """Return the report for the interpreter `python`, as text or as JSON."""
    interpreter = Interpreter.find(python)
    entries = [_describe_backend(name, interpreter) for name in list_backend_names()]
    if as_json:
        return json.dumps(entries, indent=2)
    head = [
        f"Interpreter: {interpreter.path}",
        *_format_row("all support", ", ".join(COMMON_FIELDS)),
    ]
    return "\n\n".join("\n".join(lines) for lines in [head, *map(_format_entry, entries)])


def _describe_backend(name: str, python: Interpreter) -> dict[str, Any]:
    """Return one backend's entry in the JSON report."""
    try:
        backend = load_backend(name)
    except ConfigError as error:  # one broken plug-in must not hide the others
        return {"name": name, "installed": False, "error": str(error)}
    found, features = python.inspect(backend), backend.features
    return {
        "name": name,
        "installed": not found.missing,
        "version": found.version,
        "python": python.path,
        "install": python.format_install_command(found.missing) if found.missing else None,
        "warnings": found.warnings,
        "honoured": [feature for feature in FEATURES if feature in features.honoured],
        "inert": [feature for feature in FEATURES if feature in features.inert],
        "lacks": [f for f in FEATURES if f not in {*features.honoured, *features.inert}],
        "notes": dict(features.notes),
    }


def _format_entry(entry: dict[str, Any]) -> Iterator[str]:
    if "error" in entry:
        yield from (f"{entry['name']}: broken", *_format_row("error", entry["error"]))
        return
    state = f"installed {entry['version'] or ''}" if entry["installed"] else "not installed"
    yield f"{entry['name']}: {state}".rstrip()
    if entry["install"]:
        yield f"  {'install':{_LABEL_WIDTH}}{entry['install']}"  # not wrapped, for copying
    for key, label in _FEATURE_LABELS.items():
        yield from _format_row(label, ", ".join(entry[key]))
    for feature, note in entry["notes"].items():
        yield from _format_row("note", f"{feature}: {note}")
    for warning in entry["warnings"]:
        yield from _format_row("warning", warning)


def _format_row(label: str, text: str) -> list[str]:
    first = f"  {label:{_LABEL_WIDTH}}"
    return textwrap.wrap(text, _WIDTH, initial_indent=first, subsequent_indent=" " * len(first))
