"""The one place where an error gets its status, and the body that it has by default."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from dyn_cli.core.errors import (
    ClientTimeout,
    DynError,
    HeadersTooLarge,
    InvalidApiKey,
    InvalidRequest,
    PromptTooLong,
    RequestError,
    RequestTooLarge,
    ServerOverloaded,
    ServiceUnavailable,
    UnknownModel,
)

ShowError = Callable[[DynError], tuple[int, dict[str, Any]]]
"""A dialect's status and body."""


class _Kind(NamedTuple):
    status: int
    type: str
    code: str | None


_KINDS: dict[type[DynError], _Kind] = {
    PromptTooLong: _Kind(400, "invalid_request_error", "context_length_exceeded"),
    InvalidRequest: _Kind(400, "invalid_request_error", None),
    InvalidApiKey: _Kind(401, "authentication_error", "invalid_api_key"),
    UnknownModel: _Kind(404, "invalid_request_error", "model_not_found"),
    ClientTimeout: _Kind(408, "invalid_request_error", "timeout"),
    ServerOverloaded: _Kind(429, "rate_limit_error", "server_overloaded"),
    HeadersTooLarge: _Kind(431, "invalid_request_error", "request_too_large"),
    RequestTooLarge: _Kind(413, "invalid_request_error", "request_too_large"),
    ServiceUnavailable: _Kind(503, "server_error", "service_unavailable"),
}
_OTHER = _Kind(500, "server_error", None)


def _kind(error: DynError) -> _Kind:
    return next((kind for base, kind in _KINDS.items() if isinstance(error, base)), _OTHER)


def error_status(error: DynError) -> int:
    return _kind(error).status


def openai_error(error: DynError) -> tuple[int, dict[str, Any]]:
    kind = _kind(error)
    param = error.param if isinstance(error, RequestError) else None
    body = {"message": str(error), "type": kind.type, "param": param, "code": kind.code}
    return kind.status, {"error": body}


@contextmanager
def as_sent(names: Mapping[str, str]) -> Iterator[None]:
    """Errors get their field under the name that the client gave it, before it was translated.

    `names` maps the beginnings of paths, in which `[]` stands for any index.
    """
    try:
        yield
    except RequestError as error:
        param = error.param or ""
        for ours, theirs in names.items():
            pattern = re.escape(ours).replace(r"\[\]", r"(\[\d+\])") + r"\b"
            if re.match(pattern, param):
                sent = theirs.replace("[]", r"\1")
                # A name of only letters is also an ordinary word, unless it begins the message.
                mention = ("^" if ours.isalpha() else r"\b") + pattern
                error.param = re.sub(f"^{pattern}", sent, param)
                error.args = (re.sub(mention, sent, str(error)),)
                break
        raise
