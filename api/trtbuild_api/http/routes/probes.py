"""Liveness, readiness and metrics."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from trtbuild import __version__
from trtbuild_api.http.context import Inference
from trtbuild_api.service import observe
from trtbuild_api.service.schemas import Health

router = APIRouter(tags=["probes"])
Store = Annotated[bool, Query(description="false leaves out the database.")]
# Not the threads of the other routes, which a store that hangs can fill.
_collecting = ThreadPoolExecutor(4, "metrics")


@router.get("/healthz")
async def alive(service: Inference) -> Health:
    return Health(device=service.device, version=__version__)


@router.get("/readyz")
async def ready(service: Inference, store: Store = True) -> Health:
    """503 when the records cannot be read, or a GPU cannot be used."""
    await service.check_ready(with_catalog=store)
    return Health(device=service.device, version=__version__)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> PlainTextResponse:
    """Prometheus metrics."""
    own = await asyncio.wrap_future(_collecting.submit(list, observe.REGISTRY.collect()))
    every = await request.app.state.followers.metrics(own)
    text = await asyncio.wrap_future(_collecting.submit(observe.exposition, every))
    return PlainTextResponse(text, media_type=CONTENT_TYPE_LATEST)
