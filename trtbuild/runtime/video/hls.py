"""HLS. FFmpeg checks no certificate after the first playlist's, so Python fetches every part for it."""

import base64
import io
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urljoin, urlsplit

import av

from trtbuild.runtime.video import tls

_MOST_WHOLE_BYTES = 256 << 20
_MARK = b"#EXTM3U"
_LINK = re.compile(r'^[^#\s].*|(?<=URI=")[^"]+', re.MULTILINE)
_FAULTS = (OSError, ValueError, HTTPException, av.FFmpegError)


class Playlist:
    """PyAV prints what a callback raises, so a part that fails is left empty, and `fault` says why."""

    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds, self.fault = url, seconds, ""
        self._passwords, self._opener = request.HTTPPasswordMgrWithDefaultRealm(), request.OpenerDirector()
        for handler in (  # none for `file:`, which a server must not make us read
            request.ProxyHandler(),
            request.UnknownHandler(),
            request.DataHandler(),
            request.HTTPHandler(),
            request.HTTPSHandler(context=tls.python_context()),
            request.HTTPCookieProcessor(),
            request.HTTPRedirectHandler(),
            request.HTTPDigestAuthHandler(self._passwords),
            request.HTTPBasicAuthHandler(self._passwords),
            request.HTTPDefaultErrorHandler(),
            request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def open(self) -> Any:
        options = {"protocol_whitelist": "none", "http_persistent": "0", "http_multiple": "0"}
        arguments: dict[str, Any] = {"metadata_errors": "replace", "timeout": self._seconds}
        return av.open(self._url, "r", "hls", options, io_open=self._part, **arguments)

    def note(self, error: Exception) -> None:
        """An error's own text may quote the URL."""
        cause = getattr(error, "reason", None)
        if isinstance(cause, ssl.SSLCertVerificationError):
            self.fault = f"a certificate was refused ({cause.verify_message.rstrip('.')}). {tls.HOW_TO_TRUST}"
        elif isinstance(error, HTTPError):
            self.fault = f"a part of its playlist was answered with status {error.code}"
            error.close()
        else:
            cause = cause if isinstance(cause, OSError) else error
            why = getattr(cause, "strerror", None) or type(cause).__name__
            self.fault = f"a part of its playlist cannot be fetched ({why})"

    def _part(self, url: str, _flags: int, options: Mapping[str, str]) -> Any:
        try:
            with_key = re.match(r"crypto[+:]", url)
            response = self._get(url[with_key.end() :] if with_key else url, options)
            start = response.read(len(_MARK))
            if start != _MARK and not with_key:
                return _Segment(start, response, self)
            with response:
                whole = start + response.read(_MOST_WHOLE_BYTES)
            if with_key:
                return io.BytesIO(_decrypted(whole, options["key"], options["iv"]))
            # FFmpeg is not told of a redirect, so it would start relative links from the wrong place.
            text = _LINK.sub(
                lambda link: urljoin(response.url, link[0].strip()), whole.decode(errors="replace")
            )
            return io.BytesIO(text.encode())
        except _FAULTS as error:
            self.note(error)
            return io.BytesIO()

    def _get(self, url: str, options: Mapping[str, str]) -> Any:
        parts = urlsplit(url)
        if parts.username is not None:
            host = parts.netloc.rpartition("@")[2]
            user, password = unquote(parts.username), unquote(parts.password or "")
            self._passwords.add_password(None, f"{parts.scheme}://{host}", user, password)
            url = parts._replace(netloc=host).geturl()
        asking = request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"))
        if end := int(options.get("end_offset", 0)):
            asking.add_header("Range", f"bytes={options['offset']}-{end - 1}")
        response = self._opener.open(asking, timeout=self._seconds)
        if end and int(options["offset"]) and response.status != HTTPStatus.PARTIAL_CONTENT:
            raise HTTPError(url, response.status, "", response.headers, response)
        return response


class _Segment:
    """It is read as it arrives."""

    def __init__(self, start: bytes, response: Any, playlist: Playlist) -> None:
        self._start, self._response, self._playlist = io.BytesIO(start), response, playlist
        self.close = response.close

    def read(self, size: int) -> bytes:
        try:
            return self._start.read(size) or self._response.read1(size)
        except _FAULTS as error:
            self._playlist.note(error)
            return b""


def _decrypted(content: bytes, key: str, iv: str) -> bytes:
    url = f"crypto:data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
    with av.open(url, "r", "data", {"key": key, "iv": iv}) as container:
        return b"".join(map(bytes, container.demux()))
