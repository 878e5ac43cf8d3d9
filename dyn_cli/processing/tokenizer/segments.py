"""Remembers the ids of each message, so that a conversation's next turn costs only its news.

A tokenizer finds its added tokens first, and then takes the text between them piece by piece. So a
prompt can be cut before such a token without changing an id.
"""

import hashlib
import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Protocol

_ENTRY_BYTES = 250  # the key, the array's header and their place in the dictionary
_LEAST_BYTES = 4096  # short messages save little, so they should not fill it by the 100,000


class AddedToken(Protocol):
    @property
    def content(self) -> str: ...
    @property
    def special(self) -> bool: ...
    @property
    def normalized(self) -> bool: ...
    @property
    def lstrip(self) -> bool: ...
    @property
    def single_word(self) -> bool: ...


def cut_points(added: Collection[AddedToken], templates: str) -> list[str]:
    """The special tokens in `templates` that are matched wherever their text occurs."""
    if any(token.single_word for token in added):  # those look at the character after them
        return []
    inner = {character for token in added for character in token.content[1:]}
    greedy = [token.content for token in added if token.lstrip]
    return [
        text
        for token in added
        if token.special and not token.normalized and (text := token.content) and text in templates
        # No other match may begin before it and run into it, or take the space before it.
        if not (text[0] in inner or text[0].isspace())
        if not any(other.startswith(text) for other in greedy)
    ]


class SegmentCache:
    """Any thread may call it."""

    def __init__(self, cuts: Collection[str], max_bytes: int) -> None:
        self._cuts = re.compile("|".join(map(re.escape, cuts)) or "(?!)")
        self._max_bytes = max_bytes
        self.bytes = 0
        self._entries: OrderedDict[bytes, array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None, encode: Callable[[str], list[int]]) -> list[int]:
        """Salts are kept apart, or a quick answer would show what another tenant has sent."""
        salted = hashlib.sha256(hashlib.sha256((salt or "").encode()).digest())
        token_ids: list[int] = []
        for segment in self._segments(text):
            (hasher := salted.copy()).update(segment.encode())
            if (known := self._recall(key := hasher.digest())) is None:
                self._remember(key, known := encode(segment))
            token_ids += known
        return token_ids

    def _segments(self, text: str) -> Iterator[str]:
        edges = [0, *(found.start() for found in self._cuts.finditer(text)), len(text)]
        return (text[start:end] for start, end in pairwise(edges) if start < end)

    def _recall(self, key: bytes) -> list[int] | None:
        with self._lock:
            if (known := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return known.tolist()

    def _remember(self, key: bytes, token_ids: list[int]) -> None:
        (packed := array("I")).fromlist(token_ids)
        with self._lock:
            if key not in self._entries and _size(packed) <= self._max_bytes:
                self._entries[key] = packed
                self.bytes += _size(packed)
            while self.bytes > self._max_bytes:
                self.bytes -= _size(self._entries.popitem(last=False)[1])


def _size(packed: "array[int]") -> int:
    return max(_LEAST_BYTES, _ENTRY_BYTES + packed.itemsize * len(packed))
