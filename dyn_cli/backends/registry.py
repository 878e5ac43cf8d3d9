"""The backends by name."""

import difflib
import pkgutil

from dyn_cli.core.backend import Backend
from dyn_cli.core.errors import ConfigError

_BACKENDS = {
    "vllm": "dyn_cli.backends.vllm:BACKEND",
    "transformers": "dyn_cli.backends.transformers:BACKEND",
    "sim": "dyn_cli.backends.sim:BACKEND",
}
_RESERVED = ("sglang", "trtllm")


def load_backend(name: str) -> Backend:
    """Imports the backend's declarations, and not its engine."""
    if name in _BACKENDS:
        backend: Backend = pkgutil.resolve_name(_BACKENDS[name])
        return backend
    problem = "is not supported yet" if name in _RESERVED else "is not a backend"
    near = difflib.get_close_matches(name, _BACKENDS, 1, cutoff=0.7)
    fix = f"Did you mean {near[0]}?" if near else f"Choose one of {', '.join(_BACKENDS)}."
    raise ConfigError(f"--backend: {name!r} {problem}. {fix}")
