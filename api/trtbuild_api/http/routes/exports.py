"""Build and download an engine in the form that another runtime loads."""

import asyncio
import json
from typing import Literal

from fastapi import APIRouter, Request, Response

from trtbuild_api.http.routes.builds import STARTED, answer, submit_rebuild
from trtbuild_api.http.routes.common import FILE, Target
from trtbuild_api.http.routes.forms import BuildRequest
from trtbuild_api.http.routes.jobs import Running, Wait
from trtbuild_api.http.routes.stored import attachment
from trtbuild_api.service.jobs.exports import export_options, stored_export
from trtbuild_api.service.schemas import Build
from trtbuild_api.service.store.builds import About
from trtbuild_api.service.store.bundles import zipped

router = APIRouter(prefix="/v1/engines/{ref}/exports", tags=["engines"])
Format = Literal["ultralytics", "deepstream"]
_NOTES = "Trtbuild-Notes"
_DOWNLOAD = {
    "content": {"application/octet-stream": {"schema": FILE}, "application/zip": {"schema": FILE}},
    "headers": {
        _NOTES: {
            "description": "A JSON list of sentences: what the plan needs, and how its answers differ from predict's.",
            "schema": {"type": "string"},
        }
    },
}


@router.get("/{format}", response_class=Response, responses={200: _DOWNLOAD})
def download_export(ref: str, format: Format, service: Running, target: Target = None) -> Response:
    """Ultralytics' `.engine` file, or a zip of DeepStream's folder. 409 says to POST here first, to build its plan."""
    files, notes = stored_export(service.store, service.store.engines.get(ref, target), format)
    if format == "ultralytics":
        response = attachment(files["model.engine"], f"{ref}.engine")
    else:
        response = attachment(zipped(files), f"{ref}-{format}.zip", "application/zip")
    response.headers[_NOTES] = json.dumps(notes)
    return response


@router.post("/{format}", status_code=202, responses=STARTED)
async def build_export(
    ref: str,
    format: Format,
    request: Request,
    response: Response,
    service: Running,
    target: Target = None,
    wait: Wait = False,
) -> Build:
    """Rebuild the engine with the outputs that this runtime reads, and verify that plan. No name moves."""
    engine = await asyncio.to_thread(service.store.engines.get, ref, target)
    options = export_options(engine, format, await asyncio.to_thread(service.intake.live_capabilities))
    asked = BuildRequest({}, [options], None, About(tags=[f"export-{format}"]))
    async with service.intake.place():
        build = await submit_rebuild(service, engine, asked, format)
    return await answer(build, request, response, service, wait)
