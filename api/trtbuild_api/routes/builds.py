"""Start, watch and cancel builds."""

import asyncio
import io
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.datastructures import UploadFile

from trtbuild_api.problems import UnavailableError
from trtbuild_api.routes.common import Cursor, Limit, header, returns
from trtbuild_api.routes.forms import FILE_FIELDS, read_order, request_body
from trtbuild_api.schemas import UNFINISHED, Build, Page
from trtbuild_api.service import Running, Service
from trtbuild_api.serving.clients import WhileConnected
from trtbuild_api.store.bundles import zipped_source

router = APIRouter(prefix="/v1", tags=["builds"])
_EVENT = {
    "type": "object",
    "required": ["event", "data"],
    "properties": {
        "event": {"enum": ["progress", "status"]},
        "data": {
            "type": "string",
            "description": "JSON. For `status`, the build. For `progress`, a `message` and a `fraction` "
            "from 0 to 1, or null when the stage's length is not known; and `target`, if the build has several.",
        },
    },
}
_LOCATION = header("Location", "The build's path.")
_EVENT_POLL_SECONDS = 0.1


_STARTED: dict[int | str, dict[str, Any]] = {
    200: {"model": Build, "description": "With `wait`: the build has ended. See its `status`."} | _LOCATION,
    202: _LOCATION,
}
Wait = Annotated[bool, Query(description="Answer when the build ends.")]


@router.post("/builds", status_code=202, responses=_STARTED, openapi_extra=request_body(FILE_FIELDS))
async def create_build(request: Request, response: Response, service: Running, wait: Wait = False) -> Build:
    """Upload weights and build an engine. Unusable weights or options are refused at once."""
    async with service.intake.place(), read_order(request, list(FILE_FIELDS)) as order:
        build = await service.intake.submit(*order)
    return await _answer(build, request, response, service, wait)


@router.post(
    "/engines/{ref}/rebuild", status_code=202, responses=_STARTED, openapi_extra=request_body(["calibration"])
)
async def rebuild_engine(
    ref: str, request: Request, response: Response, service: Running, wait: Wait = False
) -> Build:
    """Build from an engine's stored weights, with its options and then these. No name moves unless `name` says so."""
    engine = await asyncio.to_thread(service.store.engines.get, ref)
    async with service.intake.place(), read_order(request, ["calibration"]) as (uploads, variants, name):
        weights = await asyncio.to_thread(zipped_source, service.store, engine.id)
        model = UploadFile(io.BytesIO(weights), filename=f"{engine.id}.zip")
        build = await service.intake.submit(uploads | {"model": [model]}, variants, name)
    return await _answer(build, request, response, service, wait)


async def _answer(build: Build, request: Request, response: Response, service: Service, wait: bool) -> Build:
    service.builds.wake()
    response.headers["Location"] = f"/v1/builds/{build.id}"
    if not wait:
        return build
    response.status_code = 200
    with WhileConnected(request):  # the build itself goes on
        return await service.builds.wait(build.id)


@router.get("/builds")
def list_builds(service: Running, cursor: Cursor = None, limit: Limit = 50) -> Page[Build]:
    """Newest first."""
    return service.store.builds.page(cursor, limit)


@router.get("/builds/{id}")
def get_build(id: str, service: Running) -> Build:
    return service.store.builds.get(id)


@router.delete("/builds/{id}")
async def cancel_build(id: str, service: Running) -> Build:
    return await service.builds.cancel(id)


@router.get("/builds/{id}/log", response_class=PlainTextResponse)
def get_log(id: str, service: Running) -> str:
    """What the build and TensorRT have logged so far."""
    return "".join(service.store.journal.read(service.store.builds.get(id).id, "log").values())


@router.get(
    "/builds/{id}/events", response_class=StreamingResponse, responses=returns("text/event-stream", _EVENT)
)
def get_events(id: str, service: Running) -> StreamingResponse:
    """Server-sent events: `progress` from the start, and `status` at each change. The last ends the stream."""
    events = _events(service, service.store.builds.get(id).id)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def _events(service: Service, build_id: str) -> AsyncIterator[str]:
    sent, status = set[int](), None
    while status is None or status in UNFINISHED:
        try:
            build = await asyncio.to_thread(service.store.builds.get, build_id)
            written = await asyncio.to_thread(service.store.journal.read, build_id, "events", sent)
        except UnavailableError:  # the stream has begun, so all that it can do is wait
            await asyncio.sleep(1)
            continue
        for line in "".join(written.values()).split("\n")[:-1]:
            yield f"event: progress\ndata: {line}\n\n"
        sent.update(written)
        if build.status != status:
            status = build.status
            yield f"event: status\ndata: {build.model_dump_json()}\n\n"
        await asyncio.sleep(_EVENT_POLL_SECONDS if status in UNFINISHED else 0)
