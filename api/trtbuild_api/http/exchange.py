"""One request as the gate follows it: its body's size and pace, the memory that it holds, and its answer."""

import asyncio
import io

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Send

from trtbuild.facade import MIB
from trtbuild_api.http.rules import Rule
from trtbuild_api.service.deadlines import Deadlines
from trtbuild_api.service.problems import OverloadError
from trtbuild_api.service.settings import Settings

_NO_SNIFFING = (b"x-content-type-options", b"nosniff")


class Room:
    """What the requests of one process share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.requests = self.bytes = 0
        self.most_requests = settings.share(settings.max_queued_requests)
        self.most_bytes = settings.share(settings.max_queued_mb * MIB)
        self.silences = Deadlines(settings.max_quiet_seconds)


class Exchange:
    status = 0
    name: str | None = None
    """The engine's name, for the metrics."""
    _received = _held = 0
    _has_body = _went_quiet = False

    def __init__(
        self, room: Room, rule: Rule, headers: dict[bytes, bytes], own_id: bytes, receive: Receive, send: Send
    ) -> None:
        self.headers = headers
        self._room, self._rule, self._id, self._receive, self._send = room, rule, own_id, receive, send
        self._most_bytes = (getattr(room.settings, rule.limit) if rule.limit else 1) * MIB

    def check_size(self, size: int) -> None:
        if size > self._most_bytes:
            limit = self._room.settings.describe(self._rule.limit) if self._rule.limit else "the limit of 1"
            raise HTTPException(413, f"The request's body in MiB is over {limit}.")

    def hold(self, size: int, *, or_refuse: bool = True) -> None:
        """Count memory against the budget until the answer is sent. A request that is alone always fits."""
        room = self._room
        self._held += size
        room.bytes += size
        if or_refuse and size and self._held < room.bytes > room.most_bytes:
            raise OverloadError(
                f"Requests in progress hold more MiB than {room.settings.describe('max_queued_mb')}."
            )

    def close(self) -> None:
        self._room.bytes -= self._held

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

    async def receive(self) -> Message:
        if self._has_body:  # this waits for the client to leave, which may take any time
            return await self._receive()
        silences, task = self._room.silences, asyncio.current_task()
        assert task is not None

        def give_up() -> None:
            self._went_quiet = True
            task.cancel()

        silences.start(give_up)
        try:
            message = await self._receive()
        except asyncio.CancelledError:
            if not self._went_quiet or task.uncancel():
                raise
            limit = self._room.settings.describe("max_quiet_seconds")
            detail = f"The request's body stopped arriving for more seconds than {limit}."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        finally:
            silences.cancel(give_up)
        if message["type"] == "http.request":
            self._has_body = not message.get("more_body")
            self._received += (size := len(message.get("body", b"")))
            self.check_size(self._received)
            if not self._rule.is_upload:
                self.hold(size)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self._id), _NO_SNIFFING]
        await self._send(message)


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange
