"""Each rank's load, from the statistics that TensorRT-LLM keeps of every step."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dyn_cli.core.engine import RankLoad
from dyn_cli.core.request import Speculation

_RUNNING = ("numContextRequests", "numGenRequests")
_WAITING = ("numQueuedContextRequests", "numQueuedGenRequests", "numPausedRequests")
_SPECULATION = ("numRequestsWithDraftTokens", "numDraftTokens", "numAcceptedTokens")


class Loads:
    def __init__(self, ranks: int, *, has_statistics: bool) -> None:
        self._has_statistics = has_statistics
        self._open = [0] * ranks
        self._counts = [(0, 0)] * ranks
        self._speculation: Speculation | None = None

    @contextmanager
    def request(self, dp_rank: int) -> Iterator[None]:
        self._open[dp_rank] += 1
        try:
            yield
        finally:
            self._open[dp_rank] -= 1

    def record(self, steps: Iterable[Mapping[str, Any]]) -> None:
        """Takes the rows that are new since the last call."""
        latest = {}
        for step in steps:
            latest[step.get("attentionDpRank") or 0] = step
            # With several ranks, each one's row repeats the first rank's drafts.
            if len(self._open) == 1 and (drafts := step.get("specDecodingStats")):
                new = Speculation(*(drafts[name] for name in _SPECULATION))
                self._speculation = (self._speculation or Speculation()) + new
        for dp_rank, open_requests in enumerate(self._open):
            if dp_rank in latest:
                self._counts[dp_rank] = _counts(latest[dp_rank])
            elif not open_requests:  # an idle engine takes no step, so no row says that it is idle
                self._counts[dp_rank] = 0, 0

    def current(self) -> list[RankLoad]:
        if not self._has_statistics:
            return [RankLoad(running) for running in self._open]
        return [RankLoad(*counts, self._speculation) for counts in self._counts]


def _counts(step: Mapping[str, Any]) -> tuple[int, int]:
    """Running and waiting. The ranks share one queue, which shows in the first rank's row."""
    batch = step.get("inflightBatchingStats") or {}
    if all(name in batch for name in (*_RUNNING, *_WAITING)):
        return sum(batch[name] for name in _RUNNING), sum(batch[name] for name in _WAITING)
    return step.get("numActiveRequests", 0), step.get("numQueuedRequests", 0)
