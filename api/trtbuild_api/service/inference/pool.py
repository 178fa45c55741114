"""Engines are loaded on first use, and the least recently used make room for others."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from trtbuild.core.files import MIB
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.serving import Devices
from trtbuild_api.service import observe
from trtbuild_api.service.inference.catalog import Catalog
from trtbuild_api.service.inference.resolver import Resolver
from trtbuild_api.service.inference.served import Served
from trtbuild_api.service.inference.threads import ThreadPools
from trtbuild_api.service.settings import Settings

_CPU_BUDGET_BYTES = 4096 * MIB
_CLOSE_SECONDS = 10
_log = logging.getLogger("trtbuild_api.serving")


class EnginePool:
    """The engines that one process has loaded. Use it from the event loop only."""

    def __init__(
        self, catalog: Catalog, settings: Settings, gpus: Sequence[Gpu], threads: ThreadPools
    ) -> None:
        self._catalog, self._settings, self._threads = catalog, settings, threads
        default_budget = min((gpu.memory_bytes // 2 for gpu in gpus), default=_CPU_BUDGET_BYTES)
        self._budget = settings.share((settings.memory_budget_mb or 0) * MIB or default_budget)
        self._loaded: OrderedDict[str, Served] = OrderedDict()
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._deleted: set[str] = set()
        self._closing: set[asyncio.Future[None]] = set()
        resolver = Resolver(catalog, gpus, self._loaded.__contains__, self.drop)
        self.resolve, self.follow_changes = resolver.resolve, resolver.refresh
        self._loaders = ThreadPoolExecutor(8, "load")
        self._devices = Devices(gpus, gpu_jpeg=settings.gpu_jpeg)
        observe.LOADED_ENGINES.set_function(lambda: len(self._loaded))
        observe.LOADED_BYTES.set_function(self._used_bytes)
        observe.QUEUE_DEPTH.labels("engines").set_function(
            lambda: sum(s.waiting for s in list(self._loaded.values()))
        )

    async def load(self, engine_id: str) -> None:
        self.release(await self.acquire(engine_id))

    async def acquire(self, engine_id: str) -> Served:
        """It stays loaded until `release`."""
        if served := self._loaded.get(engine_id):
            self._loaded.move_to_end(engine_id)
            served.users += 1
            return served
        while engine_id not in self._loaded:
            if engine_id not in self._loading:
                self._loading[engine_id] = asyncio.create_task(self._load(engine_id))
            await asyncio.shield(self._loading[engine_id])  # others wait for it too
        return await self.acquire(engine_id)

    def release(self, served: Served) -> None:
        served.users -= 1
        if not served.users and (self._deleted or len(self._loaded) > 1):
            self._evict()

    def drop(self, engine_id: str) -> None:
        """Unload a deleted engine once its last request is done."""
        if engine_id in self._loaded or engine_id in self._loading:
            self._deleted.add(engine_id)
            self._evict()

    async def close(self) -> None:
        if self._loading:
            await asyncio.wait(self._loading.values(), timeout=_CLOSE_SECONDS)
        for engine_id in list(self._loaded):
            self._unload(engine_id)
        await asyncio.gather(*self._closing, return_exceptions=True)
        self._threads.close()

    async def _load(self, engine_id: str) -> None:
        try:
            bundle = await self._catalog.bundle(engine_id)
            self._evict(room_for=max(file.bytes for file in bundle.manifest.files.values()))
            await asyncio.gather(*self._closing, return_exceptions=True)
            sessions = await asyncio.wrap_future(self._loaders.submit(self._devices.load, bundle))
            self._loaded[engine_id] = Served(sessions, self._threads, self._settings)
            _log.info("Loaded %s on %s", engine_id, ", ".join(x.runner.device for x in sessions))
        finally:
            del self._loading[engine_id]

    def _used_bytes(self) -> int:
        return sum(served.memory_bytes for served in list(self._loaded.values()))

    def _evict(self, room_for: int = 0) -> None:
        """Never an engine in use, nor the latest alone: one that is over the budget still has to run."""
        excess = self._used_bytes() + room_for - self._budget
        latest = None if room_for else next(reversed(self._loaded), None)
        for engine_id, served in list(self._loaded.items()):
            if not served.users and (engine_id in self._deleted or (excess > 0 and engine_id != latest)):
                excess -= served.memory_bytes
                self._unload(engine_id)

    def _unload(self, engine_id: str) -> None:
        self._deleted.discard(engine_id)
        closing = asyncio.wrap_future(self._loaders.submit(self._loaded.pop(engine_id).close))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        _log.info("Unloaded %s", engine_id)
