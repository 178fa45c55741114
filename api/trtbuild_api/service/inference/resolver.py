"""Find the engine of an id or a name. A loaded engine keeps answering while the database does not."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trtbuild.runtime.device.gpu import Gpu
from trtbuild.serving import plan_fit
from trtbuild_api.service.inference.catalog import Catalog
from trtbuild_api.service.problems import NotFoundError, UnavailableError
from trtbuild_api.service.schemas import Engine

_MOST_REMEMBERED = 4096
_PATIENCE_SECONDS = 0.7
"""How long a loaded engine's request waits to learn whether its name has moved."""


class _Lookup(NamedTuple):
    task: asyncio.Task[Engine]
    revision: int
    overdue_at: float


class Resolver:
    """A cache of lookups in the catalog, good until its revision changes. Use it from the event loop only."""

    def __init__(
        self,
        catalog: Catalog,
        gpus: Sequence[Gpu],
        is_loaded: Callable[[str], bool],
        on_missing: Callable[[str], None],
    ) -> None:
        self._catalog, self._gpus, self._is_loaded, self._on_missing = catalog, gpus, is_loaded, on_missing
        self._known: dict[str, tuple[Engine, int]] = {}
        self._lookups: dict[str, _Lookup] = {}

    async def resolve(self, ref: str) -> Engine:
        """The engine of `ref` that suits this machine."""
        revision = self._catalog.revision
        engine, known_at = self._known.get(ref, (None, -1))
        if engine and known_at == revision:
            return engine
        lookup = self._lookups.get(ref)
        if lookup is None or lookup.revision != revision:
            task = asyncio.create_task(self._look_up(ref, revision))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be waiting
            lookup = self._lookups[ref] = _Lookup(task, revision, time.monotonic() + _PATIENCE_SECONDS)
        if engine and self._is_loaded(engine.id):
            if (patience := lookup.overdue_at - time.monotonic()) > 0:
                await asyncio.wait([lookup.task], timeout=patience)
            if not lookup.task.done():
                return engine
        return await asyncio.shield(lookup.task)

    async def refresh(self) -> None:
        """Look again at what loaded engines answer to, so that an outage finds no stale name among them."""
        refs = [ref for ref, (engine, _) in self._known.items() if self._is_loaded(engine.id)]
        await asyncio.gather(*map(self.resolve, refs), return_exceptions=True)

    async def _look_up(self, ref: str, revision: int) -> Engine:
        try:
            engine = best_for(self._gpus, await self._catalog.engines_of(ref))
        except NotFoundError:
            self._known.pop(ref, None)
            self._on_missing(ref)  # another process may have deleted it
            raise
        except UnavailableError:  # a loaded one stands until the database is back, which changes the revision
            if ref not in self._known or not self._is_loaded((engine := self._known[ref][0]).id):
                raise
        finally:
            if (latest := self._lookups.get(ref)) and latest.revision == revision:
                del self._lookups[ref]
        if len(self._known) > _MOST_REMEMBERED:
            self._known = {key: kept for key, kept in self._known.items() if self._is_loaded(kept[0].id)}
        for key in (ref, engine.id):
            if self._known.get(key, (None, -1))[1] <= revision:  # a later lookup may have ended first
                self._known[key] = engine, revision
        return engine


def best_for(gpus: Sequence[Gpu], engines: Sequence[Engine]) -> Engine:
    return max(engines, key=lambda engine: plan_fit(engine.manifest, gpus))
