"""Which certificates a video's server may show. FFmpeg checks none unless it is told to."""

import os
import ssl
from pathlib import Path

from trtbuild.core.errors import InputError

SCHEMES = ("http", "rtsp", "rtmps")
"""How those that can lead to TLS begin."""
HOW_TO_TRUST = (
    "Use the host name that is in the certificate. To trust one, set SSL_CERT_FILE to a PEM file that holds it "
    "or its authority's"
)
_SYSTEM_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/cert.pem", "/etc/ssl/ca-bundle.pem")


def trusted_file() -> str | None:
    """The GnuTLS in PyAV's Linux wheels reads no variable, and knows only Red Hat's file."""
    known = (*_SYSTEM_FILES, ssl.get_default_verify_paths().openssl_cafile)
    return os.environ.get("SSL_CERT_FILE") or next((file for file in known if Path(file).is_file()), None)


def ffmpeg_options() -> dict[str, str]:
    return {"tls_verify": "1"} | ({"ca_file": file} if (file := trusted_file()) else {})


def python_context() -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=trusted_file())
    except OSError:
        raise InputError(
            f"SSL_CERT_FILE names {trusted_file()}, which is not a file of PEM certificates."
        ) from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # to accept what GnuTLS does
    return context
