"""Decodes only the new part of a conversation, since most of its body is the bytes of the last one.

A body that begins with the bytes of an earlier one, up to the end of one of its messages, has the
same messages up to there. So those bytes are replaced by a marker, the short rest is decoded and
checked as any body is, and the earlier messages take the marker's place.
"""

import secrets
import threading
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import RequestError
from dyn_cli.core.memo import Memo
from dyn_cli.frontend.http.json_body import VALUES_PER_CONTAINER, DecodedBody, decode_body
from dyn_cli.frontend.validation import check_list_lengths, count_values

_MIN_BODY_BYTES = 2**14
_MAX_BODY_BYTES = 2**21
_MAX_TOTAL_BYTES = 2**23  # The decoded messages take two or three times as much again.
_MAX_ENTRIES = 64
_MAX_VALUES = 2**14
_CHANGING_MESSAGES = 2  # Clients edit their last messages, as when they move `cache_control`.
_MARKER = secrets.token_hex(8)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class _History(NamedTuple):
    """The beginning of an earlier body."""

    tenant: tuple[int, object]
    """The API key's index and the cache salt. A quick response must not reveal another's text."""
    prefix: bytes
    """The body up to the end of the last of `messages`."""
    start: int
    """The position in `prefix` of the first message."""
    field: str
    messages: list[object]
    memos: list[Memo]
    num_values: int


class HistoryCache:
    """The beginnings of one frontend's recent bodies. It is thread-safe."""

    def __init__(self, limits: RequestLimits) -> None:
        self._limits = limits
        self._histories: list[_History] = []  # the most recent first, and never modified in place
        self._lock = threading.Lock()

    def decode(self, data: bytes | bytearray, api_key_index: int) -> DecodedBody:
        """Return what `decode_body` returns. Its messages may be shared with other requests."""
        if not _MIN_BODY_BYTES <= len(data) <= _MAX_BODY_BYTES:
            return decode_body(data, self._limits)
        known = (h for h in self._histories if h.tenant[0] == api_key_index)
        matches = sorted(
            (h for h in known if data.startswith(h.prefix)), key=lambda h: len(h.prefix)
        )
        for history in reversed(matches):
            decoded = self._decode_rest(data, history)
            if decoded:
                return decoded
        decoded = decode_body(data, self._limits)
        self._remember(data, data, decoded, api_key_index, None)
        return decoded

    def _decode_rest(self, data: bytes | bytearray, history: _History) -> DecodedBody | None:
        """Return None if anything is unusual, so that errors come from the whole body."""
        head, rest = history.prefix[: history.start], data[len(history.prefix) :]
        short = b"".join([head, f'"{_MARKER}"'.encode(), rest])
        try:
            fields, num_values = decode_body(short, self._limits)
        except RequestError:
            return None
        messages = fields.get(history.field)
        if not (isinstance(messages, list) and messages[:1] == [_MARKER]):
            return None
        decoded = DecodedBody(fields, history.num_values + num_values)
        if _read_salts(fields) != history.tenant[1] or not self._is_small(decoded):
            return None
        messages[:1] = history.messages
        check_list_lengths(fields, self._limits)
        self._remember(data, short, decoded, history.tenant[0], history)
        return decoded

    def _is_small(self, decoded: DecodedBody) -> bool:
        """Return whether the whole body is sure to be within `--dyn-max-json-values`."""
        limit = self._limits.max_json_values // VALUES_PER_CONTAINER
        return decoded.num_values <= min(limit, _MAX_VALUES)

    def _remember(
        self,
        data: bytes | bytearray,
        text: bytes | bytearray,
        decoded: DecodedBody,
        api_key_index: int,
        earlier: _History | None,
    ) -> None:
        """Keep a body's history. `text` is what was decoded: `data`, or its shortened form."""
        field = "messages" if "messages" in decoded.fields else "input"
        messages, num_known = decoded.fields.get(field), len(earlier.messages) if earlier else 0
        if not (isinstance(messages, list) and self._is_small(decoded)):
            return
        new = messages[num_known:-_CHANGING_MESSAGES]
        if not new or (earlier and earlier.field != field) or type(new[-1]) is not dict:
            return
        start, end = _locate_messages(text, field)
        prefix = bytes(memoryview(data)[: len(data) - len(text) + end])
        history = _History(
            (api_key_index, _read_salts(decoded.fields)),
            prefix,
            start,
            field,
            messages[:-_CHANGING_MESSAGES],
            [*(earlier.memos if earlier else ()), *map(Memo, new)],
            (earlier.num_values if earlier else 0) + (count_values(new, _MAX_VALUES) or 0),
        )
        with self._lock:
            kept = [history, *(h for h in self._histories[: _MAX_ENTRIES - 1] if h is not earlier)]
            while sum(len(h.prefix) for h in kept) > _MAX_TOTAL_BYTES:
                kept.pop()
            self._histories = kept


def _locate_messages(text: bytes | bytearray, field: str) -> tuple[int, int]:
    """Return where a list's first item starts, and where the last one that is kept ends.

    If the same bytes occur earlier in the body, the marker will land there and not be found.
    """
    array = _decode_fields(text)[field]
    items = _decode_items(array)
    start = end = text.index(items[0], text.index(array) + 1)
    for item in items[:-_CHANGING_MESSAGES]:
        end = text.index(item, end) + len(item)
    return start, end


def _read_salts(fields: Mapping[str, object]) -> object:
    """Return the body's cache salt, under vLLM's name and under SGLang's."""
    return fields.get("cache_salt"), fields.get("extra_key")
