"""A process that runs inference beside the first. Its input gives its settings, and ends when it is to stop."""

import asyncio
import functools
import os
import pickle
import shutil
import socket
import sys
import threading
from typing import Any

from trtbuild.runtime.device.gpu import select_gpus
from trtbuild_api.http.direct import with_direct_routes
from trtbuild_api.http.processes.link import FIRST, Link, Peers
from trtbuild_api.http.processes.relay import hand_over
from trtbuild_api.http.server import Process, Server, bind
from trtbuild_api.service import observe
from trtbuild_api.service.inference.service import InferenceService

_REFRESH_SECONDS = 1


class _FirstsCatalog:
    """The catalog of the first process, whose methods are called there."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    @property
    def revision(self) -> int:
        return self._peers.revision[0]

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._peers.call, FIRST, "catalog", method)


class Follower(Process):
    """Answers inference requests itself, and hands every other to the first process."""

    def __init__(
        self, inference: InferenceService, peers: Peers, number: int, listener: socket.socket
    ) -> None:
        self.inference, self._peers, self._number, self._listener = inference, peers, number, listener
        self.app = with_direct_routes(inference, functools.partial(hand_over, peers))

    async def start(self) -> None:
        handlers: dict[str, Any] = {
            "metrics": self._metrics,
            "load": lambda _, engine_id: self.inference.engines.load(engine_id),
        }
        self._answering = await self._peers.answer(self._number, handlers)
        self._refreshing = asyncio.create_task(self._keep_fresh())
        self._listener.listen()
        await self._peers.call(FIRST, "ready", self._number)

    async def stop(self) -> None:
        self._refreshing.cancel()
        self._answering.close()
        await self.inference.engines.close()

    async def _metrics(self, _: Link) -> list[Any]:
        return list(observe.REGISTRY.collect())

    async def _keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self.inference.engines.follow_changes()


def main() -> None:
    first = os.getppid()
    settings, folder, number = pickle.load(sys.stdin.buffer)
    observe.configure_logging(is_first=False)
    listener = bind(settings, settings.port, joining=True)
    grpc_listener = None if settings.grpc_port is None else bind(settings, settings.grpc_port, joining=True)
    peers = Peers(folder)
    inference = InferenceService(settings, select_gpus(settings.device), _FirstsCatalog(peers))
    server = Server(Follower(inference, peers, number, listener), grpc_listener=grpc_listener)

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
