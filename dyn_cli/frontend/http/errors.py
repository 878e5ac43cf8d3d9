"""The one place where an error becomes a status and a body."""

from typing import Any, NamedTuple

from dyn_cli.core.errors import (
    DynError,
    InvalidRequest,
    RequestError,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnknownModel,
)


class _Kind(NamedTuple):
    status: int
    type: str
    code: str | None


_KINDS: dict[type[DynError], _Kind] = {
    InvalidRequest: _Kind(400, "invalid_request_error", None),
    Unauthorized: _Kind(401, "authentication_error", "invalid_api_key"),
    UnknownModel: _Kind(404, "invalid_request_error", "model_not_found"),
    TooLarge: _Kind(413, "invalid_request_error", "request_too_large"),
    Unavailable: _Kind(503, "server_error", "service_unavailable"),
}
_OTHER = _Kind(500, "server_error", None)


def _kind(error: DynError) -> _Kind:
    return next((kind for base, kind in _KINDS.items() if isinstance(error, base)), _OTHER)


def error_status(error: DynError) -> int:
    return _kind(error).status


def error_body(error: DynError) -> dict[str, Any]:
    kind = _kind(error)
    param = error.param if isinstance(error, RequestError) else None
    return {"error": {"message": str(error), "type": kind.type, "param": param, "code": kind.code}}
