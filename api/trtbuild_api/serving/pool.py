"""Engines are loaded on first use, and the least recently used make room for others."""

import asyncio
import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from trtbuild.facade import MIB, Devices, Gpu, plan_fit
from trtbuild_api import observe
from trtbuild_api.problems import NotFoundError, UnavailableError
from trtbuild_api.schemas import Engine
from trtbuild_api.serving.served import Served
from trtbuild_api.settings import Settings
from trtbuild_api.store import Store
from trtbuild_api.store.bundles import open_bundle

Done = TypeVar("Done")
_CPU_BUDGET_BYTES = 4096 * MIB
_MOST_REMEMBERED = 4096
_log = logging.getLogger("trtbuild_api.serving")


class EnginePool:
    """Use it from the event loop only."""

    def __init__(self, store: Store, settings: Settings, gpus: Sequence[Gpu]) -> None:
        self._store, self._settings, self._gpus = store, settings, gpus
        default_budget = min((gpu.memory_bytes // 2 for gpu in gpus), default=_CPU_BUDGET_BYTES)
        self._budget = settings.memory_budget_mb * MIB if settings.memory_budget_mb else default_budget
        self._loaded: OrderedDict[str, Served] = OrderedDict()
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._deleted: set[str] = set()
        self._closing: set[asyncio.Future[None]] = set()
        self._resolved: dict[str, tuple[Engine, int]] = {}
        self._decoding = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "decode")
        self._devices = Devices(gpus, gpu_jpeg=settings.gpu_jpeg)
        observe.LOADED_ENGINES.set_function(lambda: len(self._loaded))
        observe.LOADED_BYTES.set_function(self._used_bytes)
        observe.QUEUE_DEPTH.labels("engines").set_function(
            lambda: sum(s.waiting for s in list(self._loaded.values()))
        )

    async def resolve(self, ref: str) -> Engine:
        """The engine of `ref` that suits this machine, remembered until a name or an engine next changes."""
        revision = self._store.database.revision
        engine, resolved_at = self._resolved.get(ref, (None, -1))
        if engine and resolved_at == revision:
            return engine
        try:
            engine = best_for(self._gpus, await asyncio.to_thread(self._store.engines.all_of, ref))
        except NotFoundError:
            self._resolved.pop(ref, None)
            self.drop(ref)  # another replica may have deleted it
            raise
        except UnavailableError:
            if (
                engine is None or engine.id not in self._loaded
            ):  # a loaded one stands until the database is back
                raise
        if len(self._resolved) > _MOST_REMEMBERED:
            self._resolved = {key: kept for key, kept in self._resolved.items() if kept[0].id in self._loaded}
        self._resolved[ref] = self._resolved[engine.id] = engine, revision
        return engine

    async def follow_changes(self) -> None:
        """Look again at what loaded engines answer to, so that an outage finds no stale name among them."""
        for ref, (engine, _) in list(self._resolved.items()):
            if engine.id in self._loaded:
                with suppress(NotFoundError):
                    await self.resolve(ref)

    async def off_loop(self, work: Callable[[], Done]) -> Done:
        """Not on the default threads, which a database that hangs can fill."""
        return await asyncio.get_running_loop().run_in_executor(self._decoding, work)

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
        await asyncio.gather(*self._loading.values(), return_exceptions=True)
        for engine_id in list(self._loaded):
            self._unload(engine_id)
        await asyncio.gather(*self._closing, return_exceptions=True)
        self._decoding.shutdown()

    async def _load(self, engine_id: str) -> None:
        try:
            bundle = await asyncio.to_thread(open_bundle, self._store, engine_id)
            self._evict(room_for=len(bundle.plan))
            await asyncio.gather(*self._closing, return_exceptions=True)
            replicas = await asyncio.to_thread(self._devices.load, bundle)
            self._loaded[engine_id] = Served(replicas, self._decoding, self._settings.max_pixels)
            _log.info("Loaded %s on %s", engine_id, ", ".join(x.pipeline.device for x in replicas))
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
        closing = asyncio.get_running_loop().run_in_executor(None, self._loaded.pop(engine_id).close)
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        _log.info("Unloaded %s", engine_id)


def best_for(gpus: Sequence[Gpu], engines: Sequence[Engine]) -> Engine:
    return max(engines, key=lambda engine: plan_fit(engine.manifest, gpus))
