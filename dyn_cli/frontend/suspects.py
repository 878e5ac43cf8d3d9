"""Tells a request that kills engines from those that merely ran beside it.

All of them lose their worker together, and would use up their tries together. So requests begin
their last try one at a time, and a death during that probation is the one request's doing.
"""

import hashlib
import time

import msgspec

from dyn_cli.core.request import Request

PROBATION_OUTPUTS = 4  # the prefill and a few steps
QUARANTINE_S = 600


class Suspects:
    def __init__(self) -> None:
        self.on_probation: object | None = None
        self.worker: str | None = None
        """Where that one runs."""
        self._quarantined_until: dict[bytes, float] = {}

    def quarantine(self, request: Request) -> None:
        """Clients send a failed request again, which would put the fleet into a crash loop."""
        self._quarantined_until[_digest(request)] = time.monotonic() + QUARANTINE_S

    def is_quarantined(self, request: Request) -> bool:
        if not (known := self._quarantined_until):
            return False
        now = time.monotonic()
        self._quarantined_until = {key: until for key, until in known.items() if until > now}
        return _digest(request) in self._quarantined_until


def _digest(request: Request) -> bytes:
    inputs = request.token_ids, request.sampling, request.structured_outputs, request.adapter
    rest = request.cache_salt, request.backend_options
    return hashlib.blake2b(msgspec.msgpack.encode((inputs, rest)), digest_size=16).digest()
