"""The store behind `--dyn-token-cache-size`, for rendered chunks and tokenized segments.

Only the frontend may import this module: it needs cachetools, which a worker may not have.
"""

import threading
from operator import itemgetter
from typing import Any

from cachetools import LRUCache

_ENTRY_OVERHEAD_BYTES = 350  # The key, the value's header, and the cache's own bookkeeping.
# Caching a short message saves little. Charge it this much, to limit the number of entries.
_MIN_ENTRY_BYTES = 4096


class DigestCache:
    """A thread-safe LRU cache from the digest of some input to its result, limited by memory."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[bytes, tuple[Any, int]] = LRUCache(max_bytes, itemgetter(1))
        self._lock = threading.Lock()  # Even a lookup modifies an `LRUCache`.

    @property
    def size_bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: bytes) -> Any:
        """Return the key's value, or None."""
        try:
            with self._lock:
                return self._entries[key][0]  # `get` would cost two more Python calls.
        except KeyError:
            return None

    def put(self, key: bytes, value: object, num_bytes: int) -> None:
        size = max(_MIN_ENTRY_BYTES, _ENTRY_OVERHEAD_BYTES + num_bytes)
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = value, size
