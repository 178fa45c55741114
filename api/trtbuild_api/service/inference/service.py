"""`InferenceService`: everything about serving that does not depend on the transport."""

from collections.abc import Sequence

from trtbuild.facade import Gpu
from trtbuild_api.service.inference.catalog import Catalog
from trtbuild_api.service.inference.pool import EnginePool
from trtbuild_api.service.inference.workshop import Workshop
from trtbuild_api.service.settings import Settings


class InferenceService:
    """Each of a server's processes has one. Use it from the event loop only."""

    def __init__(self, settings: Settings, gpus: Sequence[Gpu], catalog: Catalog) -> None:
        self.settings, self.gpus, self.catalog = settings, gpus, catalog
        self.device = ", ".join(f"cuda:{gpu.index}" for gpu in gpus) or "cpu"
        self.workshop = Workshop(settings)
        self.engines = EnginePool(catalog, settings, gpus, self.workshop)

    async def check_ready(self, *, with_catalog: bool = True) -> None:
        """Raises if a GPU cannot be used, or the engines cannot be looked up."""
        for gpu in self.gpus:
            gpu.check_health()
        if with_catalog:
            await self.catalog.check_ready()
