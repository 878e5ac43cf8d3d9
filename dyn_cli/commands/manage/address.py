"""The address of an HTTP server, and the helpers that every command uses to talk to one."""

import json
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

from dyn_cli.config.http import UNIX_SCHEME
from dyn_cli.core.errors import ConfigError, LaunchError

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_S = 30
_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True, slots=True)
class ServerAddress:
    """The URL of any OpenAI-compatible server, and the API key to send to it."""

    url: str
    """The server's root, without a trailing `/v1`. `unix://PATH` names a Unix domain socket."""
    api_key: str | None = None

    @classmethod
    def parse(cls, text: str, api_key: str | None = None) -> Self:
        """Validate a URL that the user typed. The scheme and a trailing `/v1` are optional."""
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("--api-key must be printable ASCII.")
        if text.startswith(f"{UNIX_SCHEME}/"):
            return cls(text, api_key)
        url = text if "://" in text else f"http://{text}"
        if not _is_http_url(url):
            raise ConfigError(f"{text!r} is not a valid server URL. An example is {DEFAULT_URL}.")
        return cls(strip_api_path(url), api_key)

    @property
    def socket_path(self) -> str | None:
        """The Unix domain socket of a server that was started with `--uds`."""
        return self.url.removeprefix(UNIX_SCHEME) if self.url.startswith(UNIX_SCHEME) else None

    @property
    def base_url(self) -> str:
        """The URL to put in requests. Over a Unix domain socket, its host is a placeholder."""
        return "http://localhost" if self.socket_path else self.url

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def open_client(self, timeout_s: float | None = _TIMEOUT_S) -> httpx.Client:
        """Return a client that takes CA certificates from the environment, but ignores proxies."""
        transport = httpx.HTTPTransport(uds=self.socket_path)
        return httpx.Client(
            base_url=self.base_url, headers=self.headers, timeout=timeout_s, transport=transport
        )

    def fetch_json(self, path: str, body: object = None) -> Any:
        """Return the response to a GET of `path`, or to a POST if there is a `body`."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with self.open_client() as http:
                response = http.request(method, path, content=content)
            if response.is_success:
                return response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise self.build_connection_error(error) from error
        detail = format_http_error(response.status_code, response.content)
        raise LaunchError(f"{self.url}{path}: {detail}")

    def fetch_first_model(self) -> str:
        """Return the name of the first model that `/v1/models` lists."""
        match self.fetch_json("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        raise LaunchError(f"The server at {self.url} lists no model. Name one with --model.")

    def build_connection_error(self, cause: Exception) -> LaunchError:
        return LaunchError(
            f"Cannot reach a server at {self.url}: {str(cause) or type(cause).__name__}. Start one "
            "with `dyn serve`, or pass the URL of yours."
        )


def strip_api_path(url: str) -> str:
    """Return a server's root URL, given either that or the `/v1` base URL of an OpenAI client."""
    return url.rstrip("/").removesuffix("/v1")


def format_http_error(status: int, body: bytes) -> str:
    """Describe an error response in one printable line, whichever JSON layout the server uses."""
    try:
        parsed = httpx.Response(status, content=body).json()
    except ValueError:
        parsed = None
    match parsed:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
            pass
        case _:
            text = body.decode(errors="replace")
    message = sanitize_for_terminal(" ".join(text.split()))[:_MAX_ERROR_LENGTH]
    hint = " Pass --api-key." if status == 401 else ""
    return f"HTTP {status}: {message}{hint}"


def sanitize_for_terminal(text: str) -> str:
    """Replace control characters, so that a server or a model cannot send escape sequences."""
    return "".join(c if c.isprintable() or c in "\n\t" or c > "\x9f" else "\ufffd" for c in text)


def _is_http_url(url: str) -> bool:
    """Return whether `url` is an HTTP or HTTPS URL without credentials, query or fragment."""
    if not (url.isascii() and url.isprintable()) or set(url) & set(" @?#"):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
