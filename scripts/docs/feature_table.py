"""The table of which backend has which feature, and of where that was tested."""

from collections.abc import Callable

from dyn_cli.api import Backend
from dyn_cli.core.features import FEATURES
from scripts.docs.markdown import format_table

LEGEND = """\
| Cell | Meaning |
| --- | --- |
| CPU | Supported, and tested with the real engine on a CPU |
| stand-in | Supported, and tested only on a stand-in for the engine's API |
| simulated | Supported by the simulated engine, and tested there |
| untested | Implemented, but never run with this engine |
| ignored | Accepted without an effect |
| no | Rejected. A request with such a field gets a 400 |

An asterisk refers to a note below the table. [What has been tested where](../tested.md) lists the
little that has run on a GPU."""

_TESTED_ON = {"trtllm": "stand-in", "sim": "simulated"}
# The test machines have no GPU, and no small model that takes audio or video in a chat.
_NEEDS_MORE_THAN_A_CPU = {"audio", "video", "sleep", "speculation_metrics"}
_UNTESTED = {
    "vllm": _NEEDS_MORE_THAN_A_CPU,
    "sglang": _NEEDS_MORE_THAN_A_CPU,
    "trtllm": {"KV pulls"},
}


def _has_pulls(backend: Backend) -> bool:
    return backend.supports_kv_offload and backend.uses_dyn_host_tier


_DEPLOYMENT_FEATURES: dict[str, Callable[[Backend], object]] = {
    "KV offloading": lambda backend: backend.supports_kv_offload,
    "KV pulls": _has_pulls,
    "The prefill/decode split": lambda b: _has_pulls(b) or b.read_split_flags({}).has_own_transport,
    "One engine on several hosts": lambda backend: backend.follow,
}


def format_feature_table(backends: list[Backend]) -> str:
    declared = ([f"`{name}`", *(_format_declared(b, name) for b in backends)] for name in FEATURES)
    derived = (
        [name, *(_describe_testing(b, name) if has_feature(b) else "no" for b in backends)]
        for name, has_feature in _DEPLOYMENT_FEATURES.items()
    )
    return format_table(["Feature", *(f"`{b.name}`" for b in backends)], [*declared, *derived])


def _format_declared(backend: Backend, name: str) -> str:
    features = backend.features
    cell = "ignored" if name in features.inert else "no"
    if name in features.honoured:
        cell = _describe_testing(backend, name)
    return f"{cell}\\*" if name in features.notes else cell


def _describe_testing(backend: Backend, name: str) -> str:
    is_untested = name in _UNTESTED.get(backend.name, ())
    return "untested" if is_untested else _TESTED_ON.get(backend.name, "CPU")
