"""Tells a request that kills engines from those that merely ran beside it.

All of them lose their worker together, and would use up their tries together. So requests begin
their last try one at a time, and a death during that probation is the one request's doing.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import Request

Verdict = Literal["goes on", "out of tries", "guilty"]

_SPARE_OUTPUTS = 4  # the prefill and a few steps
_MOST_OUTPUTS = 64  # every other suspect waits meanwhile
_MEMORY_S = 600
_LEAST_TRIES = 3  # with fewer, every crash would put all of its victims on probation


@dataclass(slots=True, eq=False)
class Record:
    """What one answer has been through."""

    deaths: int = 0
    probation_outputs: int = _SPARE_OUTPUTS
    was_excused: bool = False


@dataclass(frozen=True, slots=True)
class _File:
    """On a request that ran out of tries, since its client will send it again."""

    expires_at: float
    is_guilty: bool
    outputs: int


class PoisonRequestDetector:
    def __init__(self, max_tries: int, on_vacancy: Callable[[], None]) -> None:
        self._max_tries = max_tries
        self._on_vacancy = on_vacancy
        self._on_probation: Record | None = None
        self._probation_worker: str | None = None
        self._files: dict[bytes, _File] = {}

    def admit(self, request: Request) -> Record:
        """One that has just run out of tries gets one more, unless it was found guilty."""
        if self._files:
            now = time.monotonic()
            self._files = {key: file for key, file in self._files.items() if file.expires_at > now}
        if not (self._files and (file := self._files.get(_digest(request)))):
            return Record()
        if file.is_guilty:
            raise EngineError(
                "The same request has just killed several workers, so it is refused for "
                f"{_MEMORY_S // 60} minutes. The server's log has more."
            )
        return Record(self._max_tries - 1, file.outputs + _SPARE_OUTPUTS)

    def must_wait(self, record: Record) -> bool:
        return self._on_probation is not None and self._is_suspect(record)

    def _is_suspect(self, record: Record) -> bool:
        return record.deaths >= max(_LEAST_TRIES, self._max_tries) - 1

    def note_start(self, record: Record, worker: str) -> None:
        if self._is_suspect(record):
            self._on_probation, self._probation_worker = record, worker

    def release(self, record: Record) -> None:
        """A moment later, so that the others on a lost worker still find whose fault it was."""

        def call_the_next() -> None:
            if self._on_probation is record:
                self._on_probation = self._probation_worker = None
                self._on_vacancy()

        if self._on_probation is record:
            asyncio.get_running_loop().call_soon(call_the_next)

    def judge(
        self, record: Record, request: Request, worker: str, outputs: int, total_outputs: int
    ) -> Verdict:
        """`worker` has died under it, after `outputs` of its `total_outputs`."""
        is_guilty = self._on_probation is record
        # Only once, so that every request's tries stay bounded.
        if self._probation_worker == worker and not (is_guilty or record.was_excused):
            record.was_excused = True
            return "goes on"
        record.deaths += 1
        record.probation_outputs = min(2 * outputs + _SPARE_OUTPUTS, _MOST_OUTPUTS)
        if record.deaths < self._max_tries:
            return "goes on"
        if self._max_tries >= _LEAST_TRIES:
            expires_at = time.monotonic() + _MEMORY_S
            self._files[_digest(request)] = _File(expires_at, is_guilty, total_outputs)
        return "guilty" if is_guilty else "out of tries"


def _digest(request: Request) -> bytes:
    inputs = request.token_ids, request.sampling, request.structured_outputs, request.adapter
    rest = request.cache_salt, request.backend_options
    return hashlib.blake2b(msgspec.msgpack.encode((inputs, rest)), digest_size=16).digest()
