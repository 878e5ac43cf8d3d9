"""Remembers the text of a chat template's loops, so that a turn renders only its new messages.

A loop is cut into *chunks* of a few iterations. `loop_rewriter` admits only loops in which a chunk
can read nothing but its own items, their two neighbours, the first item and some named variables,
and can change nothing but the namespaces among those variables. A chunk's key is a digest of all of
these, so a hit gives exactly the text and the changes of a fresh rendering. A template that
rewrites earlier turns does so through one of these inputs, and then misses.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import msgspec
from jinja2.runtime import Undefined
from jinja2.sandbox import safe_range
from jinja2.utils import Namespace

from dyn_cli.processing.chat.sandbox import raise_exception

CHUNK_ITEMS = 8
_PURE_FUNCTIONS = (raise_exception, Namespace, safe_range, dict)


class RenderedChunk(NamedTuple):
    """The result of one chunk of a loop."""

    text: str
    namespaces: list[dict[str, Any]]
    """The attributes of each of the loop's namespaces at the chunk's end."""


class ChunkStore(Protocol):
    """A cache that is limited by memory."""

    def get(self, key: bytes) -> Any: ...

    def put(self, key: bytes, value: RenderedChunk, num_bytes: int) -> None: ...


class LoopCache:
    """The entries of a store that belong to one cache salt. Rewritten templates call `split`."""

    def __init__(self, store: ChunkStore, salt: str | None) -> None:
        self._store = store
        self._salt = salt

    def split(
        self, loop_id: str, items: object, inputs: Mapping[str, object]
    ) -> "CachedLoop | None":
        """Return the loop as chunks, or None if it must run as it was written."""
        if type(items) is not list or len(items) <= CHUNK_ITEMS:
            return None
        namespaces = [value for value in inputs.values() if type(value) is Namespace]
        # Two variables may be one namespace, which the index shows.
        fixed = [namespaces.index(v) if type(v) is Namespace else v for v in inputs.values()]
        types = _name_types(inputs)
        shared = _encode([self._salt, loop_id, items[0], fixed, types])
        if shared is None:
            return None
        return CachedLoop(self._store, hashlib.sha256(shared).digest(), items, namespaces)


class CachedLoop:
    """One run of one loop."""

    def __init__(
        self, store: ChunkStore, digest: bytes, items: list[Any], namespaces: list[Namespace]
    ) -> None:
        self._store = store
        self._digest = digest
        self._items = items
        self._namespaces: list[dict[str, Any]] = [ns._Namespace__attrs for ns in namespaces]
        self._missed_key: bytes | None = None

    def __iter__(self) -> Iterator[str | list[tuple[Any, dict[str, Any]]]]:
        """Yield each chunk's text, or else its iterations, whose text must go to `record`."""
        # In the first iteration, the item before is the last one, which changes with each turn.
        yield self._list_iterations(0, 1)
        for start in range(1, len(self._items), CHUNK_ITEMS):
            end = min(start + CHUNK_ITEMS, len(self._items))
            inputs = _encode([start, end, self._items[start - 1 : end + 1], self._describe_state()])
            key = inputs and hashlib.sha256(self._digest + inputs).digest()
            chunk: RenderedChunk | None = self._store.get(key) if key else None
            if chunk is None:
                self._missed_key = key
                yield self._list_iterations(start, end)
            else:
                for attributes, saved in zip(self._namespaces, chunk.namespaces, strict=True):
                    attributes.update(saved)
                yield chunk.text

    def record(self, text: str) -> str:
        """Remember the chunk that has just been rendered, and return its text."""
        state = _encode(self._describe_state())
        if self._missed_key and state:
            chunk = RenderedChunk(text, list(map(dict, self._namespaces)))
            self._store.put(self._missed_key, chunk, text.__sizeof__() + len(state))
        return text

    def _describe_state(self) -> object:
        return [(attributes, _name_types(attributes)) for attributes in self._namespaces]

    def _list_iterations(self, start: int, end: int) -> list[tuple[Any, dict[str, Any]]]:
        """Return each item, with the attributes of Jinja's `loop` that a chunk may read."""
        items, iterations = self._items, []
        for n in range(start, end):
            loop = {"index0": n, "index": n + 1, "first": n == 0, "last": n + 1 == len(items)}
            if not loop["first"]:
                loop["previtem"] = items[n - 1]
            if not loop["last"]:
                loop["nextitem"] = items[n + 1]
            iterations.append((items[n], loop))
        return iterations


def _name_types(values: Mapping[str, object]) -> list[str]:
    """Return what msgpack leaves out: it encodes a tuple and a list alike."""
    return [type(value).__name__ for value in values.values()]


def _name_constant(value: object) -> msgspec.msgpack.Ext:
    """Identify a value that is not data. Any other could have a state, or read the clock."""
    if type(value) is Undefined:
        return msgspec.msgpack.Ext(0, b"")
    return msgspec.msgpack.Ext(1, bytes([_PURE_FUNCTIONS.index(value)]))


def _encode(value: object) -> bytes | None:
    """Return bytes that identify plain data, or None for anything else."""
    try:
        return msgspec.msgpack.encode(value, enc_hook=_name_constant)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None
