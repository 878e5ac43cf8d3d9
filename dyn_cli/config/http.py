"""The settings of the HTTP server and its dialects, which travel to each frontend."""

from msgspec import Struct


class HttpSettings(Struct, frozen=True, kw_only=True):
    host: str
    port: int
    api_keys: tuple[str, ...]
    ssl_certfile: str | None
    ssl_keyfile: str | None
    root_path: str
    allowed_origins: tuple[str, ...]
    allowed_methods: tuple[str, ...]
    allowed_headers: tuple[str, ...]
    allow_credentials: bool


class DialectSettings(Struct, frozen=True, kw_only=True):
    strict_fields: bool
    tgi_compat: bool
    lmi_formatter: str
