"""A process that runs inference beside the first."""

import asyncio
import functools
import os
from typing import Any

from trtbuild.runtime.device.gpu import select_gpus
from trtbuild_api.http.direct import with_direct_routes
from trtbuild_api.http.processes.link import FIRST, Link, Peers
from trtbuild_api.http.processes.relay import hand_over
from trtbuild_api.http.server import Process
from trtbuild_api.service import observe
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.settings import Settings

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

    def __init__(self, settings: Settings, peers: Peers) -> None:
        self.inference = InferenceService(settings, select_gpus(settings.device), _FirstsCatalog(peers))
        self.app = with_direct_routes(self.inference, functools.partial(hand_over, peers))
        self._peers = peers

    async def start(self) -> None:
        handlers: dict[str, Any] = {
            "metrics": self._metrics,
            "load": lambda _, engine_id: self.inference.engines.load(engine_id),
        }
        self._answering = await self._peers.answer(handlers)
        self._refreshing = asyncio.create_task(self._keep_fresh())

    async def stop(self) -> None:
        self._refreshing.cancel()
        self._answering.close()
        await self.inference.engines.close()

    async def _metrics(self, _: Link) -> tuple[int, list[Any]]:
        return os.getpid(), list(observe.REGISTRY.collect())

    async def _keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self.inference.engines.follow_changes()
