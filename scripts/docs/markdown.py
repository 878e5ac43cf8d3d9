"""Functions that format text as Markdown."""

import re
from collections.abc import Iterable, Sequence

_CODE_SPAN = re.compile(r"(`[^`]*`)")
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_format_cell, line))} |" for line in lines)


def format_names(names: Iterable[str]) -> str:
    """Return the names as a comma-separated list of code spans."""
    return ", ".join(f"`{name}`" for name in names)


def format_plain_text(text: str) -> str:
    """Convert text that was written for a terminal: escape Markdown, and show flags as code."""
    parts = _CODE_SPAN.split(text)
    parts[::2] = [_FLAG.sub(r"`\g<0>`", re.sub(r"[*<]", r"\\\g<0>", part)) for part in parts[::2]]
    return "".join(parts)


def _format_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
