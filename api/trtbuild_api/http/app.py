"""The HTTP application."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from fastapi import Depends, FastAPI

from trtbuild import InputError, TrtbuildError, __version__
from trtbuild.core.install import require_full_install
from trtbuild.runtime.device.gpu import select_gpus
from trtbuild_api.http.access import accepted_scopes
from trtbuild_api.http.context import check_request
from trtbuild_api.http.direct import with_direct_routes
from trtbuild_api.http.errors import DOCUMENTED, install_handlers
from trtbuild_api.http.middleware import RequestMiddleware
from trtbuild_api.http.processes.followers import Followers
from trtbuild_api.http.processes.link import Peers
from trtbuild_api.http.routes import BUILDING, SERVING, UNCHECKED
from trtbuild_api.http.server import Process
from trtbuild_api.service.inference.catalog import BundleCatalog
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.settings import Settings


class Application(Process):
    """A server's first process: its services, and the ASGI app in front of them.

    With `bundles` it serves only those. With none it has a store, and builds.
    """

    def __init__(self, settings: Settings, bundles: Sequence[Path] = (), peers: Peers | None = None) -> None:
        gpus = select_gpus(settings.device)  # before anything else: a missing GPU stops the start
        self._building, self._named = None, {}
        if bundles:
            catalog = BundleCatalog(bundles)
            self.inference, self._named = InferenceService(settings, gpus, catalog), catalog.paths
        else:
            require_full_install(
                "A server that builds", "name the bundles to serve: `trtbuild serve best.trt`"
            )
            from trtbuild_api.service.building import BuildService

            self._building = BuildService(settings, gpus)
            self.inference = self._building.inference
        self._followers = Followers(peers, self.inference.catalog)
        api = _api(self.inference, self._followers, [*SERVING, *(["no_building"] if bundles else BUILDING)])
        api.state.service = self._building
        self.app = with_direct_routes(self.inference, api)

    async def start(self) -> None:
        for name, path in self._named.items():
            try:
                await self.inference.engines.load((await self.inference.resolve(name)).id)
            except TrtbuildError as error:
                raise InputError(f"Cannot serve {path}. {error}") from error
        if self._building:
            await self._building.start()
        await self._followers.start(self.app)

    def drain(self) -> None:
        self._followers.drain()
        if self._building:
            self._building.watches.drain()

    async def stop(self) -> None:
        await self._followers.stop()
        if self._building:
            await self._building.builds.stop()
        await self.inference.engines.close()
        if self._building:
            self._building.store.close()


def _api(service: InferenceService, followers: Followers, modules: Sequence[str]) -> FastAPI:
    settings = service.settings
    app = FastAPI(
        title="trtbuild",
        summary="Upload weights, get a checked TensorRT engine, get detections.",
        version=__version__,
        responses=DOCUMENTED,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.followers = followers
    install_handlers(app)
    for module in modules:
        checks = [] if module in UNCHECKED else [Depends(check_request)]
        app.include_router(
            importlib.import_module(f"trtbuild_api.http.routes.{module}").router, dependencies=checks
        )
    if settings.processes > 1:
        app.add_middleware(followers.publishing)
    app.add_middleware(RequestMiddleware, service=service)
    if settings.api_keys:
        bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
        app.openapi()["components"]["securitySchemes"] = bearer
        app.openapi()["security"] = [{"bearer": []}]
        for path, operations in app.openapi()["paths"].items():
            for method, operation in operations.items():
                if accepted_scopes(method.upper(), path) is None:
                    operation["security"] = []
    return app
