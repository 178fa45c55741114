"""Download and delete stored engines."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response

from trtbuild_api.http.routes.common import Target, returns
from trtbuild_api.http.routes.jobs import Running
from trtbuild_api.service.problems import NotFoundError
from trtbuild_api.service.store.bundles import open_bundle, zipped

router = APIRouter(prefix="/v1/engines", tags=["engines"])
PlanFile = Annotated[str, Query(description="Which of the bundle's plans, as in `head.engine`.")]


def attachment(content: bytes, filename: str, media_type: str = "application/octet-stream") -> Response:
    return Response(
        content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{filename}"'}
    )


@router.delete("/{ref}", status_code=204)
async def delete_engine(ref: str, service: Running) -> None:
    """Refused with 409 while a name points at the engine. Its evaluations go with it."""
    engine_id = await asyncio.to_thread(service.store.reserve.draw_on, service.store.engines.delete, ref)
    service.inference.engines.drop(engine_id)


@router.get("/{ref}/plan", response_class=Response, responses=returns("application/octet-stream"))
def download_plan(
    ref: str, service: Running, target: Target = None, file: PlanFile = "model.engine"
) -> Response:
    """The bare plan, as TensorRT wrote it."""
    files = open_bundle(service.store, service.store.engines.get(ref, target).id).files()
    if file not in (plans := [name for name in files if name.endswith(".engine")]):
        other = ", which ends before NMS, or rebuild it with nms=auto" * (file == "model.engine")
        raise NotFoundError(f"{ref} has no plan {file[:80]!r}. Ask for ?file={' or '.join(plans)}{other}.")
    filename = f"{ref}.{file.removeprefix('model.')}"
    return attachment(files[file], filename)


@router.get("/{ref}/bundle", response_class=Response, responses=returns("application/zip"))
def download_bundle(ref: str, service: Running, target: Target = None) -> Response:
    """The bundle as a zip, which `load`, `predict` and `build` all take as it is."""
    bundle = open_bundle(service.store, service.store.engines.get(ref, target).id)
    return attachment(zipped(bundle.files()), f"{ref}.zip", "application/zip")
