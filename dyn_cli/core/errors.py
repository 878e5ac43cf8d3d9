"""dyn's exceptions. Callers branch on an exception's type, never on its message.

DynError
├── ConfigError
├── LaunchError
│   └── EngineDied
├── LinkError
└── RequestError
    ├── InvalidRequest
    │   ├── PromptTooLong
    │   └── UnknownPreviousResponse
    ├── InvalidApiKey
    ├── UnknownModel
    ├── UnknownResponse
    ├── RequestTooLarge
    │   └── HeadersTooLarge
    ├── ClientTimeout
    ├── ServerOverloaded
    ├── MigrationFailed
    ├── ServiceUnavailable
    │   └── HandoffFailed
    └── EngineError
"""

from typing import Self

from msgspec import Struct


class DynError(Exception):
    """An error whose message is meant for the user. It names the cause and, if there is one, the
    fix.
    """

    exit_status = 1


class ConfigError(DynError):
    """A setting is wrong. The command prints the message and exits with status 2."""

    exit_status = 2


class LaunchError(DynError):
    """A process failed. The command prints the message and exits with status 1."""


class EngineDied(LaunchError):
    """The engine has died. Its worker exits, and its requests migrate to another worker."""


class LinkError(DynError):
    """A connection between two of dyn's processes closed, or broke the protocol."""


class RequestError(DynError):
    """One request failed. `param` names the request field at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequest(RequestError):
    """The request cannot be served as it is written. The client gets status 400."""


class PromptTooLong(InvalidRequest):
    """The prompt does not fit the context. Agents react to this by shortening their history."""

    def __init__(self, prompt_tokens: int, context_length: int, *, or_more: bool = False) -> None:
        super().__init__(
            f"The prompt has {'more than ' if or_more else ''}{prompt_tokens} tokens, and this "
            f"model's maximum context length is {context_length} tokens, the output included. "
            "Shorten the prompt.",
            "prompt",
        )
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length


class UnknownPreviousResponse(InvalidRequest):
    """`previous_response_id` is not stored. Clients react by sending the whole conversation."""


class InvalidApiKey(RequestError):
    """The request has no API key, or a wrong one."""


class ForbiddenOrigin(RequestError):
    """A web page that is not allowed has sent the request, to a server without an API key."""


class UnknownModel(RequestError):
    """The request names a model that this server does not serve."""


class UnknownResponse(RequestError):
    """The URL names a response that is not stored for the request's API key."""


class RequestTooLarge(RequestError):
    """The request's body is over the size limit."""


class HeadersTooLarge(RequestTooLarge):
    """The request's headers are over the size limit."""


class ClientTimeout(RequestError):
    """The client did not send its request, or read its response, in time."""


class ServerOverloaded(RequestError):
    """The request queue is full. The client can safely retry."""


class MigrationFailed(RequestError):
    """A migrated sequence cannot continue from the output that the client already has."""


class ServiceUnavailable(RequestError):
    """No worker can serve the request at present. The client can safely retry."""


class HandoffFailed(ServiceUnavailable):
    """A decode worker did not get a prompt's KV. The frontend has the prompt prefilled again."""


class EngineError(RequestError):
    """The engine failed on this request, and keeps serving others."""


class GrammarFailed(InvalidRequest, EngineError):
    """The request's own grammar cannot continue its response. The client gets status 400."""


# The keys are sent between processes that may run different releases, so they must not change.
_ERROR_TYPES: dict[str, type[DynError]] = {
    "ConfigError": ConfigError,
    "InvalidRequest": InvalidRequest,
    "Unresumable": MigrationFailed,
    "HandoffFailed": HandoffFailed,
    "Unavailable": ServiceUnavailable,
    "EngineError": EngineError,
    "Overloaded": ServerOverloaded,
}


class ErrorInfo(Struct, frozen=True):
    """An exception in a form that can be sent to another process and raised again there."""

    kind: str
    message: str
    param: str | None = None

    @classmethod
    def from_error(cls, error: DynError) -> Self:
        param = error.param if isinstance(error, RequestError) else None
        # Messages quote paths and arguments, which need not be valid Unicode.
        message = str(error).encode(errors="backslashreplace").decode()
        kinds = (kind for kind, error_type in _ERROR_TYPES.items() if isinstance(error, error_type))
        return cls(next(kinds, "LaunchError"), message, param)

    def to_error(self) -> DynError:
        """Return the exception. A type that is not in `_ERROR_TYPES` becomes a `LaunchError`."""
        error_type = _ERROR_TYPES.get(self.kind, LaunchError)
        if issubclass(error_type, RequestError):
            return error_type(self.message, self.param)
        return error_type(self.message)
