"""Parsers that convert an option's text to its value.

Every source of settings supplies text. A parser raises `ValueError` for invalid text, with a
message that continues the flag's name: "--port must be a whole number ...".
"""

import contextlib
import ipaddress
import json
import math
import re
from typing import Any

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path
from dyn_cli.core.scaling import WorkerRange

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600}


class IntRange:
    """A parser of whole numbers from `low` to `high`, both included."""

    def __init__(self, low: int, high: int = 2**31) -> None:
        self._low = low
        self._high = high

    def __call__(self, text: str) -> int:
        number = _parse_float_or_nan(text)
        if not (self._low <= number <= self._high and number.is_integer()):
            raise ValueError(f"must be a whole number from {self._low} to {self._high}")
        return int(number)


class SecondsAtLeast:
    """A parser of durations in seconds, such as `30`, `0.5s` or `5m`, with a lower bound."""

    def __init__(self, minimum_s: float) -> None:
        self._minimum_s = minimum_s

    def __call__(self, text: str) -> float:
        text = text.strip().lower()
        unit = next((unit for unit in _SECONDS_PER_UNIT if text.endswith(unit)), "")
        seconds = _parse_float_or_nan(text.removesuffix(unit)) * _SECONDS_PER_UNIT.get(unit, 1)
        if not self._minimum_s <= seconds < math.inf:
            raise ValueError(f"must be a number of seconds, {self._minimum_s:g} or more")
        return seconds


class OneOf:
    """A parser of one of several names. It ignores case, and reads `_` as `-`."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def __call__(self, text: str) -> str:
        name = parse_lowercase(text).replace("_", "-")
        if name not in self._names:
            raise ValueError(f"must be one of {', '.join(self._names)}")
        return name


def parse_workers(text: str) -> int | str:
    """Return a fixed number of workers as a number, and a range as text such as `1..8`."""
    workers = WorkerRange.parse(text)
    return workers.low if workers.is_fixed else str(workers)


def parse_optional_workers(text: str) -> int | str:
    """Do as `parse_workers` does, but also accept 0."""
    return 0 if _parse_float_or_nan(text) == 0 else parse_workers(text)


def parse_share(text: str) -> float:
    share = _parse_float_or_nan(text)
    if not 0.05 <= share <= 1:
        raise ValueError("must be a number from 0.05 to 1")
    return share


def parse_lowercase(text: str) -> str:
    return text.strip().lower()


def parse_bool(text: str) -> bool:
    word = parse_lowercase(text)
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("must be true or false")


def parse_size(text: str) -> int:
    """Return a size in bytes. `GB` is decimal; `G` and `GiB` are binary, as in Docker and vLLM."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(ib?|b)?|(b))?", parse_lowercase(text))
    # Only 0 may go without a unit: a bare 32 is more likely meant as gigabytes than as bytes.
    if not match or not (match[2] or match[4] or float(match[1]) == 0):
        raise ValueError("must be a size with its unit, such as 512MiB or 8G")
    base = 1000 if match[3] == "b" else 1024
    size: float = float(match[1]) * base ** " kmgt".index(match[2] or " ")
    if size >= 2**63:
        raise ValueError("must be less than 2^63 bytes")
    return math.ceil(size)


def parse_buffer_size(text: str) -> int:
    """Return the size in bytes of something that a frontend holds in memory for one request."""
    size = parse_size(text)
    if not 2**10 <= size <= 2**30:
        raise ValueError("must be from 1KiB to 1GiB")
    return size


def parse_name(text: str) -> str:
    """Return the name of a server or a pool, which is safe to use as a file name."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", text.strip(), re.ASCII):
        raise ValueError(
            "must be a letter or digit followed by up to 63 letters, digits, `_`, `.` or `-`"
        )
    return text.strip()


def parse_gpu_list(text: str) -> str:
    """Return GPU indices or UUIDs joined by commas, however the user separated them."""
    names = re.split(r"[\s,;]+", text.strip(" \t,;[]"))
    if not all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", name, re.ASCII) for name in names):
        raise ValueError("must list GPUs by index or UUID, such as 0,1")
    return ",".join(str(int(name)) if name.isdigit() else name for name in names)


def parse_host(text: str) -> str:
    """Return a host name or an IP address. An IPv6 address loses its brackets."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(text.strip("[]")))
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise ValueError("must be a host name or an IP address, without a port")
    return text


def parse_host_and_port(text: str) -> str:
    """Return `HOST:PORT`. An IPv6 address loses its brackets."""
    host, _, port = text.strip().removeprefix("tcp://").rpartition(":")
    try:
        return f"{parse_host(host)}:{IntRange(1, 65535)(port)}"
    except ValueError:
        raise ValueError("must be HOST:PORT, such as 10.0.0.1:29501") from None


def parse_ray_address(text: str) -> str:
    """Return the address of a running Ray cluster.

    Ray's own value `local` is rejected, because Ray would start a new cluster for it.
    """
    if not re.fullmatch(r"auto|(ray://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", text.strip()):
        raise ValueError("must be HOST:PORT of a running cluster, or auto")
    return text.strip()


def parse_discovery_url(text: str) -> str:
    """Return the URL of `--dyn-discovery`, which is logged and so must not hold a password."""
    if re.search(r"//[^/]*:[^/]*@", text):
        # Not a `ValueError`: the caller would add the text, and so the password, to its message.
        raise ConfigError("--dyn-discovery must not hold a password. Set DYN_ETCD_PASSWORD.")
    return text.strip()


def parse_path(text: str) -> str:
    """Return an absolute path, with `~` expanded."""
    # Symbolic links stay: the link to a virtual environment's interpreter points outside of it.
    return str(expand_user_path(text).absolute())


def parse_factory(text: str) -> str:
    """Return a `MODULE:FACTORY` reference. Only its syntax is checked; nothing is imported."""
    module, _, name = text.strip().rpartition(":")
    if not (module and name.isidentifier()):
        raise ValueError("must look like my_module:make or path/to/file.py:make")
    return text.strip()


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError('must be a JSON object, such as {"key": "value"}')
    return value


def parse_string_map(text: str) -> dict[str, str]:
    mapping = parse_json_object(text)
    if not all(isinstance(value, str) for value in mapping.values()):
        raise ValueError('must map strings to strings, such as {"medium": "low"}')
    return mapping


def _parse_float_or_nan(text: str) -> float:
    """Return the number in `text`, or NaN, which fails every range check."""
    try:
        return float(text)
    except ValueError:
        return math.nan
