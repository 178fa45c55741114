"""A process that runs inference beside the first. Its input gives its settings, and ends when it is to stop."""

import asyncio
import os
import pickle
import shutil
import socket
import sys
import threading
from typing import Any

from starlette.types import Receive, Scope, Send

from trtbuild import Bundle
from trtbuild.facade import select_gpus
from trtbuild_api.http.gate import Gate
from trtbuild_api.http.processes.link import FIRST, Link, Meeting
from trtbuild_api.http.processes.relay import hand_over
from trtbuild_api.http.routes import inference, predict
from trtbuild_api.http.rules import Rules
from trtbuild_api.http.server import Server, bind
from trtbuild_api.http.state import FrontEnd
from trtbuild_api.service import observe
from trtbuild_api.service.schemas import Engine

_REFRESH_SECONDS = 1


class _FirstsCatalog:
    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting

    @property
    def revision(self) -> int:
        return self._meeting.revision[0]

    async def engines_of(self, ref: str) -> list[Engine]:
        return list(await self._meeting.call(FIRST, "engines", ref))

    async def bundle(self, engine_id: str) -> Bundle:
        bundle: Bundle = await self._meeting.call(FIRST, "bundle", engine_id)
        return bundle


class Follower:
    """An ASGI app."""

    def __init__(self, front: FrontEnd, meeting: Meeting, number: int, listener: socket.socket) -> None:
        self._front, self._meeting, self._number, self._listener = front, meeting, number, listener
        self._rules = Rules([inference.router, predict.router])
        self._gate = Gate(self, self._front, self._rules)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif self._rules.find(scope.get("method", ""), scope["path"])[0].is_inference:
            await self._gate(scope, receive, send)
        else:
            await hand_over(self._meeting, scope, receive, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        handlers: dict[str, Any] = {
            "metrics": self._metrics,
            "load": lambda _, engine_id: self._front.engines.load(engine_id),
        }
        answering = await self._meeting.answer(self._number, handlers)
        refreshing = asyncio.create_task(self._keep_fresh())
        self._listener.listen()
        await self._meeting.call(FIRST, "ready", self._number)
        await send({"type": "lifespan.startup.complete"})
        await receive()
        refreshing.cancel()
        answering.close()
        await self._front.engines.close()
        await send({"type": "lifespan.shutdown.complete"})

    async def _metrics(self, _: Link) -> list[Any]:
        return list(observe.REGISTRY.collect())

    async def _keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self._front.engines.follow_changes()


def main() -> None:
    first = os.getppid()
    settings, folder, number = pickle.load(sys.stdin.buffer)
    observe.configure_logging(is_first=False)
    listener = bind(settings, settings.port, joining=True)
    meeting = Meeting(folder)
    front = FrontEnd(settings, select_gpus(settings.device), _FirstsCatalog(meeting))
    server = Server(Follower(front, meeting, number, listener), settings, front.gpus, lambda: None)

    def stop_when_told() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True

    threading.Thread(target=stop_when_told, daemon=True).start()
    server.run([listener])
    if os.getppid() != first:  # it was killed
        shutil.rmtree(folder, ignore_errors=True)
    sys.exit(server.exit_status)


if __name__ == "__main__":
    main()
