"""The syntax of Java's .properties files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dyn_cli.core.errors import ConfigError

_ENTRY = re.compile(r"((?:\\.|[^\s=:\\])*)\s*[=:]?\s*(.*)")
_ESCAPE = re.compile(r"\\(u[0-9A-Fa-f]{4}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f"}


class Property(NamedTuple):
    value: str
    origin: str


def read_properties(name: str, text: str) -> dict[str, Property]:
    found: dict[str, Property] = {}
    for number, line in _logical_lines(text):
        entry = _ENTRY.fullmatch(line)
        assert entry is not None
        key, value = map(_unescaped, entry.groups())
        if key in found and found[key].value != value:
            raise ConfigError(
                f"{name}:{number}: {key} is already set at {found[key].origin}. Keep one."
            )
        found[key] = Property(value, f"{name}:{number}")
    return found


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate((line.strip() for line in re.split(r"\r\n?|\n", text)), 1)
    for number, line in lines:
        if line and not line.startswith(("#", "!")):
            while (len(line) - len(line.rstrip("\\"))) % 2:
                line = line[:-1] + next(lines, (0, ""))[1]
            yield number, line


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)

    halves = _ESCAPE.sub(character, text)  # Java's escapes are UTF-16
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
