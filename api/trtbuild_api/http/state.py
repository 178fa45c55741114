"""The parts that the routes share."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request

from trtbuild.facade import Gpu, select_gpus
from trtbuild_api.http.exchange import exchange_of
from trtbuild_api.http.processes.followers import Followers
from trtbuild_api.service.inference.catalog import Catalog, StoreCatalog
from trtbuild_api.service.inference.pool import EnginePool
from trtbuild_api.service.inference.workshop import Workshop
from trtbuild_api.service.jobs.intake import Intake
from trtbuild_api.service.jobs.queue import BuildQueue
from trtbuild_api.service.jobs.watch import Watches
from trtbuild_api.service.problems import NotFoundError
from trtbuild_api.service.schemas import Engine
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store


class FrontEnd:
    """What inference needs. Each of a server's processes has one."""

    def __init__(self, settings: Settings, gpus: Sequence[Gpu], catalog: Catalog) -> None:
        self.settings, self.gpus, self.catalog = settings, gpus, catalog
        self.device = ", ".join(f"cuda:{gpu.index}" for gpu in gpus) or "cpu"
        self.workshop = Workshop(settings)
        self.engines = EnginePool(catalog, settings, gpus, self.workshop)


class Service(FrontEnd):
    def __init__(self, settings: Settings) -> None:
        gpus = select_gpus(settings.device)  # before anything else: a missing GPU stops the start
        self.store = Store(settings)
        super().__init__(settings, gpus, StoreCatalog(self.store))
        self.intake = Intake(self.store, settings, self.gpus[0].target if self.gpus else None)
        self.builds = BuildQueue(self.store, settings)
        self.watches = Watches(self.store.journal)
        self.followers = Followers(settings, self.catalog)

    def drain(self) -> None:
        """The server has stopped taking requests, and is about to wait for those that it has."""
        self.followers.drain()
        self.watches.drain()

    async def stop(self) -> None:
        await self.followers.stop()
        await self.builds.stop()
        await self.engines.close()
        self.store.close()


def front_of(request: Request) -> FrontEnd:
    """For the inference routes, which skip FastAPI's dependency solver."""
    front: FrontEnd = request.scope["front"]
    return front


async def engine_for(request: Request) -> Engine:
    """The one that the path's `ref` and `version` name."""
    parameters = request.path_params
    engine = await front_of(request).engines.resolve(ref := parameters["ref"])
    # Many clients always ask for version 1.
    if (version := parameters.get("version", "1")) not in ("1", engine.id):
        raise NotFoundError(f"{ref} has no version {version[:80]!r}. Its version is {engine.id}.")
    if request.scope["method"] == "POST":
        exchange_of(request).name = ref if ref != engine.id else next(iter(engine.names), "(unnamed)")
    return engine


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Running = Annotated[Service, Depends(_service)]
