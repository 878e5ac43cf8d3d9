"""Decodes a request's body, after cheap checks that decoding it is affordable."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import InvalidRequest, RequestTooLarge
from dyn_cli.frontend.validation import Json, check_list_lengths, count_values, drop_nulls

_CHUNK_BYTES = 2**18  # each call on a chunk holds the GIL
_EXTRA_VALUES_PER_STRING = 2
VALUES_PER_CONTAINER = 16  # a dict and its translations take this many times a number's memory


class DecodedBody(NamedTuple):
    """A request's JSON object, without its null fields."""

    fields: Json
    num_values: int
    """The number of values in the body, or a higher one if that was cheaper to find."""


def decode_body(data: bytes | bytearray, limits: RequestLimits) -> DecodedBody:
    """Decode the JSON object in `data`, or raise a `RequestError`."""
    # A container takes two bytes. Counting brackets, even those in strings, gives a closer bound.
    is_large = len(data) > _CHUNK_BYTES
    max_brackets = data.count(b"{") + data.count(b"[") if is_large else len(data) // 2
    _check_value_counts(data, max_brackets, limits.max_json_values)
    try:
        body = msgspec.json.decode(data)
    except RecursionError:
        raise _build_depth_error(limits) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    check_list_lengths(body, limits)
    # Millions of token ids need no walk: with few brackets, they cannot be nested deeply.
    if is_large and max_brackets <= limits.max_json_depth:
        return DecodedBody(drop_nulls(body), len(data))
    num_values = count_values(body, limits.max_json_depth)
    if num_values is None:
        raise _build_depth_error(limits)
    return DecodedBody(drop_nulls(body), num_values)


def _check_value_counts(data: bytes | bytearray, max_brackets: int, max_values: int) -> None:
    """Count first, because decoding holds the GIL and takes up to 25 times the size in memory."""
    max_containers = max(max_values // VALUES_PER_CONTAINER, min(max_values, 2**12))
    if len(data) <= max_values and max_brackets <= max_containers:
        return
    num_values = num_containers = 0
    for markup in _iter_outside_strings(data):
        opened = markup.count(b"{") + markup.count(b"[")
        num_containers += opened
        num_values += opened + markup.count(b",") + _EXTRA_VALUES_PER_STRING * markup.count(b'"')
        if num_values > max_values or num_containers > max_containers:
            raise RequestTooLarge(
                f"The request body has over {max_values} values, of which a string counts as "
                f"three, or over {max_containers} objects and arrays (--dyn-max-json-values)."
            )


def _iter_outside_strings(data: bytes | bytearray) -> Iterator[bytes]:
    """Yield JSON text in chunks, with about one quotation mark in place of each string."""
    is_in_string, unfinished_escape = False, b""
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = unfinished_escape + data[start : start + _CHUNK_BYTES]
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        unfinished_escape = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        yield b'"'.join(pieces[is_in_string::2])
        is_in_string ^= len(pieces) % 2 == 0


def _build_depth_error(limits: RequestLimits) -> InvalidRequest:
    return InvalidRequest(
        f"The request body is nested more than {limits.max_json_depth} levels deep "
        "(--dyn-max-json-depth)."
    )
