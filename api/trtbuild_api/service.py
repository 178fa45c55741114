"""The parts that the routes share."""

from typing import Annotated

from fastapi import Depends, Request

from trtbuild.facade import select_gpus
from trtbuild_api.jobs.intake import Intake
from trtbuild_api.jobs.queue import BuildQueue
from trtbuild_api.serving.pool import EnginePool
from trtbuild_api.settings import Settings
from trtbuild_api.store import Store


class Service:
    def __init__(self, settings: Settings) -> None:
        self.gpus = select_gpus(settings.device)  # before anything else: a missing GPU stops the start
        self.device = ", ".join(f"cuda:{gpu.index}" for gpu in self.gpus) or "cpu"
        self.settings = settings
        self.store = Store(settings)
        self.intake = Intake(self.store, settings, self.gpus[0].target if self.gpus else None)
        self.builds = BuildQueue(self.store, settings)
        self.engines = EnginePool(self.store, settings, self.gpus)

    async def stop(self) -> None:
        await self.builds.stop()
        await self.engines.close()
        self.store.close()


def service_of(request: Request) -> Service:
    """For the inference routes, which skip FastAPI's dependency solver for speed."""
    service: Service = request.app.state.service
    return service


async def _service(request: Request) -> Service:
    return service_of(request)


Running = Annotated[Service, Depends(_service)]
