"""One HTTP request in progress: its admission, the limits on its query and its body, and its answer's status."""

import io
from collections.abc import Awaitable, Sequence
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import Message, Receive, Send

from trtbuild import InputError
from trtbuild.core.aliases import in_place_of
from trtbuild.core.errors import LimitError
from trtbuild.core.files import MIB
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import StalledError

BODY_LIMIT = "x-body-limit"
"""A key of a route's `openapi_extra`: the setting that bounds its body in MiB. Without it, the bound is 1."""
UPLOAD_LIMIT = "max_upload_mb"
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")


class RequestContext:
    """`receive` and `send` stand in for ASGI's. A WebSocket has one too, and uses neither."""

    def __init__(
        self,
        service: InferenceService,
        headers: dict[bytes, bytes],
        request_id: bytes,
        receive: Receive,
        send: Send,
    ) -> None:
        self.service, self.admission, self.headers = service, service.admit(), headers
        self._id, self._receive, self._send = request_id, receive, send
        self._limit: str | None = None
        self.status, self._most_bytes, self._received, self._has_body = 0, MIB, 0, False

    def check(self, route: APIRoute, query: bytes) -> None:
        """Refuse a query parameter that the route does not take, and a body that is announced as too large."""
        extra = route.openapi_extra or {}
        if limit := extra.get(BODY_LIMIT):
            self._limit, self._most_bytes = limit, getattr(self.service.settings, limit) * MIB
        if query:
            names = [parameter.alias for parameter in route.dependant.query_params]
            names += [
                parameter["name"] for parameter in extra.get("parameters", ()) if parameter["in"] == "query"
            ]
            check_query(query, names, " Send options and the name as form fields." * (limit == UPLOAD_LIMIT))
        if int(self.headers.get(b"content-length", 0)) > self._most_bytes:
            raise self._too_large()

    def _too_large(self) -> LimitError:
        limit = self.service.settings.describe(self._limit) if self._limit else "the limit of 1"
        return LimitError(f"The request's body in MiB is over {limit}.")

    async def body(self) -> bytes:
        message = await self.receive()
        if self._has_body:
            return message.get("body", b"")  # type: ignore[no-any-return]
        whole = io.BytesIO()  # joining chunks would need the memory twice
        while message["type"] == "http.request":
            whole.write(message.get("body", b""))
            if self._has_body:
                return whole.getvalue()
            message = await self.receive()
        raise ClientDisconnect

    async def body_into(self, buffer: memoryview) -> None:
        """For a buffer of the Content-Length."""
        message = await self.receive(buffer)
        while not self._has_body:
            if message["type"] != "http.request":
                raise ClientDisconnect
            message = await self.receive()

    async def receive(self, *into: memoryview) -> Message:
        message = await self._receive(*into)
        if "stalled" in message:
            limit = self.service.settings.describe("max_quiet_seconds")
            raise StalledError(f"The request's body stopped arriving for more seconds than {limit}.")
        if message["type"] == "http.request":
            self._has_body = not message.get("more_body")
            self._received += (size := message.get("size") or len(message.get("body", b"")))
            if self._received > self._most_bytes:
                raise self._too_large()
            if self._limit != UPLOAD_LIMIT:  # which goes to disk
                self.admission.hold(size)
        return message

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self._id), _NO_SNIFFING]
        return self._send(message)


def check_query(query: bytes, names: Sequence[str], advice: str = "") -> None:
    for name, _ in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if name not in names:
            advice = f" {in_place_of(name, names)}".rstrip() or advice
            raise InputError(
                f"{name[:80]!r} is not a query parameter. This route takes {', '.join(names) or 'none'}.{advice}"
            )


def context_of(connection: HTTPConnection) -> RequestContext:
    context: RequestContext = connection.scope["context"]
    return context


async def check_request(connection: HTTPConnection) -> None:
    """`RequestContext.check`, as a dependency of FastAPI's routes."""
    if isinstance(route := connection.scope["route"], APIRoute):
        context_of(connection).check(route, connection.scope["query_string"])


async def _service(connection: HTTPConnection) -> InferenceService:
    return context_of(connection).service


Inference = Annotated[InferenceService, Depends(_service)]
