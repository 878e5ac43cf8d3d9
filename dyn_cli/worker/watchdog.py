"""Notices an engine that lives, has work, and gets nowhere."""

import asyncio
from typing import NoReturn

from dyn_cli.core.errors import LaunchError
from dyn_cli.core.request import Request
from dyn_cli.process.stats import find_stopped_descendant

_CHECKS = 10
_PREFILL_TOKENS_PER_TIMEOUT = 8192
_MAX_PREFILL_TOKENS = 2**15  # engines cut longer prompts into chunks, which show as cache events


class EngineWatchdog:
    """Of one rank. An output counts, and so does a cache event."""

    def __init__(self) -> None:
        self.is_made = False
        self._prompt_lengths: dict[int, int] = {}

    def begin(self, request: Request) -> None:
        self._prompt_lengths[id(request)] = len(request.token_ids) + len(request.generated)

    def end(self, request: Request) -> None:
        del self._prompt_lengths[id(request)]

    async def watch(self, stall_timeout_s: float, progress_timeout_s: float) -> NoReturn:
        interval_s, checks = min(stall_timeout_s, progress_timeout_s) / _CHECKS, 0
        while True:
            await asyncio.sleep(interval_s)
            # Counts checks and not seconds, so that a pause of this process condemns no engine.
            checks = 0 if self.is_made or not self._prompt_lengths else checks + 1
            self.is_made = False
            if not checks or checks % _CHECKS:
                continue
            idle_s = checks * interval_s
            if idle_s >= stall_timeout_s and (
                pid := await asyncio.to_thread(find_stopped_descendant)
            ):
                raise LaunchError(f"its engine's process {pid} is stopped")
            longest = min(max(self._prompt_lengths.values(), default=0), _MAX_PREFILL_TOKENS)
            if idle_s >= progress_timeout_s * (1 + longest / _PREFILL_TOKENS_PER_TIMEOUT):
                raise LaunchError(
                    f"its engine made no progress for {idle_s:.0f} s. If it is only slow, raise "
                    "--dyn-progress-timeout"
                )
