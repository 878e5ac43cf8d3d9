"""Detects a hung engine: one that is alive and has requests, but makes no progress."""

import asyncio
from typing import NoReturn

from dyn_cli.core.errors import LaunchError
from dyn_cli.core.request import Request
from dyn_cli.process.stats import find_stopped_descendant

_CHECKS_PER_TIMEOUT = 10
# A prefill produces no output, so each this many prompt tokens add one more progress timeout.
_PREFILL_TOKENS_PER_TIMEOUT = 8192
# Engines prefill longer prompts in chunks, and each chunk's cache events count as progress.
_MAX_PREFILL_TOKENS = 2**15


class EngineWatchdog:
    """Watches the progress of one data-parallel rank."""

    def __init__(self) -> None:
        self.has_progressed = False
        """Set this when the rank returns an output or stores a KV block. Each check clears it."""
        self._prompt_lengths: dict[int, int] = {}  # By `id(request)`: request ids may repeat.

    def add_request(self, request: Request, generated: int = 0) -> None:
        """`generated` counts the tokens from before a migration, which need a prefill too."""
        self._prompt_lengths[id(request)] = len(request.token_ids) + generated

    def remove_request(self, request: Request) -> None:
        del self._prompt_lengths[id(request)]

    async def watch(self, stall_timeout_s: float, progress_timeout_s: float) -> NoReturn:
        """Raise `LaunchError` when the rank has had requests but no progress for too long.

        The limit is `stall_timeout_s` if an engine process is suspended (as by SIGSTOP), and
        otherwise `progress_timeout_s`, extended for long prompts.
        """
        interval_s = min(stall_timeout_s, progress_timeout_s) / _CHECKS_PER_TIMEOUT
        # Count missed checks, not elapsed time: if this process is suspended, a healthy engine must
        # not time out.
        missed_checks = 0
        while True:
            await asyncio.sleep(interval_s)
            if self.has_progressed or not self._prompt_lengths:
                self.has_progressed, missed_checks = False, 0
                continue
            missed_checks += 1
            if missed_checks % _CHECKS_PER_TIMEOUT:
                continue
            idle_s = missed_checks * interval_s
            if idle_s >= stall_timeout_s:
                pid = await asyncio.to_thread(find_stopped_descendant)
                if pid:
                    raise LaunchError(f"its engine's process {pid} is stopped")
            longest = min(max(self._prompt_lengths.values(), default=0), _MAX_PREFILL_TOKENS)
            if idle_s >= progress_timeout_s * (1 + longest / _PREFILL_TOKENS_PER_TIMEOUT):
                raise LaunchError(
                    f"its engine made no progress for {idle_s:.0f} s. If the engine is only slow, "
                    "raise --dyn-progress-timeout"
                )
