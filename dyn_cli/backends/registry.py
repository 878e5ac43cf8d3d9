"""The backends by name: dyn's own, and those that installed packages add."""

import difflib
import sys
from importlib.metadata import EntryPoint, entry_points

from dyn_cli.core.backend import API_VERSION, Backend
from dyn_cli.core.errors import ConfigError

GROUP = "dyn.backends"
FASTER_THAN_DEFAULT = ("vllm", "sglang", "trtllm")
"""In the order in which dyn picks them, if they are installed."""
DEFAULT = "transformers"
BUILT_IN = (*FASTER_THAN_DEFAULT, DEFAULT, "sim")


def backend_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=GROUP).names)]))


def load_backend(name: str) -> Backend:
    """Imports the backend's declarations, and not its engine."""
    entry = _find(name)
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "dyn"
    try:
        backend = entry.load()
    except Exception as error:  # a plug-in's import can fail in any way
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise ConfigError(
            f"The {name} backend of {package} cannot be loaded: {cause}. Mend it, or install a "
            f"release of it for version {API_VERSION} of dyn's API."
        ) from error
    if not isinstance(backend, Backend) or backend.name != name:
        raise ConfigError(f"{entry.value} of {package} must be a dyn_cli.api.Backend named {name}.")
    if backend.api_version != API_VERSION:
        raise ConfigError(
            f"The {name} backend of {package} is written for version {backend.api_version!r} of "
            f"dyn's API, and this dyn has version {API_VERSION}. Upgrade whichever is older."
        )
    return backend


def _find(name: str) -> EntryPoint:
    if name in BUILT_IN:  # not through metadata, which a worker's interpreter may lack
        return EntryPoint(name, f"dyn_cli.backends.{name}:BACKEND", GROUP)
    match list(entry_points(group=GROUP, name=name)):
        case [entry]:
            return entry
        case [first, second, *_]:
            raise ConfigError(
                f"Both {first.value} and {second.value} are the {name} backend. Uninstall one."
            )
    if name == "pytorch":  # from a pasted trtllm-serve command
        raise ConfigError("--backend: for TensorRT-LLM's PyTorch backend, pass --backend trtllm.")
    names = backend_names()
    near = difflib.get_close_matches(name, names, 1, cutoff=0.7)
    fix = f"Did you mean {near[0]}?" if near else f"Choose one of {', '.join(names)}."
    raise ConfigError(
        f"--backend: {name!r} is not a backend. {fix} A plug-in must be installed for "
        f"{sys.executable}."
    )
