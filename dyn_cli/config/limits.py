"""What the tree puts up with, from its own processes and from clients."""

from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Struct

Record = TypeVar("Record", bound=Struct)


class FaultToleranceSettings(Struct, frozen=True, kw_only=True):
    startup_timeout_s: float
    stall_timeout_s: float
    progress_timeout_s: float
    drain_timeout_s: float
    wait_timeout_s: float
    max_tries: int
    max_restarts: int
    crash_window_s: float


class RequestLimits(Struct, frozen=True, kw_only=True):
    max_queue: int
    max_body_size: int
    max_header_size: int
    max_json_depth: int
    max_json_values: int
    max_messages: int
    max_tools: int
    max_stops: int
    max_n: int
    header_timeout_s: float
    body_timeout_s: float
    max_stream_buffer: int


def from_options(kind: type[Record], value: Mapping[str, Any]) -> Record:
    """Each field is the `--dyn-` option of its name, without the unit."""
    names = {f: "dyn-" + f.removesuffix("_s").replace("_", "-") for f in kind.__struct_fields__}
    return kind(**{field: value[name] for field, name in names.items()})
