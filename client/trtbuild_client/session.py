"""Requests, their time limits and retries, and the errors that they end in."""

import itertools
import json
import os
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from ssl import PROTOCOL_TLS_CLIENT, SSLContext
from typing import Any, ClassVar, TypeVar
from urllib.parse import quote

import httpx

from trtbuild_client import errors
from trtbuild_client.schema_base import Record
from trtbuild_client.wires import Socket, Wire

T = TypeVar("T")
AnyRecord = TypeVar("AnyRecord", bound=Record)
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.25, 8.0, 60.0


class Session:
    """The connections to one server, with their key, time limit and retries."""

    def __init__(
        self,
        wire: type[Wire],
        url: str,
        api_key: str | None,
        timeout: float | None,
        retries: int,
        ssl: SSLContext | None,
        trust_env: bool,
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError("The server's URL must start with http:// or https://.")
        if retries < 0 or (timeout is not None and timeout <= 0):
            raise ValueError("retries must be 0 or more, and timeout above 0 or None.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):  # httpx's own message would quote the key
            raise ValueError("The API key must be one line of ASCII text.")
        self.timeout, self._retries, self._ssl, self._trust_env = timeout, retries, ssl, trust_env
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.wire = wire(
            base_url=url,
            headers=self._headers,
            timeout=timeout,
            # Loading the certificate authorities is slow, and plain HTTP has no use for them.
            verify=ssl or url.lower().startswith("https") or SSLContext(PROTOCOL_TLS_CLIENT),
            trust_env=trust_env,
            # The server closes a connection after 5 idle seconds, and a request sent just then is lost.
            limits=httpx.Limits(max_connections=100, keepalive_expiry=2),
        )
        self.address = self.wire.http.base_url.netloc.decode()

    async def retrying(self, attempt: Callable[[], Awaitable[T]], *, repeatable: bool) -> T:
        """After a 503 or a cut, the server may have acted, so only a `repeatable` request is sent again."""
        for done in itertools.count():
            try:
                return await attempt()
            except (errors.OverloadError, errors.UnavailableError, errors.TransportError) as error:
                is_safe = repeatable or isinstance(error, errors.OverloadError | errors.ConnectError)
                asked = (error.retry_after or 0) if isinstance(error, errors.ServiceError) else 0
                if not is_safe or done >= self._retries or asked > _LONGEST_RETRY_AFTER:
                    raise
            pause = min(_FIRST_PAUSE * 2 ** min(done, 10), _LONGEST_PAUSE)
            await self.wire.sleep(max(asked, pause) * random.uniform(1, 1.25))
        raise AssertionError

    @asynccontextmanager
    async def open(
        self, method: str, path: str, query: Mapping[str, Any] | None = None, **request: Any
    ) -> AsyncGenerator[httpx.Response]:
        """One attempt, whose body is still to be read."""
        try:
            async with self.wire.open(method, path, params=given(query or {}), **request) as response:
                if not response.is_success:
                    raise refusal(response.status_code, response.headers, await self.body(response))
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise self._unreachable(error) from error
        except httpx.TimeoutException as error:
            raise self.silence() from error
        except httpx.RequestError as error:
            raise self.cut(error) from error

    async def body(self, response: httpx.Response) -> bytes:
        return b"".join([chunk async for chunk in self.wire.chunks(response)])

    async def lines(self, response: httpx.Response) -> AsyncGenerator[bytes]:
        """Whole lines only. httpx's own would also split at a U+2028 in a class name."""
        rest = b""
        async for chunk in self.wire.chunks(response):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                yield line

    async def fetch(
        self, method: str, path: str, *, repeatable: bool = False, **request: Any
    ) -> tuple[bytes, httpx.Headers]:
        async def attempt() -> tuple[bytes, httpx.Headers]:
            async with self.open(method, path, **request) as response:
                return await self.body(response), response.headers

        return await self.retrying(attempt, repeatable=repeatable or method == "GET")

    async def record(self, kind: type[AnyRecord], method: str, path: str, **request: Any) -> AnyRecord:
        body, _ = await self.fetch(method, path, **request)
        with understanding():
            return kind.model_validate_json(body)

    @asynccontextmanager
    async def connect(self, path: str, query: Mapping[str, Any]) -> AsyncGenerator[Socket]:
        from websockets.exceptions import InvalidStatus, WebSocketException

        url = self.wire.http.build_request("GET", path, params=given(query)).url
        settings = {
            "additional_headers": self._headers,
            "proxy": self._trust_env or None,
            "compression": None,  # images are compressed already
            "max_size": None,
            "ping_timeout": self.timeout,
            "close_timeout": min(self.timeout or 10, 10),
        } | ({"ssl": self._ssl} if self._ssl and url.scheme == "https" else {})
        connecting = self.wire.connect(str(url).replace("http", "ws", 1), self.timeout, **settings)
        async with AsyncExitStack() as stack:
            try:
                socket = await stack.enter_async_context(connecting)
            except InvalidStatus as error:
                headers = httpx.Headers(list(error.response.headers.raw_items()))
                raise refusal(error.response.status_code, headers, bytes(error.response.body)) from None
            except TimeoutError as error:
                raise self.silence() from error
            except (OSError, WebSocketException) as error:
                raise self._unreachable(error) from error
            yield socket

    def silence(self) -> errors.TimeLimitError:
        return errors.TimeLimitError(
            f"{self.address} was silent for {self.timeout} s. If it is only busy, raise the client's timeout."
        )

    def cut(self, cause: object) -> errors.TransportError:
        return errors.TransportError(
            f"The connection to {self.address} was lost: {str(cause) or repr(cause)}"
        )

    def _unreachable(self, cause: Exception) -> errors.ConnectError:
        return errors.ConnectError(
            f"Cannot connect to {self.address}: {cause!r}. Is the service running there?"
        )


class Calls:
    """The base of both clients, and of each group of routes."""

    _wire: ClassVar[type[Wire]]

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float | None = 120,
        retries: int = 5,
        ssl: SSLContext | None = None,
        trust_env: bool = True,
    ) -> None:
        """`url` and `api_key` default to `TRTBUILD_URL` and `TRTBUILD_API_KEY`.

        `timeout` is how many seconds the server may stay silent. `trust_env=False` ignores `HTTP_PROXY`.
        """
        url = url or os.environ.get("TRTBUILD_URL") or "http://localhost:8000"
        api_key = os.environ.get("TRTBUILD_API_KEY") if api_key is None else api_key
        self._session = Session(self._wire, url, api_key, timeout, retries, ssl, trust_env)


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def segment(text: str) -> str:
    """A name as one part of a URL's path. The server decodes a path before routing, so a slash is refused."""
    if not isinstance(text, str):
        raise TypeError(f"Give a name or an id as text, not a {type(text).__name__}.")
    if "/" in text or text in ("", ".", ".."):
        raise ValueError(f"{text!r:.80} is not a name or an id.")
    return quote(text, safe="")


@contextmanager
def understanding() -> Generator[None]:
    """Raises `AnswerError` if the block cannot read the server's answer."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise errors.AnswerError(
            f"The answer is not a trtbuild service's. Check the URL. {type(error).__name__}: {str(error)[:300]}"
        ) from error


def checked(message: Any, request_id: str | None = None) -> Any:
    """A video or a stream has its status by the time that it fails, so it sends the error as a message."""
    if "error" in message:
        raise errors.error_for(message["status"], message["error"], request_id)
    return message


def refusal(status: int, headers: httpx.Headers, body: bytes) -> errors.ServiceError:
    try:
        detail = str(json.loads(body)["detail"])
    except (ValueError, LookupError, TypeError):  # a proxy's own page
        detail = body[:300].decode(errors="replace").strip() or httpx.codes.get_reason_phrase(status)
    if "location" in headers:
        detail = f"The server redirects to {headers['location']}. Give the client that server's URL."
    retry_after = _seconds(headers.get("retry-after", ""))
    return errors.error_for(status, detail, headers.get("x-request-id"), retry_after)


def _seconds(retry_after: str) -> float | None:
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return None
