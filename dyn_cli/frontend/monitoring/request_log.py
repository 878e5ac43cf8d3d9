"""Writes one line to the log for a request that has ended. No line has any of a request's text."""

import json
import logging
import re
import time

from dyn_cli.config.http import LoggedRequests
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.middleware import CLIENT_DISCONNECTED

log = logging.getLogger(__name__)

_PROBES = frozenset({"/health", "/ping", "/live"})  # They fail all through a normal start.
_POLLED = frozenset({"/metrics", "/load", "/dyn/status"})
_PLAIN_VALUE = re.compile(r"[\w./:@=+\[\]-]+", re.ASCII)
_MAX_CLIENT_CHARACTERS = 80


def log_request(logged: LoggedRequests, route: str, status: int, http: HttpContext) -> None:
    """Log a request if `--dyn-log-requests` asks for its kind."""
    has_failed = status >= 400 and status != CLIENT_DISCONNECTED
    is_wanted = logged != "none" if has_failed else logged == "all" and route not in _POLLED
    is_probe = route in _PROBES or (route == "/v1/models" and status == 503)
    if is_probe or not is_wanted:
        return
    fields = _describe(route, status, http)
    text = " ".join(f"{name}={_quote(value)}" for name, value in fields.items())
    level = logging.WARNING if status >= 500 else logging.INFO
    log.log(level, "request: %s", text, extra={"fields": fields})


def _describe(route: str, status: int, http: HttpContext) -> dict[str, str | int | float]:
    record = http.record
    workers = {attempt.kind: attempt.target.worker for attempt in record.attempts}
    first_output_at = record.first_output_at
    fields = {
        "id": http.request_id,
        "method": http.scope["method"],
        "route": route,
        "path": http.scope["path"][:_MAX_CLIENT_CHARACTERS] if route == "other" else None,
        "status": status,
        "error": record.error,
        "param": record.param and record.param[:_MAX_CLIENT_CHARACTERS],
        "model": record.model,
        "worker": workers.get("generate"),
        "prefill_worker": workers.get("prefill"),
        "migrations": sum(bool(attempt.migration) for attempt in record.attempts) or None,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "completion_tokens": record.completion_tokens,
        "queue_ms": _convert_to_ms(record.queue_s),
        "first_token_ms": _convert_to_ms(first_output_at and first_output_at - http.arrived_at),
        "duration_ms": _convert_to_ms(time.monotonic() - http.arrived_at),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _convert_to_ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 1)


def _quote(value: object) -> str:
    return str(value) if _PLAIN_VALUE.fullmatch(str(value)) else json.dumps(value)
