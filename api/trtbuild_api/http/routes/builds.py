"""Start, watch and cancel builds."""

import asyncio
import io
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.datastructures import UploadFile

from trtbuild.builder.frontends.graph_json.ops import json_schema
from trtbuild_api.http.routes.common import ByHash, ByName, ByStatus, ByTags, Cursor, Limit
from trtbuild_api.http.routes.forms import FILE_FIELDS, BuildRequest, read_build_request, request_body
from trtbuild_api.http.routes.jobs import EVENTS, Running, Wait, accepted, events_of, log_of, started
from trtbuild_api.service.building import BuildService
from trtbuild_api.service.ids import check_tags
from trtbuild_api.service.problems import ConflictError
from trtbuild_api.service.schemas import Build, Engine, Page, Worker
from trtbuild_api.service.store.bundles import zipped_source

router = APIRouter(prefix="/v1", tags=["builds"])
STARTED = started(Build)


@router.post("/builds", status_code=202, responses=STARTED, openapi_extra=request_body(FILE_FIELDS))
async def create_build(request: Request, response: Response, service: Running, wait: Wait = False) -> Build:
    """Upload weights and build an engine. Unusable weights or options are refused at once."""
    async with service.intake.place(), read_build_request(request, list(FILE_FIELDS)) as asked:
        build = await service.intake.submit(*asked)
    return await answer(build, request, response, service, wait)


@router.post(
    "/engines/{ref}/rebuild", status_code=202, responses=STARTED, openapi_extra=request_body(["calibration"])
)
async def rebuild_engine(
    ref: str, request: Request, response: Response, service: Running, wait: Wait = False
) -> Build:
    """Build from an engine's stored weights, with its options and then these. No name moves unless `name` says so."""
    engine = await asyncio.to_thread(service.store.engines.get, ref)
    async with service.intake.place(), read_build_request(request, ["calibration"]) as asked:
        build = await submit_rebuild(service, engine, asked)
    return await answer(build, request, response, service, wait)


async def submit_rebuild(
    service: BuildService, engine: Engine, asked: BuildRequest, export: str | None = None
) -> Build:
    about = asked.about._replace(rebuilt_from=engine.id)
    if engine.build_ids:
        first = await asyncio.to_thread(service.store.builds.get, engine.build_ids[0])
        about = about._replace(source_sha256=first.source_sha256, weights_sha256=first.weights_sha256)
    weights = await service.intake.on_storage(zipped_source, service.store, engine.id)
    model = UploadFile(io.BytesIO(weights), filename=f"{engine.id}.zip")
    return await service.intake.submit(
        asked.uploads | {"model": [model]}, asked.variants, asked.name, about, export
    )


async def answer(
    build: Build, request: Request, response: Response, service: BuildService, wait: bool
) -> Build:
    build = await accepted(build, service.store.builds, request, response, wait)
    if build.move and build.move.refused:
        raise ConflictError(build.error)
    return build


@router.get("/builds")
def list_builds(
    service: Running,
    cursor: Cursor = None,
    limit: Limit = 50,
    name: ByName = None,
    tag: ByTags = None,
    status: ByStatus = None,
    source_sha256: ByHash = None,
) -> Page[Build]:
    """Newest first."""
    return service.store.builds.page(cursor, limit, name, check_tags(tag or ()), status, source_sha256)


@router.get("/builds/{id}")
def get_build(id: str, service: Running) -> Build:
    return service.store.builds.get(id)


@router.delete("/builds/{id}")
async def cancel_build(id: str, service: Running) -> Build:
    return await service.builds.cancel(service.store.builds, id)


@router.get("/builds/{id}/log", response_class=PlainTextResponse)
def get_log(id: str, service: Running) -> str:
    """What the build and TensorRT have logged so far."""
    return log_of(service, service.store.builds, id)


@router.get("/builds/{id}/events", response_class=StreamingResponse, responses=EVENTS)
def get_events(id: str, service: Running) -> StreamingResponse:
    """Server-sent events: `progress` from the start, and `status` at each change. The last ends the stream."""
    return events_of(service, service.store.builds, id)


@router.get("/workers")
def list_workers(service: Running, cursor: Cursor = None, limit: Limit = 50) -> Page[Worker]:
    """The live workers, newest first. With no broker, a server is its own worker."""
    return service.store.workers.page(cursor, limit)


@router.get("/graph.schema.json")
def graph_schema() -> dict[str, Any]:
    """The JSON Schema of graph JSON."""
    return json_schema()
