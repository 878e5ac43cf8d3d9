"""The error tree. Callers branch on type, never on text.

DynError
├── ConfigError        bad settings; exit status 2
├── LaunchError        a process failed; exit status 1
│   └── EngineDied     it ends the worker, and the requests that meet it move
├── LinkError          a connection between dyn's processes ended or broke protocol
└── RequestError       one request failed
    ├── InvalidRequest
    │   └── PromptTooLong
    ├── Unauthorized
    ├── UnknownModel
    ├── TooLarge
    │   └── HeadersTooLarge
    ├── TooSlow        the client does not send or read in time
    ├── Overloaded     the queue is full; retrying is safe
    ├── Unresumable    a moved answer cannot go on from where it was
    ├── Unavailable    nothing can serve it now; retrying is safe
    └── EngineError
"""

from typing import Self

from msgspec import Struct


class DynError(Exception):
    """The message is for the user: it names the cause and, where there is one, the fix."""

    exit_status = 1


class ConfigError(DynError):
    exit_status = 2


class LaunchError(DynError):
    pass


class EngineDied(LaunchError):
    pass


class LinkError(DynError):
    pass


class RequestError(DynError):
    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequest(RequestError):
    pass


class PromptTooLong(InvalidRequest):
    """Agents tell this from other refusals, and shorten their history."""

    def __init__(self, prompt_tokens: int, context_length: int, *, or_more: bool = False) -> None:
        super().__init__(
            f"The prompt has {'more than ' if or_more else ''}{prompt_tokens} tokens, and this "
            f"model's maximum context length is {context_length} tokens, the answer included. "
            "Shorten the prompt.",
            "prompt",
        )
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length


class InvalidApiKey(RequestError):
    pass


class UnknownModel(RequestError):
    pass


class RequestTooLarge(RequestError):
    pass


class HeadersTooLarge(RequestTooLarge):
    pass


class ClientTimeout(RequestError):
    pass


class ServerOverloaded(RequestError):
    pass


class MigrationFailed(RequestError):
    pass


class ServiceUnavailable(RequestError):
    pass


class EngineError(RequestError):
    pass


_TRAVELLING: tuple[type[DynError], ...]
_TRAVELLING = (ConfigError, InvalidRequest, MigrationFailed, ServiceUnavailable, EngineError)


class ErrorInfo(Struct, frozen=True):
    """An error on its way to another process, where it keeps its type."""

    kind: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: DynError) -> Self:
        param = error.param if isinstance(error, RequestError) else None
        # Messages quote paths and arguments, which need not be valid Unicode.
        message = str(error).encode(errors="backslashreplace").decode()
        kind = next((k for k in _TRAVELLING if isinstance(error, k)), LaunchError)
        return cls(kind.__name__, message, param)

    def error(self) -> DynError:
        kind = next((k for k in _TRAVELLING if k.__name__ == self.kind), LaunchError)
        return (
            kind(self.message, self.param) if issubclass(kind, RequestError) else kind(self.message)
        )
