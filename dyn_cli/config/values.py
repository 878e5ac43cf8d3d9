"""Parsers for option values. Every source gives text, and each raises `ValueError` on bad text."""

import contextlib
import ipaddress
import json
import math
import re
from collections.abc import Callable
from typing import Any

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def boolean(text: str) -> bool:
    if (value := _TRUTH.get(text.strip().lower())) is None:
        raise ValueError("must be true or false")
    return value


def integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        number = _number(text)
        if not (low <= number <= high and number.is_integer()):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(number)

    return parse


def seconds(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        number = _number(text.strip().removesuffix("s"))
        if not least <= number < math.inf:
            raise ValueError(f"must be a number of seconds, {least:g} or more")
        return number

    return parse


def size(text: str) -> int:
    """In bytes. `GB` is decimal; `G` and `GiB` are binary, as in Docker and vLLM."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(ib?|b)?|(b))?", text.strip().lower())
    if not found or not (found[2] or found[4] or float(found[1]) == 0):
        raise ValueError("must be a size with its unit, such as 512MiB or 8G")
    base = 1000 if found[3] == "b" else 1024
    number: float = float(found[1]) * base ** " kmgt".index(found[2] or " ")
    if number >= 2**63:
        raise ValueError("must be a size that a machine can have")
    return math.ceil(number)


def buffer_size(text: str) -> int:
    if not 2**10 <= (number := size(text)) <= 2**30:
        raise ValueError("must be from 1KiB to 1GiB")
    return number


def choice(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (name := text.strip().lower().replace("_", "-")) not in names:
            raise ValueError(f"must be one of {', '.join(names)}")
        return name

    return parse


def word(text: str) -> str:
    return text.strip()


def name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", text.strip(), re.ASCII):
        raise ValueError("must be a letter or digit, and up to 63 more of those or of _.-")
    return text.strip()


def gpu_list(text: str) -> str:
    """Return GPU indices or UUIDs joined by commas, however the user separated them."""
    names = re.split(r"[\s,;]+", text.strip(" \t,;[]"))
    if not all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", name, re.ASCII) for name in names):
        raise ValueError("must list GPUs by index or UUID, such as 0,1")
    return ",".join(str(int(name)) if name.isdigit() else name for name in names)


def bare_host(text: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(text.strip("[]")))
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise ValueError("must be a host's name or address, without a port")
    return text


def ray_address(text: str) -> str:
    """Ray would take `local` as an order to start a cluster."""
    if not re.fullmatch(r"auto|(ray://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", text.strip()):
        raise ValueError("must be HOST:PORT of a running cluster, or auto")
    return text.strip()


def without_password(text: str) -> str:
    if re.search(r"//[^/]*:[^/]*@", text):  # not a `ValueError`, which would be shown with the text
        raise ConfigError("--dyn-discovery must not hold a password. Set DYN_ETCD_PASSWORD.")
    return text.strip()


def path(text: str) -> str:
    # Not resolved: following the link of a virtual environment's interpreter would leave it.
    return str(expand_user_path(text).absolute())


def factory(text: str) -> str:
    module, _, name = text.strip().rpartition(":")
    if not (module and name.isidentifier()):
        raise ValueError("must look like my_module:make or path/to/file.py:make")
    return text.strip()


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError('must be a JSON object, such as {"key": "value"}')
    return value


def string_map(text: str) -> dict[str, str]:
    mapping = json_object(text)
    if not all(isinstance(value, str) for value in mapping.values()):
        raise ValueError('must map strings to strings, such as {"medium": "low"}')
    return mapping


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
