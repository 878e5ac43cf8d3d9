"""The settings of the HTTP server and of its APIs, which the launcher sends to each frontend.

These records are apart from `settings.py` so that a frontend can decode them without importing the
option table. Each field holds the option of the same name, which `options/table.py` describes.
"""

from typing import Literal

from msgspec import Struct

UNIX_SCHEME = "unix://"
"""The URL of a server that was started with `--uds` is this scheme and an absolute path."""

LoggedRequests = Literal["failed", "all", "none"]


class HttpSettings(Struct, frozen=True, kw_only=True):
    """The HTTP server's address, authentication, TLS and CORS."""

    host: str
    port: int
    uds: str | None
    api_keys: tuple[str, ...]
    """The keys of both `--api-key` and `--dyn-api-key-file`. With none, the server is open."""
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
    """The settings that change how the APIs read requests and write responses."""

    admin_key: str | None
    record_trace: str | None
    log_requests: LoggedRequests
    strict_fields: bool
    tgi_compat: bool
    lmi_formatter: str
    response_role: str
    return_tokens_as_token_ids: bool
    enable_force_include_usage: bool
    stream_response_default_include_usage: bool
    sse_keep_alive_interval: float
    max_output_delay_s: float
    fingerprint_mode: str
    fingerprint_value: str | None
    reasoning_effort_map: dict[str, str] | None
    tool_strict_level: str
    trust_request_chat_template: bool
    enable_tokenizer_info_endpoint: bool
    max_tokenize_tokens: int | None
    response_store_size: int
    response_store_ttl_s: float
