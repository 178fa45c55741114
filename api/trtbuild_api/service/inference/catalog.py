"""What serving reads from the store, each kind on threads of its own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from trtbuild import Bundle
from trtbuild_api.service.schemas import Engine
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.bundles import open_bundle


class Catalog(Protocol):
    @property
    def revision(self) -> int:
        """Changes when a name or an engine has. Reading it never waits."""

    async def engines_of(self, ref: str) -> list[Engine]: ...

    async def bundle(self, engine_id: str) -> Bundle: ...


class StoreCatalog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._records, self._files = ThreadPoolExecutor(4, "records"), ThreadPoolExecutor(8, "bundles")

    @property
    def revision(self) -> int:
        return self._store.database.revision

    async def engines_of(self, ref: str) -> list[Engine]:
        return await asyncio.wrap_future(self._records.submit(self._store.engines.all_of, ref))

    async def bundle(self, engine_id: str) -> Bundle:
        return await asyncio.wrap_future(self._files.submit(open_bundle, self._store, engine_id))
