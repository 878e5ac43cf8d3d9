"""The in-memory store of the Responses API.

The launcher holds the store, so that all frontends share it and it outlives each of them.

Every turn of a conversation repeats the turns before it. The store therefore keeps items in a
prefix tree, in which a response refers to the last item of its conversation. A conversation then
takes linear memory, whether its client sends `previous_response_id` or the whole history.
"""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from dyn_cli.core.errors import LinkError
from dyn_cli.core.tasks import TaskSet
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.response_store import (
    DeleteResponse,
    LoadResponse,
    ResponseKey,
    SaveResponse,
    StoredResponse,
    StoreReply,
    StoreRequest,
)
from dyn_cli.ipc.unix_server import serve_unix_socket

_OVERHEAD_BYTES = 400  # about what Python adds to the text of one item or one response
_EXPIRY_INTERVAL_S = 10


@dataclass(slots=True, eq=False)
class _ItemNode:
    """An item that follows the items on its path from the root."""

    item: bytes = b""
    parent: "_ItemNode | None" = None
    children: dict[bytes, "_ItemNode"] = field(default_factory=dict)
    num_responses: int = 0
    """The number of responses whose conversation ends here."""


class _Entry(NamedTuple):
    """A response, with its conversation as a node of the tree."""

    body: bytes
    last_item: _ItemNode
    num_input_items: int
    expires_at: float


class ResponseStore:
    """Keeps responses for `ttl_s` seconds, and evicts the oldest to stay within `max_bytes`."""

    def __init__(
        self, max_bytes: int, ttl_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._ttl_s = ttl_s
        self._clock = clock
        self._entries: OrderedDict[ResponseKey, _Entry] = OrderedDict()
        # API keys share no items, or the speed of a save could reveal another key's conversation.
        self._roots: defaultdict[int, _ItemNode] = defaultdict(_ItemNode)

    def save(self, key: ResponseKey, response: StoredResponse) -> bool:
        """Store a response under a new key, unless it would not fit even in an empty store."""
        if response.size + _OVERHEAD_BYTES * (len(response.items) + 1) > self._max_bytes:
            return False
        node = self._roots[key.api_key_index]
        for item in response.items:
            if item not in node.children:
                node.children[item] = _ItemNode(item, node)
                self.num_bytes += len(item) + _OVERHEAD_BYTES
            node = node.children[item]
        node.num_responses += 1
        expires_at = self._clock() + self._ttl_s
        self._entries[key] = _Entry(response.body, node, response.num_input_items, expires_at)
        self.num_bytes += len(response.body) + _OVERHEAD_BYTES
        while self.num_bytes > self._max_bytes:
            self._remove(next(iter(self._entries)))
        return True

    def load(self, key: ResponseKey, *, with_items: bool) -> StoredResponse | None:
        self.remove_expired()
        entry = self._entries.get(key)
        if entry is None:
            return None
        items, node = [], entry.last_item
        while with_items and node.parent:
            items.append(node.item)
            node = node.parent
        return StoredResponse(entry.body, items[::-1], entry.num_input_items)

    def delete(self, key: ResponseKey) -> bool:
        """Remove a response, and return whether it existed. Later turns keep their history."""
        self.remove_expired()
        if key not in self._entries:
            return False
        self._remove(key)
        return True

    def remove_expired(self) -> None:
        now = self._clock()
        while self._entries:
            key, oldest = next(iter(self._entries.items()))
            if oldest.expires_at > now:
                break
            self._remove(key)

    def _remove(self, key: ResponseKey) -> None:
        entry = self._entries.pop(key)
        self.num_bytes -= len(entry.body) + _OVERHEAD_BYTES
        node = entry.last_item
        node.num_responses -= 1
        while node.parent and not (node.children or node.num_responses):
            del node.parent.children[node.item]
            self.num_bytes -= len(node.item) + _OVERHEAD_BYTES
            node = node.parent


async def serve_response_store(store: ResponseStore, address: str) -> NoReturn:
    """Answer the frontends that connect to the Unix socket at `address`."""

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.start(_serve_connection(store, MessageChannel(reader, writer, StoreRequest)))

    async with TaskSet(logs_errors=True) as tasks, serve_unix_socket(address, accept):
        while True:  # an idle server must forget conversations too
            await asyncio.sleep(_EXPIRY_INTERVAL_S)
            store.remove_expired()


async def _serve_connection(
    store: ResponseStore, connection: MessageChannel[StoreRequest, StoreReply]
) -> None:
    try:
        with suppress(LinkError):  # the frontend has exited
            while True:
                connection.send(_answer(store, await connection.receive()))
    finally:
        await connection.close()


def _answer(store: ResponseStore, request: StoreRequest) -> StoreReply:
    match request:
        case SaveResponse(key, response):
            return StoreReply(store.save(key, response))
        case LoadResponse(key, with_items):
            found = store.load(key, with_items=with_items)
            return StoreReply(found is not None, found)
        case DeleteResponse(key):
            return StoreReply(store.delete(key))
