"""Reads a trace in Mooncake's format: JSON lines, with each prompt as the ids of its blocks."""

import codecs
from collections.abc import Sequence
from itertools import chain, count, repeat
from pathlib import Path
from typing import Annotated

import msgspec

from dyn_cli.core.errors import ConfigError

_Length = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Arrival(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
    """In milliseconds."""
    input_length: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    output_length: _Length
    hash_ids: list[int]

    @property
    def max_tokens(self) -> int:
        return max(self.output_length, 1)

    def fits(self, context_length: int) -> bool:
        return self.input_length + self.max_tokens <= context_length


class Trace(msgspec.Struct, frozen=True):
    arrivals: Sequence[Arrival]
    """In order of time. An id stands for a block together with all before it, and counts from 1."""
    block_size: int

    def token_ids(self, arrival: Arrival) -> list[int]:
        tokens = list(chain.from_iterable(repeat(n, self.block_size) for n in arrival.hash_ids))
        del tokens[arrival.input_length :]
        return tokens

    def ceiling(self, engine_block_size: int, context_length: int) -> float:
        """The share of the served prompts' tokens that one cache without limit would hit."""
        stored_to: dict[int, int] = {}  # for each id, how far a prompt has reached into its block
        hits = total = 0
        for arrival in self.arrivals:
            if arrival.fits(context_length):
                length, known = arrival.input_length, 0
                for end, n in zip(count(self.block_size, self.block_size), arrival.hash_ids):
                    known = max(known, stored := stored_to.get(n, 0))
                    stored_to[n] = max(stored, min(end, length))
                hits += min(known, length - 1) // engine_block_size * engine_block_size
                total += length
        return hits / (total or 1)


def read_trace(path: Path, block_size: int, limit: int | None = None) -> Trace:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read the trace {path}: {error.strerror}.") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    lines = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
    arrivals = [_arrival(line, f"{path}:{n}", block_size) for n, line in lines if line.strip()]
    if not arrivals:
        raise ConfigError(f"{path} has no requests.")
    arrivals.sort(key=lambda arrival: arrival.timestamp)
    return Trace(_renumbered(arrivals[:limit], block_size), block_size)


def _arrival(line: bytes, where: str, block_size: int) -> Arrival:
    try:
        arrival = msgspec.json.decode(line, type=Arrival, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(
            f"{where}: {str(error).replace('`', '')}. A line looks like "
            '{"timestamp": 0, "input_length": 600, "output_length": 50, "hash_ids": [0, 1]}.'
        ) from error
    blocks, needed = len(arrival.hash_ids), -(-arrival.input_length // block_size)
    if blocks not in (needed, arrival.input_length // block_size):
        raise ConfigError(
            f"{where}: {arrival.input_length} tokens are {needed} blocks of {block_size}, and "
            f"there are {blocks} hash_ids. Set --trace-block-size to the trace's own."
        )
    return arrival


def _renumbered(arrivals: Sequence[Arrival], block_size: int) -> list[Arrival]:
    numbers: dict[tuple[int, object], int] = {}
    renumbered = []
    for arrival in arrivals:
        ids = [0]
        # Some traces give a partial last block no id. It then matches nothing.
        unnamed = [object()] * (len(arrival.hash_ids) * block_size < arrival.input_length)
        for given in (*arrival.hash_ids, *unnamed):
            ids.append(numbers.setdefault((ids[-1], given), len(numbers) + 1))
        renumbered.append(msgspec.structs.replace(arrival, hash_ids=ids[1:]))
    return renumbered
