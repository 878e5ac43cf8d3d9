"""Where a command finds its server."""

from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

from dyn_cli.config.http import UNIX_SCHEME
from dyn_cli.core.errors import ConfigError, LaunchError

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_S = 30


@dataclass(frozen=True, slots=True)
class ServerAddress:
    url: str
    """Without `/v1`."""
    api_key: str | None = None

    @property
    def socket_path(self) -> str | None:
        """The Unix socket of a server that was started with `--uds`."""
        return self.url.removeprefix(UNIX_SCHEME) if self.url.startswith(UNIX_SCHEME) else None

    @property
    def base_url(self) -> str:
        return "http://localhost" if self.socket_path else self.url

    @classmethod
    def parse(cls, text: str, api_key: str | None = None) -> Self:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("--api-key must be printable ASCII.")
        if text.startswith(f"{UNIX_SCHEME}/"):
            return cls(text, api_key)
        url = text if "://" in text else f"http://{text}"
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not (is_sound and url.isascii() and url.isprintable()) or set(url) & set(" @?#"):
            raise ConfigError(f"{text!r} is not a server's URL, such as {DEFAULT_URL}.")
        return cls(url.rstrip("/").removesuffix("/v1"), api_key)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def client(self, timeout_s: float | None = _TIMEOUT_S) -> httpx.Client:
        """It takes certificates from the environment, and no proxy."""
        transport = httpx.HTTPTransport(uds=self.socket_path)
        return httpx.Client(
            base_url=self.base_url, headers=self.headers, timeout=timeout_s, transport=transport
        )

    def get(self, path: str) -> Any:
        try:
            with self.client() as http:
                response = http.get(path)
            if response.is_success:
                return response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise self.unreachable(error) from error
        raise LaunchError(f"{self.url}{path}: {refusal(response.status_code, response.content)}")

    def unreachable(self, error: Exception) -> LaunchError:
        return LaunchError(
            f"No server answers at {self.url}: {str(error) or type(error).__name__}. Start one "
            "with `dyn serve`, or give its URL."
        )

    def first_model(self) -> str:
        match self.get("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        raise LaunchError(f"{self.url} lists no model. Name one with --model.")


def refusal(status: int, body: bytes) -> str:
    """One printable line."""
    try:
        found = httpx.Response(status, content=body).json()
    except ValueError:
        found = None
    match found:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
            pass
        case _:
            text = body.decode(errors="replace")
    hint = " Pass --api-key." if status == 401 else ""
    return f"HTTP {status}: {printable(' '.join(text.split()))[:300]}{hint}"


def printable(text: str) -> str:
    """A server's or a model's text must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" or c > "\x9f" else "\ufffd" for c in text)
