"""Notices when a stream has been silent for so long that a proxy might take it for dead."""

import asyncio
import time
from collections.abc import Callable

from dyn_cli.frontend.http.context import HttpContext

_CHECKS_PER_INTERVAL = 5


class SilenceTimer:
    """Calls `on_silence` whenever a response has had no write for `interval_s`, until cancelled.

    Restarting a timer would cost CPU for every token. So this one looks at the response's count of
    writes a few times in each interval, and after a write it may fire a little early.
    """

    def __init__(
        self, http: HttpContext, interval_s: float, on_silence: Callable[[], None]
    ) -> None:
        self._http = http
        self._period_s = interval_s / _CHECKS_PER_INTERVAL
        self._on_silence = on_silence
        self._num_writes = 0
        # The client has been waiting since the request arrived, while it was being tokenized.
        num_periods, rest_s = divmod(time.monotonic() - http.arrived_at, self._period_s)
        self._num_silent_periods = min(int(num_periods), _CHECKS_PER_INTERVAL - 1)
        self._schedule(self._period_s - rest_s)

    def cancel(self) -> None:
        self._handle.cancel()

    def _schedule(self, delay_s: float) -> None:
        self._handle = asyncio.get_running_loop().call_later(delay_s, self._check)

    def _check(self) -> None:
        self._schedule(self._period_s)
        is_silent = self._http.num_writes == self._num_writes
        self._num_silent_periods = self._num_silent_periods + 1 if is_silent else 1
        if self._num_silent_periods == _CHECKS_PER_INTERVAL:
            self._on_silence()
            self._num_silent_periods = 0
        self._num_writes = self._http.num_writes
