"""The table of checks, and how one is run."""

import asyncio
from collections.abc import Awaitable, Callable

import httpx

from dyn_cli.commands.verify import answers, caching, sampling
from dyn_cli.commands.verify.client import Client
from dyn_cli.commands.verify.verdict import Unmet, Verdict
from dyn_cli.core.features import COMMON_FIELDS, ENGINE_FIELDS

Check = Callable[[Client], Awaitable[str | None]]
"""Raises `Unmet`, or passes, perhaps with a remark."""

_CHECK_TIMEOUT_S = 300
_BY_NAME = vars(answers) | vars(sampling) | vars(caching)
# By name, so that a field cannot join the vocabulary without a check.
CHECKS: dict[str, Check] = {
    name: _BY_NAME[name]
    for name in (
        *("streaming", "determinism", "usage"),
        *COMMON_FIELDS,
        *ENGINE_FIELDS,
        *("cache_events", "rank_pinning", "lora", "speculation_metrics", "abort"),
    )
}


async def run_check(name: str, client: Client) -> Verdict:
    if name in client.features.inert:
        return Verdict(name, "inert", "declared as accepted without effect")
    client.under_test = name if name in ENGINE_FIELDS else None
    try:
        async with asyncio.timeout(_CHECK_TIMEOUT_S):
            return Verdict(name, "pass", await CHECKS[name](client) or "")
    except Unmet as unmet:
        return Verdict(name, unmet.result, str(unmet))
    except TimeoutError:
        return Verdict(name, "FAIL", f"no end within {_CHECK_TIMEOUT_S} s")
    except httpx.TransportError as error:
        return Verdict(name, "FAIL", f"the server is out of reach: {error!r}")
