"""Chooses the worker that gives up its GPUs for a model that needs them."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

Worker = TypeVar("Worker")

_MIN_TURN_S = 1


class EvictionCandidate(NamedTuple, Generic[Worker]):
    """A worker on a GPU that is needed, in a pool that is above its minimum."""

    worker: Worker
    idle_s: float
    """How long its model has had no request, or 0 if it has one."""
    is_last: bool
    served_s: float | None
    """How long it has served, or None while it starts."""
    startup_s: float


def choose_victim(
    candidates: Sequence[EvictionCandidate[Worker]], *, is_starved: bool
) -> Worker | None:
    """Return the worker to stop, or None to wait. `is_starved` means that the taker has no worker.

    The model that has been idle longest goes first. A starved model may then take a busy pool's
    extra workers, and finally its last one. That one keeps its GPUs for as long as it took to
    start, so that loading takes at most half of the time while two models take turns.
    """
    idle = [each for each in candidates if each.idle_s]
    if not is_starved:  # A pause between two requests is no reason to unload a model.
        idle = [each for each in idle if each.idle_s >= max(each.startup_s, _MIN_TURN_S)]
    if idle:
        return max(idle, key=lambda each: (each.idle_s, -(each.served_s or 0))).worker
    if not is_starved:
        return None
    extra = [each for each in candidates if not each.is_last]
    if extra:
        return min(extra, key=lambda each: each.served_s or 0).worker
    done = [each for each in candidates if (each.served_s or 0) >= max(each.startup_s, _MIN_TURN_S)]
    return max(done, key=lambda each: each.served_s or 0).worker if done else None
