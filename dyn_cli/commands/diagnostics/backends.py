"""`dyn backends`: what is installed, and what each backend can do."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from dyn_cli.backends.registry import backend_names, load_backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import COMMON_FIELDS, FEATURES
from dyn_cli.launcher.planning.interpreter import Interpreter

_WIDTH = 100


def list_backends(python: str | None, *, as_json: bool) -> str:
    interpreter = Interpreter.find(python)
    entries = [_entry(name, interpreter) for name in backend_names()]
    if as_json:
        return json.dumps(entries, indent=2)
    head = [f"Interpreter: {interpreter.path}", *_row("All have", ", ".join(COMMON_FIELDS))]
    return "\n\n".join("\n".join(lines) for lines in [head, *map(_lines, entries)])


def _entry(name: str, python: Interpreter) -> dict[str, Any]:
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
        "install": python.install_command(found.missing) if found.missing else None,
        "warnings": found.warnings,
        "honoured": [feature for feature in FEATURES if feature in features.honoured],
        "inert": [feature for feature in FEATURES if feature in features.inert],
        "lacks": [f for f in FEATURES if f not in {*features.honoured, *features.inert}],
        "notes": dict(features.notes),
    }


def _lines(entry: dict[str, Any]) -> Iterator[str]:
    if "error" in entry:
        yield from (f"{entry['name']}: broken", *_row("error", entry["error"]))
        return
    state = f"installed {entry['version'] or ''}" if entry["installed"] else "not installed"
    yield f"{entry['name']}: {state}".rstrip()
    if entry["install"]:
        yield f"  {'install':10}{entry['install']}"  # on one line, to be copied
    for key in ("honoured", "inert", "lacks"):
        yield from _row(key, ", ".join(entry[key]))
    for feature, note in entry["notes"].items():
        yield from _row("note", f"{feature}: {note}")
    for warning in entry["warnings"]:
        yield from _row("warning", warning)


def _row(label: str, text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=f"  {label:10}", subsequent_indent=" " * 12)
