"""How a WebSocket offers its key, and how it is told of an error."""

import base64
from contextlib import suppress

from starlette.types import Scope
from starlette.websockets import WebSocket, WebSocketState

from trtbuild_api.http.context import context_of
from trtbuild_api.http.errors import error_message

_PROTOCOL, _KEY_PREFIX = "trtbuild", "bearer."


def headers_with_key(scope: Scope) -> dict[bytes, bytes]:
    """A browser cannot set a header, so it offers its key as a subprotocol."""
    headers = dict(scope["headers"])
    for offered in scope["subprotocols"]:
        if offered.startswith(_KEY_PREFIX):
            with suppress(ValueError):
                key = base64.urlsafe_b64decode(offered.removeprefix(_KEY_PREFIX) + "==")
                headers.setdefault(b"authorization", b"Bearer " + key)
    return headers


async def accept(socket: WebSocket) -> None:
    await socket.accept(_PROTOCOL if _PROTOCOL in socket.scope["subprotocols"] else None)


async def end_with(socket: WebSocket, error: Exception, code: int | None = None) -> None:
    """It is accepted first, because a browser hides the reason of a refused handshake."""
    message = error_message(error)
    context_of(socket).status = message["status"]
    if socket.application_state == WebSocketState.CONNECTING:
        await accept(socket)
    await socket.send_json(message)
    await socket.close(code or 4000 + message["status"])
