"""One rank's prefix cache, and its events."""

import json
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count, takewhile

_HOST_BYTES_PER_TOKEN = 1024


@dataclass
class _Block:
    parent: tuple
    """The parent block's hash, or None for a first block, paired with the cache salt."""
    tokens: list
    level: int = 0


class Cache:
    def __init__(self, config, gpu_blocks, windows, dp_rank, queue):
        self._config = config
        self._size = config.tokens_per_block
        self._gpu_blocks = gpu_blocks
        self._host_blocks = (config.host_cache_size or 0) // _HOST_BYTES_PER_TOKEN // self._size
        self._windows = sorted(windows)
        self._rank = {} if dp_rank is None else {"attention_dp_rank": dp_rank}
        self._queue = queue
        self._event_ids = count()
        self._blocks = OrderedDict()  # the least recently used first, and children before parents
        self._children = defaultdict(set)
        self._emit("created", num_blocks_per_cache_level=[gpu_blocks, self._host_blocks])

    def match(self, prompt, salt):
        """Return the number of cached tokens, which never includes the prompt's last token."""
        wanted, parent, matched = prompt[:-1], None, 0
        while children := self._children.get((parent, salt)):
            rest = wanted[matched : matched + self._size]
            shared, parent = max(
                (_count_common_prefix(self._blocks[h].tokens, rest), h) for h in children
            )
            if shared < self._size:
                return matched + shared * self._config.enable_partial_reuse
            matched += shared
        return matched

    def store(self, token_ids, salt):
        """Cache the tokens in blocks, the last of which may be partial."""
        if not self._config.enable_block_reuse:
            return
        chain, new = [], []
        for start in range(0, len(token_ids), self._size):
            parent, tokens = chain[-1] if chain else None, token_ids[start : start + self._size]
            digest = blake2b(repr((parent, salt, tokens)).encode(), digest_size=8).digest()
            chain.append(block_hash := int.from_bytes(digest))
            if block_hash in self._blocks:
                self._move(block_hash, 0)
            else:
                self._blocks[block_hash] = _Block((parent, salt), tokens)
                self._children[parent, salt].add(block_hash)
                new.append(block_hash)
        for block_hash in reversed(chain):
            self._blocks.move_to_end(block_hash)
        if new:
            blocks = [self._describe(block_hash, salt) for block_hash in new]
            self._emit("stored", parent_hash=self._blocks[new[0]].parent[0], blocks=blocks)
            # Layers with a short window drop blocks that the other layers keep.
            self._emit("removed", self._windows[:-1], block_hashes=new)
        self._evict()

    def _evict(self):
        gone = list(self._blocks)[: -self._gpu_blocks - self._host_blocks]
        for block_hash in gone:
            self._children[self._blocks.pop(block_hash).parent].remove(block_hash)
        if gone:
            self._emit("removed", block_hashes=gone)
        for block_hash in list(self._blocks)[: -self._gpu_blocks]:
            self._move(block_hash, 1)

    def _move(self, block_hash, level):
        if (block := self._blocks[block_hash]).level != level:
            change = {"type": "event_diff", "old_value": block.level, "new_value": level}
            self._emit("updated", block_hash=block_hash, cache_level=change, priority=None)
            block.level = level

    def _describe(self, block_hash, salt):
        token_ids = self._blocks[block_hash].tokens
        return {
            "type": "stored_block",
            "block_hash": block_hash,
            "tokens": [{"token_id": n, "token_extra_id": 0} for n in token_ids],
            "cache_level": 0,
            "priority": 35,
            "cache_salt": salt,
        }

    def _emit(self, kind, windows=None, **data):
        for window in self._windows if windows is None else windows:
            event = {"event_id": next(self._event_ids), "window_size": window, **self._rank}
            self._queue.append(json.dumps(event | {"data": {"type": kind, **data}}))


def _count_common_prefix(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
