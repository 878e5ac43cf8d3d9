"""Remembers the text of a chat template's loops, so that a turn renders only its new messages.

A loop is cut into *chunks* of a few iterations. `loop_rewriter` admits only loops in which a chunk
can read nothing but its own items, their two neighbours, the first item and some named variables,
and can change nothing but the namespaces among those variables. A chunk's key is a digest of all of
these, so a hit gives exactly the text and the changes of a fresh rendering. A template that
rewrites earlier turns does so through one of these inputs, and then misses.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import msgspec
from jinja2.runtime import Undefined
from jinja2.sandbox import safe_range
from jinja2.utils import Namespace

from dyn_cli.core.memo import derive
from dyn_cli.processing.chat.sandbox import raise_exception

CHUNK_ITEMS = 8
_MAX_STATE_BYTES = 2**16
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


@dataclass(frozen=True, slots=True)
class LoopCache:
    """The entries of a store that belong to one cache salt. Rewritten templates call `split`."""

    store: ChunkStore
    salt: str | None
    item_ids: frozenset[int] = frozenset()
    """The `id` of each message and tool of the request. Only loops over those are cached."""

    def bind(self, variables: Mapping[str, Any]) -> "LoopCache":
        """Return the cache for one render with these template variables."""
        items = chain(variables["messages"], variables.get("tools") or ())
        return LoopCache(self.store, self.salt, frozenset(map(id, items)))

    def split(
        self, loop_id: str, items: object, inputs: Mapping[str, object]
    ) -> "CachedLoop | None":
        """Return the loop as chunks, or None if it must run as it was written."""
        if type(items) is not list or len(items) <= CHUNK_ITEMS:
            return None
        namespaces = [value for value in inputs.values() if type(value) is Namespace]
        # Two variables may be one namespace, which the index shows.
        aliases = [namespaces.index(v) if type(v) is Namespace else None for v in inputs.values()]
        fixed = _encode_variables({k: v for k, v in inputs.items() if type(v) is not Namespace})
        first = _digest_item(items[0])
        shared = fixed and first and _encode([self.salt, loop_id, first, fixed, aliases])
        if not (shared and self.item_ids.issuperset(map(id, items))):
            return None
        return CachedLoop(self.store, hashlib.sha256(shared).digest(), items, namespaces)


class CachedLoop:
    """One loop of one render."""

    def __init__(
        self, store: ChunkStore, digest: bytes, items: list[Any], namespaces: list[Namespace]
    ) -> None:
        self._store = store
        self._digest = digest
        self._items = items
        self._namespaces: list[dict[str, Any]] = [ns._Namespace__attrs for ns in namespaces]
        self._missed_key: bytes | None = None
        self._has_large_state = False

    def __iter__(self) -> Iterator[str | list[tuple[Any, dict[str, Any]]]]:
        """Yield each chunk's text, or else its iterations, whose text must go to `record`."""
        # In the first iteration, the item before is the last one, which changes with each turn.
        yield self._list_iterations(0, 1)
        digests = list(map(_digest_item, self._items))
        for start in range(1, len(self._items), CHUNK_ITEMS):
            end = min(start + CHUNK_ITEMS, len(self._items))
            state = self._encode_state()
            nearby = digests[start - 1 : end + 1]
            inputs = state and all(nearby) and _encode([start, end, nearby, state])
            key = hashlib.sha256(self._digest + inputs).digest() if inputs else None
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
        state = self._encode_state() if self._missed_key else None
        if self._missed_key and state:
            chunk = RenderedChunk(text, list(map(dict, self._namespaces)))
            self._store.put(self._missed_key, chunk, text.__sizeof__() + len(state))
        return text

    def _encode_state(self) -> bytes | None:
        """Encode the namespaces, until they grow so large that they must hold the history."""
        if self._has_large_state:
            return None
        states = list(map(_encode_variables, self._namespaces))
        encoded = None if None in states else _encode(states)
        self._has_large_state = len(encoded or b"") > _MAX_STATE_BYTES
        return encoded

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


def _digest_item(item: object) -> bytes | None:
    return derive("digest", _compute_digest, item)


def _compute_digest(item: object) -> bytes | None:
    encoded = _encode(item)
    return encoded and hashlib.sha256(encoded).digest()


def _encode_variables(variables: dict[str, Any]) -> bytes | None:
    """Encode values that a template may have built. msgpack alone takes a tuple for a list."""
    encoded = _encode(variables)
    spellings = encoded and [repr(value) for value in variables.values() if type(value) is not str]
    return encoded and _encode([encoded, spellings])


def _encode_constant(value: object) -> msgspec.msgpack.Ext:
    """Identify a value that is not data. Any other could have a state, or read the clock."""
    if type(value) is Undefined:
        return msgspec.msgpack.Ext(0, b"")
    return msgspec.msgpack.Ext(1, bytes([_PURE_FUNCTIONS.index(value)]))


def _encode(value: object) -> bytes | None:
    """Return bytes that identify plain data, or None for anything else."""
    try:
        return msgspec.msgpack.encode(value, enc_hook=_encode_constant)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None
