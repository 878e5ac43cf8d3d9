"""Finds a backend by name, among dyn's built-in backends and the installed plug-ins."""

import difflib
import sys
from importlib.metadata import EntryPoint, entry_points

from dyn_cli.core.backend import API_VERSION, Backend
from dyn_cli.core.errors import ConfigError

ENTRY_POINT_GROUP = "dyn.backends"
PREFERRED_BACKENDS = ("vllm", "sglang", "trtllm")
"""Without `--backend`, dyn uses the first of these that is installed and can run on the host."""
FALLBACK_BACKEND = "transformers"
"""The backend that dyn falls back to when it can use none of those."""
GGUF_BACKEND = "llamacpp"
"""The backend that dyn uses for a GGUF model, whatever else is installed."""
BUILT_IN = (*PREFERRED_BACKENDS, FALLBACK_BACKEND, GGUF_BACKEND, "sim")


def list_backend_names() -> list[str]:
    """Return the names of the built-in backends, followed by those of the installed plug-ins."""
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def load_backend(name: str) -> Backend:
    """Import and validate a backend's `Backend` record. This does not import its engine."""
    entry = _find_entry_point(name)
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "dyn"
    try:
        backend = entry.load()
    except Exception as error:  # a plug-in's import can fail in any way
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise ConfigError(
            f"The {name} backend of {package} cannot be loaded: {cause}. Fix the package, or "
            f"install a release of it for version {API_VERSION} of dyn's API."
        ) from error
    if not isinstance(backend, Backend) or backend.name != name:
        raise ConfigError(f"{entry.value} of {package} must be a dyn_cli.api.Backend named {name}.")
    if backend.api_version != API_VERSION:
        raise ConfigError(
            f"The {name} backend of {package} is written for version {backend.api_version!r} of "
            f"dyn's API, and this dyn has version {API_VERSION}. Upgrade whichever is older."
        )
    return backend


def _find_entry_point(name: str) -> EntryPoint:
    if name in BUILT_IN:
        # A worker may run in an engine's interpreter, which has no package metadata for dyn.
        return EntryPoint(name, f"dyn_cli.backends.{name}:BACKEND", ENTRY_POINT_GROUP)
    match list(entry_points(group=ENTRY_POINT_GROUP, name=name)):
        case [entry]:
            return entry
        case [first, second, *_]:
            raise ConfigError(
                f"Both {first.value} and {second.value} are registered as the {name} backend. "
                "Uninstall one of them."
            )
    if name == "pytorch":  # from a pasted trtllm-serve command
        raise ConfigError("--backend: for TensorRT-LLM's PyTorch backend, pass --backend trtllm.")
    names = list_backend_names()
    similar = difflib.get_close_matches(name, names, 1, cutoff=0.7)
    fix = f"Did you mean {similar[0]}?" if similar else f"Choose one of {', '.join(names)}."
    raise ConfigError(
        f"--backend: {name!r} is not a backend. {fix} A plug-in must be installed for "
        f"{sys.executable}."
    )
