"""Lets a backend name its functions without importing its engine."""

import pkgutil
from collections.abc import Callable
from typing import Any


def lazy(target: str) -> Callable[..., Any]:
    """Return a function that imports `module:name` when it is called, and then calls that name.

    The launcher imports every chosen backend's `Backend` record, and must not import the engine.
    """

    def call(*args: Any) -> Any:
        return pkgutil.resolve_name(target)(*args)

    return call
