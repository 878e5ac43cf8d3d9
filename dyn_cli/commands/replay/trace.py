"""Reads a request trace in Mooncake's format.

Each line is a JSON object for one request. The trace holds no text: a prompt is a list of hash ids,
one for each block of tokens, and prompts share a prefix as far as they share ids.
"""

import codecs
from collections.abc import Sequence
from itertools import chain, count, repeat
from pathlib import Path
from typing import Annotated

import msgspec

from dyn_cli.core.errors import ConfigError


class TraceRequest(msgspec.Struct, frozen=True):
    """One line of a trace. Lengths are in tokens."""

    timestamp: Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
    """The arrival time in milliseconds."""
    input_length: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    output_length: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    hash_ids: list[int]

    @property
    def max_tokens(self) -> int:
        """The output length, raised to the one token that every request generates."""
        return max(self.output_length, 1)

    def fits_in(self, context_length: int) -> bool:
        return self.input_length + self.max_tokens <= context_length


class RequestTrace(msgspec.Struct, frozen=True):
    """The requests of a trace, in order of arrival.

    Hash ids are renumbered from 1, so that each id identifies a block and all the blocks before it.
    """

    requests: Sequence[TraceRequest]
    block_size: int
    """The number of tokens that a hash id stands for."""

    def build_token_ids(self, request: TraceRequest) -> list[int]:
        """Return a prompt for the request, in which each block repeats its hash id as a token."""
        token_ids = list(chain.from_iterable(repeat(n, self.block_size) for n in request.hash_ids))
        del token_ids[request.input_length :]
        return token_ids

    def compute_hit_rate_ceiling(self, engine_block_size: int, context_length: int) -> float:
        """Return the cache hit rate, over prompt tokens, of a single cache of unlimited size."""
        # For each hash id, the length of the longest prefix seen so far that ends in its block.
        cached_lengths: dict[int, int] = {}
        hit_tokens = prompt_tokens = 0
        for request in self.requests:
            if not request.fits_in(context_length):
                continue
            length, longest_match = request.input_length, 0
            for end, hash_id in zip(count(self.block_size, self.block_size), request.hash_ids):
                cached_length = cached_lengths.get(hash_id, 0)
                longest_match = max(longest_match, cached_length)
                cached_lengths[hash_id] = max(cached_length, min(end, length))
            # An engine reuses only whole blocks, and always computes the prompt's last token.
            hit_tokens += min(longest_match, length - 1) // engine_block_size * engine_block_size
            prompt_tokens += length
        return hit_tokens / (prompt_tokens or 1)


def read_trace(path: Path, block_size: int, limit: int | None = None) -> RequestTrace:
    """Read a trace whose lines may be in any order, and keep its earliest `limit` requests."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read the trace {path}: {error.strerror}.") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    requests = [
        _parse_line(line, f"{path}:{number}", block_size)
        for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
        if line.strip()
    ]
    if not requests:
        raise ConfigError(f"The trace {path} has no requests.")
    requests.sort(key=lambda request: request.timestamp)
    return RequestTrace(_renumber_hash_ids(requests[:limit], block_size), block_size)


def _parse_line(line: bytes, origin: str, block_size: int) -> TraceRequest:
    try:
        request = msgspec.json.decode(line, type=TraceRequest, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(
            f"{origin}: {str(error).replace('`', '')}. A line must look like "
            '{"timestamp": 0, "input_length": 600, "output_length": 50, "hash_ids": [0, 1]}.'
        ) from error
    full_blocks, remainder = divmod(request.input_length, block_size)
    blocks = full_blocks + 1 if remainder else full_blocks
    if len(request.hash_ids) not in (blocks, full_blocks):
        raise ConfigError(
            f"{origin}: {request.input_length} tokens are {blocks} blocks of {block_size}, but "
            f"there are {len(request.hash_ids)} hash_ids. Set --trace-block-size to the block size "
            "that the trace was recorded with."
        )
    return request


def _renumber_hash_ids(requests: Sequence[TraceRequest], block_size: int) -> list[TraceRequest]:
    """Return the requests with ids that are equal only where the whole prefix is equal."""
    new_ids: dict[tuple[int, object], int] = {}
    renumbered = []
    for request in requests:
        old_ids: list[object] = list(request.hash_ids)
        if len(old_ids) * block_size < request.input_length:
            old_ids.append(object())  # some traces give a partial last block no id
        hash_ids, parent_id = [], 0
        for old_id in old_ids:
            parent_id = new_ids.setdefault((parent_id, old_id), len(new_ids) + 1)
            hash_ids.append(parent_id)
        renumbered.append(msgspec.structs.replace(request, hash_ids=hash_ids))
    return renumbered
