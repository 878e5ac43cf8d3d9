"""The HTTP status of each error, and the error body that routes use by default (OpenAI's)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dyn_cli.core.errors import (
    ClientTimeout,
    DynError,
    ForbiddenOrigin,
    HeadersTooLarge,
    InvalidApiKey,
    InvalidRequest,
    PromptTooLong,
    RequestError,
    RequestTooLarge,
    ServerOverloaded,
    ServiceUnavailable,
    UnknownModel,
    UnknownPreviousResponse,
    UnknownResponse,
)

ErrorRenderer = Callable[[DynError], tuple[int, dict[str, Any]]]
"""A function that returns the status and the body with which an API reports an error."""


class _ErrorKind(NamedTuple):
    """An HTTP status, with the `type` and `code` of OpenAI's error body."""

    status: int
    type: str
    code: str | None


# The first match wins, so a subclass comes before its base class.
_KINDS: dict[type[DynError], _ErrorKind] = {
    PromptTooLong: _ErrorKind(400, "invalid_request_error", "context_length_exceeded"),
    UnknownPreviousResponse: _ErrorKind(
        400, "invalid_request_error", "previous_response_not_found"
    ),
    InvalidRequest: _ErrorKind(400, "invalid_request_error", None),
    InvalidApiKey: _ErrorKind(401, "authentication_error", "invalid_api_key"),
    ForbiddenOrigin: _ErrorKind(403, "permission_error", "origin_not_allowed"),
    UnknownModel: _ErrorKind(404, "invalid_request_error", "model_not_found"),
    UnknownResponse: _ErrorKind(404, "invalid_request_error", None),
    ClientTimeout: _ErrorKind(408, "invalid_request_error", "timeout"),
    ServerOverloaded: _ErrorKind(429, "rate_limit_error", "server_overloaded"),
    HeadersTooLarge: _ErrorKind(431, "invalid_request_error", "request_too_large"),
    RequestTooLarge: _ErrorKind(413, "invalid_request_error", "request_too_large"),
    ServiceUnavailable: _ErrorKind(503, "server_error", "service_unavailable"),
}
_INTERNAL_ERROR = _ErrorKind(500, "server_error", None)


def get_error_status(error: DynError) -> int:
    return _classify(error).status


def render_openai_error(error: DynError) -> tuple[int, dict[str, Any]]:
    kind = _classify(error)
    param = error.param if isinstance(error, RequestError) else None
    body = {"message": str(error), "type": kind.type, "param": param, "code": kind.code}
    return kind.status, {"error": body}


def _classify(error: DynError) -> _ErrorKind:
    matches = (kind for base, kind in _KINDS.items() if isinstance(error, base))
    return next(matches, _INTERNAL_ERROR)
