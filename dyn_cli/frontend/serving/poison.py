"""Detects poison requests, which crash the engine, without blaming the requests beside them.

All requests on a worker lose it together, and most crashes have nothing to do with any of them. So
a crash counts against a request only if it repeats: it comes before the request has made any
progress, or after as many outputs as the last one did. Such a request is a suspect. The next worker
starts suspects in small groups (see `worker/isolation.py`), and only one that was started alone can
be blamed.
"""

import hashlib
import math
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
from cachetools import TTLCache

from dyn_cli.core.errors import EngineError
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.frontend.serving.request import PreparedSequence
from dyn_cli.ipc.link import IsolationState

CrashVerdict = Literal["retry", "out_of_attempts", "poison"]

_REMEMBER_S = 600
_MAX_REMEMBERED = 1024
_MIN_TRIES = 3  # with fewer, a single crash would make a suspect of every request that it hit
_MAX_CRASHES_PER_TRY = 4  # this ends a request that crashes engines at a new point each time
_SAME_OUTAGE_S = 2  # when several workers die together, a request may be on each of them in turn
_AT_ONCE_S = 1
_DURATION_TOLERANCE = 0.1
_LOST_OUTPUTS = 1  # an engine that crashes may or may not have delivered its last step


@dataclass(slots=True)
class CrashHistory:
    """The worker crashes that one sequence has been through."""

    total: int = 0
    counted_at: float = -math.inf
    """The time of the last crash that `total` counts."""
    in_a_row: int = 0
    """The number of consecutive crashes at the same point."""
    while_suspect: int = 0
    """How many of those came at the very same point, when it was already a suspect."""
    last_worker: WorkerClient | None = None
    last_outputs: int = 0
    last_duration_s: float = 0
    """The worker, the outputs and the duration of the attempt that crashed last."""


class CrashedAttempt(NamedTuple):
    """How far a sequence had come on the worker that crashed."""

    worker: WorkerClient
    num_outputs: int
    duration_s: float
    isolation: IsolationState


class PoisonRequestDetector:
    """Decides which of one model's sequences are retried after a crash, and which are suspects."""

    def __init__(self, max_tries: int) -> None:
        self._max_tries = max_tries
        self._known_poison: TTLCache[bytes, None] = TTLCache(_MAX_REMEMBERED, _REMEMBER_S)

    def admit(self, sequence: PreparedSequence) -> CrashHistory:
        """Return the history that a new sequence starts with, or reject a known poison request."""
        if self._known_poison and _hash_request(sequence) in self._known_poison:
            raise EngineError(
                "An identical request has just crashed several workers, so this one is rejected "
                f"for {_REMEMBER_S // 60} minutes. See the server's log."
            )
        return CrashHistory()

    def forget_poison(self) -> None:
        """Accept the known poison requests again, because their weights or adapter have changed."""
        self._known_poison.clear()

    def is_suspect(self, history: CrashHistory) -> bool:
        return history.in_a_row >= max(_MIN_TRIES, self._max_tries) - 1

    def record_crash(
        self, history: CrashHistory, sequence: PreparedSequence, attempt: CrashedAttempt
    ) -> CrashVerdict:
        """Record that the worker crashed during an attempt, and decide what follows."""
        now = time.monotonic()
        if now - history.counted_at >= _SAME_OUTAGE_S or self._max_tries < _MIN_TRIES:
            history.total, history.counted_at = history.total + 1, now
        if attempt.isolation == "waiting":  # the engine has crashed without it, which clears it
            history.in_a_row = history.while_suspect = 0
        elif _count_crash(history, attempt, is_suspect=self.is_suspect(history)):
            self._known_poison[_hash_request(sequence)] = None
            return "poison"
        max_crashes = self._max_tries
        if max_crashes >= _MIN_TRIES:
            max_crashes *= _MAX_CRASHES_PER_TRY
        return "retry" if history.total < max_crashes else "out_of_attempts"


def _count_crash(history: CrashHistory, attempt: CrashedAttempt, *, is_suspect: bool) -> bool:
    """Add a crash to `history`, and return whether the sequence is now known to be its cause."""
    worker, num_outputs, duration_s, isolation = attempt
    is_repeat = not num_outputs or abs(num_outputs - history.last_outputs) <= _LOST_OUTPUTS
    if num_outputs:  # other sequences have started by now, and equal counts can be chance
        is_same_point, needed = num_outputs == history.last_outputs, 3
    elif duration_s < _AT_ONCE_S:
        is_same_point, needed = history.last_outputs <= _LOST_OUTPUTS, 2
    else:  # in a long prefill, only the time shows how far the sequence had come
        tolerance = _DURATION_TOLERANCE
        is_same_point = math.isclose(duration_s, history.last_duration_s, rel_tol=tolerance)
        needed = 1
    # How this crash ended the process is not known yet, but how the one before did is.
    if history.last_worker and history.last_worker.was_killed:
        needed += 1
    history.last_worker = worker
    is_evidence = is_same_point and is_suspect
    history.in_a_row = history.in_a_row + 1 if is_repeat else 1
    history.while_suspect = history.while_suspect + is_evidence if is_repeat else 0
    history.last_outputs, history.last_duration_s = num_outputs, duration_s
    return is_evidence and isolation == "isolated" and history.while_suspect >= needed


def _hash_request(sequence: PreparedSequence) -> bytes:
    """Hash the parts of a request that decide what the engine computes."""
    request, prompt = sequence.request, sequence.prompt_ids.tobytes()
    inputs = prompt, request.sampling, request.structured_outputs, request.adapter
    rest = request.cache_salt, request.backend_options, [item.digest for item in request.media]
    return hashlib.blake2b(msgspec.msgpack.encode((inputs, rest)), digest_size=16).digest()
