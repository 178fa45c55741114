"""The HTTP application."""

import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from trtbuild import __version__
from trtbuild_api.http.gate import Gate
from trtbuild_api.http.routes import MODULES
from trtbuild_api.http.rules import Rules
from trtbuild_api.http.state import Service
from trtbuild_api.service.access import accepted_scopes
from trtbuild_api.service.problems import DOCUMENTED, install_handlers
from trtbuild_api.service.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.builds.start(after_poll=service.engines.follow_changes)
        await service.followers.start(app)
        yield
        await service.stop()

    app = FastAPI(
        title="trtbuild",
        summary="Upload weights, get a checked TensorRT engine, get detections.",
        version=__version__,
        lifespan=lifespan,
        responses=DOCUMENTED,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    install_handlers(app)
    routers = [importlib.import_module(f"trtbuild_api.http.routes.{module}").router for module in MODULES]
    for router in routers:
        app.include_router(router)
    if settings.processes > 1:
        app.add_middleware(service.followers.publishing)
    app.add_middleware(Gate, front=service, rules=Rules(routers))
    if settings.api_keys:
        bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
        app.openapi()["components"]["securitySchemes"] = bearer
        app.openapi()["security"] = [{"bearer": []}]
        for path, operations in app.openapi()["paths"].items():
            for method, operation in operations.items():
                if accepted_scopes(method.upper(), path) is None:
                    operation["security"] = []
    return app
