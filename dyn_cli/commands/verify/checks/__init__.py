"""The conformance suite: the list of checks, and the function that runs one.

The check NAME is the function `check_NAME` in one of this package's modules. A check raises
`CheckNotPassed`, or passes by returning, optionally with a remark for the report.
"""

import asyncio
from collections.abc import Awaitable, Callable

import httpx

from dyn_cli.commands.verify.checks import caching, generation, sampling, tasks
from dyn_cli.commands.verify.client import ConformanceClient, JsonObject
from dyn_cli.commands.verify.results import CheckNotPassed, ConformanceResult
from dyn_cli.core.features import COMMON_FIELDS, ENGINE_FIELDS

_CHECK_TIMEOUT_S = 300
_FUNCTIONS = vars(generation) | vars(sampling) | vars(caching) | vars(tasks)

# Every request field is looked up here, so adding a field without a check fails on import.
CHECKS: dict[str, Callable[[ConformanceClient], Awaitable[str | None]]] = {
    name: _FUNCTIONS[f"check_{name}"]
    for name in (
        *("streaming", "determinism", "usage"),
        *COMMON_FIELDS,
        *ENGINE_FIELDS,
        *("cache_events", "rank_pinning", "lora", "speculation_metrics", "abort"),
    )
}


def list_checks(engine: JsonObject) -> list[str]:
    """Return the names of the checks for an engine, as `/dyn/status` describes it."""
    if engine["task"] != "generate":
        return [engine["task"]]
    return [*CHECKS, "image"] if "image" in engine["media"] else list(CHECKS)


async def run_check(name: str, client: ConformanceClient) -> ConformanceResult:
    """Run one check. A timeout or a lost connection counts as a failure."""
    if name in client.features.inert:
        return ConformanceResult(name, "inert", "the backend accepts this field and ignores it")
    client.field_under_test = name if name in ENGINE_FIELDS else None
    try:
        async with asyncio.timeout(_CHECK_TIMEOUT_S):
            remark = await _FUNCTIONS[f"check_{name}"](client)
    except CheckNotPassed as error:
        return ConformanceResult(name, error.outcome, str(error))
    except TimeoutError:
        return ConformanceResult(name, "FAIL", f"the check timed out after {_CHECK_TIMEOUT_S} s")
    except httpx.TransportError as error:
        return ConformanceResult(name, "FAIL", f"the server is unreachable: {error!r}")
    return ConformanceResult(name, "pass", remark or "")
