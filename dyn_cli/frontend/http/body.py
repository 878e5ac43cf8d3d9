"""From a body's bytes to its fields, within the limits."""

from typing import Any

import msgspec

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import InvalidRequest, RequestTooLarge
from dyn_cli.frontend.protocols.common.fields import Json, without_nulls

_CONTAINERS = frozenset([dict, list])


def decode_body(data: bytes | bytearray, limits: RequestLimits) -> Json:
    """Without the fields that are null."""
    # Decoding takes up to 25 times the size, and holds the GIL.
    if len(data) > limits.max_json_values < sum(map(data.count, b"[{,")):
        raise RequestTooLarge(
            f"The body has over {limits.max_json_values} commas and brackets "
            "(--dyn-max-json-values)."
        )
    try:
        body = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep(limits) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    if is_deeper(body, limits.max_json_depth):
        raise _too_deep(limits)
    return without_nulls(body)


def is_deeper(value: object, levels: int) -> bool:
    level: list[Any] = [value]
    for _ in range(levels):
        groups = (c.values() if type(c) is dict else c for c in level)
        # The first test spares a list of token ids the loop.
        nesting = (items for items in groups if not _CONTAINERS.isdisjoint(map(type, items)))
        if not (
            level := [item for items in nesting for item in items if type(item) in _CONTAINERS]
        ):
            return False
    return True


def _too_deep(limits: RequestLimits) -> InvalidRequest:
    return InvalidRequest(
        f"The body is nested more than {limits.max_json_depth} levels deep (--dyn-max-json-depth)."
    )
