"""Holds new sequences in the frontend while every rank is full, so that they are routed late.

A sequence in an engine's queue is bound to that engine. One that waits here can still go to a
worker that joins later, and can be overtaken by another API key's or a more urgent one.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from dyn_cli.core.request import Request
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.fair_queue import FairQueue
from dyn_cli.frontend.serving.request import RequestContext

_MAX_PREFILL_TOKENS = 2**15  # at least two steps' worth
_RECALL_AGAIN_S = 0.6
_RECHECK_INTERVAL_S = 0.1  # other frontends make room too, which only heartbeats show


class Holdable(Protocol):
    """The parts of a sequence that decide its place in the queue."""

    request: Request
    context: RequestContext


Work = TypeVar("Work", bound=Holdable)


class HoldingQueue(Generic[Work]):
    """One model's held sequences. Each is passed to `start` when a rank has room for it."""

    def __init__(self, model: ServedModel, start: Callable[[Work], None]) -> None:
        self._model = model
        self._start = start
        self._queue: FairQueue[Work] = FairQueue()
        self.discard = self._queue.discard
        self._next_check: asyncio.Handle | None = None
        self._ready_workers: set[str] = set()
        self._first_class: tuple[int, int] | None = None
        """The API key and priority of the first request."""
        self._max_prefill_tokens = math.inf

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Work]:
        return iter(self._queue)

    def add(self, work: Work) -> None:
        order = work.request.sampling.priority, work.context.arrived_at
        self._queue.add(work, work.context.api_key_index, order)
        self.check_for_room()

    def has_room(self, targets: list[RouteTarget]) -> bool:
        return self._model.router.has_room(targets, self._max_prefill_tokens)

    def check_for_room(self) -> None:
        """Start held sequences soon. Not at once, since the caller may be changing the workers."""
        if self._queue:
            if self._next_check:
                self._next_check.cancel()
            self._next_check = asyncio.get_running_loop().call_soon(self._start_while_room)

    def watch_for_competition(self, work: Work) -> None:
        """Keep the engines' prefill queues short, once requests differ in API key or priority.

        Until then the order of arrival is the right one, and routing early hits the cache more.
        """
        request_class = work.context.api_key_index, work.request.sampling.priority
        self._first_class = self._first_class or request_class
        if request_class != self._first_class and self._max_prefill_tokens == math.inf:
            self._max_prefill_tokens = _MAX_PREFILL_TOKENS
            self._recall_queued()

    def on_workers_changed(self) -> None:
        """Take sequences back from the engines' queues, if a worker has become ready."""
        ready = {worker.id for worker in self._model.roster.generating if worker.state == "ready"}
        has_new_worker, self._ready_workers = bool(ready - self._ready_workers), ready
        if has_new_worker and len(ready) > 1:  # A lone worker would only get the same ones again.
            self._recall_queued()
            # Again once the heartbeats are current, since several workers often join together.
            asyncio.get_running_loop().call_later(_RECALL_AGAIN_S, self._recall_queued)
        self.check_for_room()

    def _recall_queued(self) -> None:
        for worker in self._model.workers.values():
            worker.recall_queued()

    def _start_while_room(self) -> None:
        ranks = self._model.roster.ready_targets
        while self._queue and (not ranks or self.has_room(ranks)):
            self._start(self._queue.pop())
        if self._queue:
            loop = asyncio.get_running_loop()
            self._next_check = loop.call_later(_RECHECK_INTERVAL_S, self.check_for_room)
