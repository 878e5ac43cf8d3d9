"""The public port's certificate. The launcher checks it first, and each frontend again."""

import ssl

from dyn_cli.config.http import HttpSettings
from dyn_cli.core.errors import ConfigError


def check_certificate(http: HttpSettings) -> None:
    if not http.ssl_certfile:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(http.ssl_certfile, http.ssl_keyfile, password="")
    except OSError as error:
        raise ConfigError(
            f"Cannot load the certificate {http.ssl_certfile} with the key "
            f"{http.ssl_keyfile or 'in the same file'}: {error}. --ssl-certfile and "
            "--ssl-keyfile must be matching PEM files, the key without a password."
        ) from error
