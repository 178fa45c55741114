"""The half of a server that stores and builds engines. A server of named bundles never imports it."""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError

from trtbuild import Bundle
from trtbuild.runtime.device.gpu import Gpu
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.jobs.intake import Intake
from trtbuild_api.service.jobs.queue import BuildQueue
from trtbuild_api.service.jobs.watch import Watches
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.schemas import Engine, Page
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.bundles import open_bundle
from trtbuild_api.service.upgrades import mark_engines, report_unloadable

_READY_SECONDS = 5


class StoreCatalog:
    """The store's engines. Each kind of read has threads of its own, so that one which hangs holds up no other."""

    def __init__(self, store: Store, gpus: Sequence[Gpu]) -> None:
        self._store, self._gpus = store, gpus
        self._records, self._files = ThreadPoolExecutor(4, "records"), ThreadPoolExecutor(8, "bundles")
        self._checks = ThreadPoolExecutor(2, "ready")

    @property
    def revision(self) -> int:
        return self._store.database.revision

    async def engines_of(self, ref: str) -> list[Engine]:
        return await asyncio.wrap_future(self._records.submit(self._engines_of, ref))

    def _engines_of(self, ref: str) -> list[Engine]:
        mark_engines(engines := self._store.engines.all_of(ref), self._gpus)
        return engines

    async def bundle(self, engine_id: str) -> Bundle:
        return await asyncio.wrap_future(self._files.submit(open_bundle, self._store, engine_id))

    async def page(
        self, cursor: int | None, limit: int, name: str | None = None, tags: Collection[str] = ()
    ) -> Page[Engine]:
        page = await asyncio.to_thread(self._store.engines.page, cursor, limit, name, tags)
        await asyncio.to_thread(mark_engines, page.items, self._gpus)
        return page

    async def check_ready(self) -> None:
        try:
            counting = asyncio.wrap_future(self._checks.submit(self._store.builds.count_queued))
            await asyncio.wait_for(counting, _READY_SECONDS)
        except (SQLAlchemyError, TimeoutError) as error:
            raise UnavailableError("The database cannot be read.") from error


class BuildService:
    """The store, the queue of jobs, and the inference service on that store's engines."""

    def __init__(self, settings: Settings, gpus: Sequence[Gpu]) -> None:
        self.gpus, self.store = gpus, Store(settings)
        self.inference = InferenceService(settings, gpus, StoreCatalog(self.store, gpus))
        self.builds = BuildQueue(self.store, settings)
        self.intake = Intake(self.store, settings, gpus[0].target if gpus else None, self.builds.handover)
        self.watches = Watches(self.store.journal)

    async def start(self) -> None:
        self.builds.start(after_poll=self.inference.engines.follow_changes)
        with suppress(UnavailableError):
            await asyncio.to_thread(report_unloadable, self.store, self.gpus)
