"""A request that one process holds and another answers. Its ASGI messages cross as they are, when asked for."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtbuild_api.http.errors import as_response
from trtbuild_api.http.processes.link import FIRST, Link, Peers
from trtbuild_api.service.problems import UnavailableError, problem_for

_WANT = "want"


async def hand_over(peers: Peers, scope: Scope, receive: Receive, send: Send) -> None:
    """A follower's side: have the first process answer this request."""

    async def fetch() -> None:
        with suppress(OSError):
            await link.send(await receive())

    has_begun, fetching = False, list[asyncio.Task[None]]()
    try:
        async with peers.calling(FIRST, "request", scope) as link:
            while message := await link.receive():
                if message == _WANT:
                    fetching = [asyncio.create_task(fetch())]
                else:
                    has_begun = True
                    await send(message)
    except UnavailableError as error:
        if not has_begun:
            await as_response(problem_for(error))(scope, receive, send)
    finally:
        for task in fetching:
            task.cancel()


async def take_over(app: ASGIApp, link: Link, scope: Scope) -> None:
    """The first process's side: run a follower's request through `app`."""
    wanted: asyncio.Task[Message] | None = None

    async def ask() -> Any:
        try:
            await link.send(_WANT)
            return await link.receive()
        except OSError:
            return {"type": f"{scope['type']}.disconnect"}

    async def receive() -> Message:
        nonlocal wanted
        asking = wanted = wanted or asyncio.create_task(ask())
        message = await asyncio.shield(asking)  # a reader that gives up leaves the message for the next
        wanted = None
        return message

    async def send(message: Message) -> None:
        with suppress(OSError):
            await link.send(message)

    try:
        await app(scope, receive, send)
    finally:
        if wanted:
            wanted.cancel()
