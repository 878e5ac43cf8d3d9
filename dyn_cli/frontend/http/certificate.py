"""TLS for the HTTP port. The launcher checks the settings first, and each frontend loads them."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path

from dyn_cli.config.http import HttpSettings
from dyn_cli.core.errors import ConfigError

log = logging.getLogger(__name__)


def load_tls_context(http: HttpSettings) -> ssl.SSLContext | None:
    """Return the server's TLS context, or None if it serves plain HTTP."""
    if not http.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(http.ssl_cert_reqs)
    try:
        if http.ssl_ciphers:
            context.set_ciphers(http.ssl_ciphers)
    except ssl.SSLError as error:
        raise ConfigError(
            f"--ssl-ciphers: OpenSSL has no cipher that matches {http.ssl_ciphers!r}. "
            "`openssl ciphers` lists them."
        ) from error
    try:
        context.load_cert_chain(
            http.ssl_certfile, http.ssl_keyfile, http.ssl_keyfile_password or ""
        )
    except OSError as error:
        raise ConfigError(
            f"Cannot load the certificate {http.ssl_certfile} with the key "
            f"{http.ssl_keyfile or 'in the same file'}: {error}. --ssl-certfile and "
            "--ssl-keyfile must be matching PEM files. An encrypted key needs "
            "--ssl-keyfile-password."
        ) from error
    try:
        if http.ssl_ca_certs:
            context.load_verify_locations(http.ssl_ca_certs)
    except OSError as error:
        raise ConfigError(
            f"--ssl-ca-certs: cannot load {http.ssl_ca_certs}: {error}. Pass a PEM file."
        ) from error
    return context


class CertificateRefresher:
    """Gives new connections the certificate files' current contents, for `--enable-ssl-refresh`."""

    def __init__(self, listening_context: ssl.SSLContext, http: HttpSettings) -> None:
        self._http = http
        self._current = listening_context
        self._loaded_version = self._read_version()
        # A listening socket keeps its context, but each handshake may switch to another one.
        listening_context.sni_callback = self._use_current

    def refresh(self) -> None:
        """Reload the certificate if one of its files has changed."""
        version = self._read_version()
        if version == self._loaded_version:
            return
        self._loaded_version = version
        try:
            self._current = load_tls_context(self._http) or self._current
        except ConfigError as error:  # for example, the certificate was replaced before its key
            log.warning("The server keeps its old TLS certificate. %s", error)
        else:
            log.info("Reloaded the TLS certificate %s.", self._http.ssl_certfile)

    def _use_current(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._current

    def _read_version(self) -> list[tuple[int, int, int]]:
        """Return a value that changes when a certificate file is rewritten or replaced."""
        http, version = self._http, []
        for name in filter(None, (http.ssl_certfile, http.ssl_keyfile, http.ssl_ca_certs)):
            with suppress(OSError):
                stat = Path(name).stat()
                version.append((stat.st_ino, stat.st_mtime_ns, stat.st_size))
        return version
