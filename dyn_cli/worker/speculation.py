"""Statistics of speculative decoding, totaled and logged in the same way for every engine."""

import logging
from collections import defaultdict

from msgspec.structs import replace

from dyn_cli.core.engine import RankLoad
from dyn_cli.core.request import Request, Speculation

log = logging.getLogger(__name__)


class SpeculationStats:
    """Adds up the draft and acceptance counts that an engine reports for each request."""

    def __init__(self, *, logs: bool) -> None:
        """`logs` enables one log line for each request, for `--dyn-log-speculation`."""
        self._logs = logs
        self._totals_by_rank: defaultdict[int, Speculation] = defaultdict(Speculation)

    def record(self, request: Request, output_tokens: int, speculation: Speculation) -> None:
        """Add the final counts of a request that has ended."""
        self._totals_by_rank[request.dp_rank] += speculation
        if self._logs:
            log.info(
                "speculation: request=%s mean_acceptance_length=%.2f prompt_tokens=%d "
                "output_tokens=%d",
                request.id,
                speculation.mean_acceptance_length,
                len(request.token_ids),
                output_tokens,
            )

    def add_totals(self, loads: list[RankLoad]) -> list[RankLoad]:
        """Return `loads`, with these totals for each rank for which the engine has none.

        An engine's own totals are preferred, because they also cover aborted requests in full.
        """
        return [
            load if load.speculation else replace(load, speculation=self._totals_by_rank.get(rank))
            for rank, load in enumerate(loads)
        ]
