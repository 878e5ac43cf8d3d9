"""The settings of the HTTP server and its dialects, which travel to each frontend."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

UNIX_SCHEME = "unix://"
"""Followed by an absolute path, this is the URL of a server that was started with `--uds`."""


class HttpSettings(Struct, frozen=True, kw_only=True):
    host: str
    port: int
    uds: str | None
    api_keys: tuple[str, ...]
    ssl_certfile: str | None
    ssl_keyfile: str | None
    ssl_keyfile_password: str | None
    ssl_ca_certs: str | None
    ssl_cert_reqs: int
    ssl_ciphers: str | None
    enable_ssl_refresh: bool
    root_path: str
    allowed_origins: tuple[str, ...]
    allowed_methods: tuple[str, ...]
    allowed_headers: tuple[str, ...]
    allow_credentials: bool


class ApiSettings(Struct, frozen=True, kw_only=True):
    """How requests are read and responses written. `config/options.py` describes each field."""

    strict_fields: bool
    tgi_compat: bool
    lmi_formatter: str
    response_role: str
    return_tokens_as_token_ids: bool
    enable_force_include_usage: bool
    stream_response_default_include_usage: bool
    sse_keep_alive_interval: float
    fingerprint_mode: str
    fingerprint_value: str | None
    reasoning_effort_map: dict[str, str] | None
    tool_strict_level: str
    trust_request_chat_template: bool
    enable_tokenizer_info_endpoint: bool
    max_tokenize_tokens: int | None


def build_http_settings(value: Mapping[str, Any], api_keys: tuple[str, ...]) -> HttpSettings:
    return HttpSettings(**_by_field(HttpSettings, {**value, "api-keys": api_keys}))


def build_api_settings(value: Mapping[str, Any]) -> ApiSettings:
    return ApiSettings(**_by_field(ApiSettings, value))


def _by_field(kind: type[Struct], value: Mapping[str, Any]) -> dict[str, Any]:
    """Give each field the option of the same name, which may begin with `dyn-`."""
    options = {name.removeprefix("dyn-").replace("-", "_"): given for name, given in value.items()}
    return {field: options[field] for field in kind.__struct_fields__}
