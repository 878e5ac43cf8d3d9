"""Gives every engine's speculative decoding the same totals and the same log line."""

import logging
from collections import defaultdict

from msgspec.structs import replace

from dyn_cli.core.engine import RankLoad
from dyn_cli.core.request import Request, Speculation

log = logging.getLogger(__name__)


class SpeculationTally:
    def __init__(self, *, logs: bool) -> None:
        self._logs = logs
        self._by_rank: defaultdict[int, Speculation] = defaultdict(Speculation)

    def count(self, request: Request, output_tokens: int, speculation: Speculation) -> None:
        self._by_rank[request.dp_rank] += speculation
        if self._logs:
            log.info(
                "speculation: request=%s mean_acceptance_length=%.2f prompt_tokens=%d "
                "output_tokens=%d",
                *(request.id, speculation.mean_acceptance_length),
                *(len(request.token_ids), output_tokens),
            )

    def added_to(self, loads: list[RankLoad]) -> list[RankLoad]:
        """An engine's own totals come first: they also cover requests that were cut short."""
        return [
            load if load.speculation else replace(load, speculation=self._by_rank.get(dp_rank))
            for dp_rank, load in enumerate(loads)
        ]
