"""Handling of the paths that users type."""

import os.path
from pathlib import Path


def expand_user_path(given: str | Path) -> Path:
    """Return the path with `~` expanded. Unlike pathlib, do not raise for an unknown user."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
