"""Paths as users write them."""

import os.path
from pathlib import Path


def expand_user_path(given: str | Path) -> Path:
    """With `~` expanded. pathlib's own way raises for an unknown user."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
