"""HTTPS, which the gateway demands of every address but loopback."""

from __future__ import annotations

import ssl

from crewledger.server.settings import BadSetting, Settings


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert_file is None:
        if settings.tls_key_file:
            raise BadSetting("TLS_CERT_FILE", "is required when a TLS key is given")
        return None
    for name, path in (("TLS_CERT_FILE", settings.tls_cert_file), ("TLS_KEY_FILE", settings.tls_key_file)):
        if path and not path.is_file():
            raise BadSetting(name, f"is not a file: {path}")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
    except OSError as error:
        problem = f"and TLS_KEY_FILE must be a PEM certificate and its unencrypted key: {error}"
        raise BadSetting("TLS_CERT_FILE", problem) from None
    return context
