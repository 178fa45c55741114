"""Liveness, readiness and metrics."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy.exc import SQLAlchemyError

from trtbuild import __version__
from trtbuild_api.http.state import Running, Service
from trtbuild_api.service import observe
from trtbuild_api.service.schemas import Health

router = APIRouter(tags=["probes"])
Store = Annotated[bool, Query(description="false leaves out the database.")]
_READY_SECONDS = 5
# Not the threads of the other routes, which a store that hangs can fill.
_checking, _collecting = ThreadPoolExecutor(2, "ready"), ThreadPoolExecutor(4, "metrics")


@router.get("/healthz")
async def alive(service: Running) -> Health:
    return Health(device=service.device, version=__version__)


@router.get("/readyz")
async def ready(service: Running, store: Store = True) -> Health:
    """503 when the records cannot be read, or a GPU cannot be used."""
    await check_ready(service, store)
    return Health(device=service.device, version=__version__)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Running) -> PlainTextResponse:
    """Prometheus metrics."""
    text = await asyncio.wrap_future(
        _collecting.submit(observe.exposition, await service.followers.metrics())
    )
    return PlainTextResponse(text, media_type=CONTENT_TYPE_LATEST)


async def check_ready(service: Service, with_store: bool) -> None:
    for gpu in service.gpus:
        gpu.check_health()
    if with_store:
        try:
            counting = asyncio.wrap_future(_checking.submit(service.store.builds.count_queued))
            await asyncio.wait_for(counting, _READY_SECONDS)
        except (SQLAlchemyError, TimeoutError) as error:
            raise HTTPException(503, "The database cannot be read.") from error
