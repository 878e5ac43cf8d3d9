"""The deltas that wait for the end of a response that is not streamed, in a compact form."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import Delta, Logprob, join_deltas
from dyn_cli.frontend.memory_budget import MemoryReservation
from dyn_cli.ipc.link import OutputLogprobs

MAX_LOGPROBS_PER_RESPONSE = 2**19
_BYTES_PER_LOGPROB = 200  # at the peak, while the response is encoded
_DELTAS_PER_MERGE = 64  # for each choice


class ChoiceDelta(Struct, gc=False):
    """A delta with the index of its choice, and with its logprobs if the client asked for them."""

    choice: int
    delta: Delta
    logprobs: OutputLogprobs | None


def group_by_choice(deltas: Iterable[ChoiceDelta], num_choices: int) -> list[list[ChoiceDelta]]:
    groups: list[list[ChoiceDelta]] = [[] for _ in range(num_choices)]
    for part in deltas:
        groups[part.choice].append(part)
    return groups


class HeldOutput:
    """One response's deltas. Each choice's are in order, but a long run of text becomes one."""

    def __init__(self, num_choices: int, memory: MemoryReservation, logprobs_param: str) -> None:
        self.num_logprobs = 0
        self._num_choices = num_choices
        self._memory = memory
        self._logprobs_param = logprobs_param
        self._merged: list[ChoiceDelta] = []
        self._recent: list[ChoiceDelta] = []
        self._token_bytes: dict[int, bytes] = {}
        self._token_ids: dict[int, int] = {}
        """One object for each token id, since a new one for each use would take 28 bytes."""

    def add(self, part: ChoiceDelta) -> None:
        """Keep a delta, or raise a `RequestError` if its logprobs are too many."""
        if part.logprobs:
            self.count_logprobs(part.logprobs)
            self._token_bytes.update(part.logprobs.token_bytes)
            tokens, prompt = _pack(part.logprobs.tokens), _pack(part.logprobs.prompt)
            part.logprobs = OutputLogprobs(tokens, prompt, self._token_bytes)
        self._recent.append(part)
        if len(self._recent) >= _DELTAS_PER_MERGE * self._num_choices:
            for parts in group_by_choice(self._recent, self._num_choices):
                self._merged += _merge_runs(parts, self._token_ids)
            self._recent = []

    def count_logprobs(self, logprobs: OutputLogprobs) -> None:
        """Count logprobs that stay in memory until the response ends, or raise a `RequestError`."""
        count = sum(1 + len(entry.top) for entry in chain(logprobs.tokens, logprobs.prompt))
        self.num_logprobs += count
        if self.num_logprobs > MAX_LOGPROBS_PER_RESPONSE:
            raise InvalidRequest(
                f"The response has grown to over {MAX_LOGPROBS_PER_RESPONSE} logprobs. Ask for "
                "fewer top logprobs or fewer tokens, or split the request.",
                self._logprobs_param,
            )
        self._memory.grow(count * _BYTES_PER_LOGPROB)

    def take(self) -> list[ChoiceDelta]:
        """Remove and return all deltas."""
        parts, self._merged, self._recent = self._merged + self._recent, [], []
        return parts

    def discard(self, choice: int) -> None:
        self._merged = [part for part in self.take() if part.choice != choice]


def _merge_runs(parts: list[ChoiceDelta], token_ids: dict[int, int]) -> Iterator[ChoiceDelta]:
    """Join neighbours that have only content, or only reasoning."""

    def classify(part: ChoiceDelta) -> str | None:
        delta = part.delta
        if part.logprobs or delta.tool_calls or delta.finish or (delta.reasoning and delta.content):
            return None
        return "reasoning" if delta.reasoning else "content"

    for kind, run in groupby(parts, classify):
        if kind is None:
            yield from run
        else:
            delta = join_deltas([part.delta for part in run])
            delta.token_ids = list(map(token_ids.setdefault, delta.token_ids, delta.token_ids))
            yield ChoiceDelta(parts[0].choice, delta, None)


class _PackedTopLogprobs:
    """The pairs of `Logprob.top` in one array, which takes an eighth of a list's memory."""

    __slots__ = ("_values",)

    def __init__(self, top: Iterable[tuple[int, float]]) -> None:
        self._values = array("d", chain.from_iterable(top))

    def __len__(self) -> int:
        return len(self._values) // 2

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(map(int, self._values[::2]), self._values[1::2], strict=True)


def _pack(entries: list[Logprob]) -> list[Logprob]:
    return [
        replace(entry, top=cast(list[tuple[int, float]], _PackedTopLogprobs(entry.top)))
        for entry in entries
    ]
