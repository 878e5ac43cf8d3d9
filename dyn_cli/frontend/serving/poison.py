"""Detects poison requests, which crash the engine, without blaming the requests beside them.

All requests on a worker lose it together, so they would all use up `--dyn-max-tries` together.
Instead, requests start their last attempt one at a time. Each is watched for up to 64 outputs
before the next one starts, and a crash during this isolation is blamed on the isolated request.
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

CrashVerdict = Literal["retry", "out_of_attempts", "poison"]

_MIN_ISOLATION_OUTPUTS = 4  # the prefill and a few decode steps
_MAX_ISOLATION_OUTPUTS = 64  # kept short, because every other suspect waits meanwhile
_REMEMBER_S = 600
_MIN_ATTEMPTS = 3  # with fewer, a single crash would isolate every request that it hit


@dataclass(slots=True, eq=False)
class CrashHistory:
    """The worker crashes that one sequence has been through."""

    crashes: int = 0
    isolation_outputs: int = _MIN_ISOLATION_OUTPUTS
    """The number of outputs after which an isolated attempt is considered harmless."""
    was_excused: bool = False
    """Whether a crash was blamed on another request, and so not counted for this one."""


@dataclass(frozen=True, slots=True)
class _ExhaustedRequest:
    """A request that ran out of attempts, remembered because its client is likely to retry it."""

    expires_at: float
    is_poison: bool
    total_outputs: int


class PoisonRequestDetector:
    """Decides which of one model's sequences are retried after a crash, and which are isolated."""

    def __init__(self, max_attempts: int, on_isolation_ended: Callable[[], None]) -> None:
        self._max_attempts = max_attempts
        self._on_isolation_ended = on_isolation_ended
        self._isolated: CrashHistory | None = None
        self._isolated_on_worker: str | None = None
        self._exhausted: dict[bytes, _ExhaustedRequest] = {}

    def admit(self, request: Request) -> CrashHistory:
        """Return the history that a new sequence starts with, or reject a known poison request.

        A request that recently ran out of attempts gets one more, and stays isolated until it has
        passed the point of its last crash.
        """
        exhausted = self._find_exhausted(request) if self._exhausted else None
        if exhausted is None:
            return CrashHistory()
        if exhausted.is_poison:
            raise EngineError(
                "An identical request has just crashed several workers, so this one is rejected "
                f"for {_REMEMBER_S // 60} minutes. See the server's log."
            )
        isolation_outputs = exhausted.total_outputs + _MIN_ISOLATION_OUTPUTS
        return CrashHistory(self._max_attempts - 1, isolation_outputs)

    def must_wait(self, history: CrashHistory) -> bool:
        """Return whether the sequence is a suspect, while another suspect is isolated."""
        return self._isolated is not None and self._is_suspect(history)

    def isolate_if_suspect(self, history: CrashHistory, worker_id: str) -> None:
        """Record that the sequence has started an attempt on this worker."""
        if self._is_suspect(history):
            self._isolated, self._isolated_on_worker = history, worker_id

    def end_isolation(self, history: CrashHistory) -> None:
        """Let the next suspect start, if this sequence is the isolated one."""
        if self._isolated is history:
            # Deferred, so that `record_crash` still sees who was isolated when it is called for
            # the other sequences of a crashed worker.
            asyncio.get_running_loop().call_soon(self._clear_isolation, history)

    def record_crash(
        self,
        history: CrashHistory,
        request: Request,
        worker_id: str,
        attempt_outputs: int,
        total_outputs: int,
    ) -> CrashVerdict:
        """Record that a sequence's worker has crashed, and decide what happens to the sequence."""
        is_poison = self._isolated is history
        is_bystander = self._isolated_on_worker == worker_id and not is_poison
        # A sequence is excused only once, so that its number of attempts stays bounded.
        if is_bystander and not history.was_excused:
            history.was_excused = True
            return "retry"
        history.crashes += 1
        history.isolation_outputs = min(
            2 * attempt_outputs + _MIN_ISOLATION_OUTPUTS, _MAX_ISOLATION_OUTPUTS
        )
        if history.crashes < self._max_attempts:
            return "retry"
        if self._max_attempts >= _MIN_ATTEMPTS:
            exhausted = _ExhaustedRequest(time.monotonic() + _REMEMBER_S, is_poison, total_outputs)
            self._exhausted[_hash_request(request)] = exhausted
        return "poison" if is_poison else "out_of_attempts"

    def _is_suspect(self, history: CrashHistory) -> bool:
        return history.crashes >= max(_MIN_ATTEMPTS, self._max_attempts) - 1

    def _clear_isolation(self, history: CrashHistory) -> None:
        if self._isolated is history:
            self._isolated = self._isolated_on_worker = None
            self._on_isolation_ended()

    def _find_exhausted(self, request: Request) -> _ExhaustedRequest | None:
        now = time.monotonic()
        self._exhausted = {key: e for key, e in self._exhausted.items() if e.expires_at > now}
        return self._exhausted.get(_hash_request(request))


def _hash_request(request: Request) -> bytes:
    """Hash the parts of a request that decide what the engine computes."""
    inputs = request.token_ids, request.sampling, request.structured_outputs, request.adapter
    rest = request.cache_salt, request.backend_options
    return hashlib.blake2b(msgspec.msgpack.encode((inputs, rest)), digest_size=16).digest()
