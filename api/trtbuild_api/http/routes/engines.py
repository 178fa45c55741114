"""List, download and delete engines."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response

from trtbuild_api.http.routes.common import Cursor, Limit, returns
from trtbuild_api.http.routes.filters import ByName, ByTags
from trtbuild_api.http.state import Running
from trtbuild_api.service.problems import NotFoundError
from trtbuild_api.service.schemas import Engine, Page
from trtbuild_api.service.store.bundles import open_bundle, zipped
from trtbuild_api.service.store.ids import check_tags
from trtbuild_api.service.upgrades import mark_engines

router = APIRouter(prefix="/v1/engines", tags=["engines"])
Target = Annotated[str | None, Query(description="Picks among a name's engines, as in `sm89`.")]
PlanFile = Annotated[str, Query(description="Which of the bundle's plans, as in `head.engine`.")]


def _download(content: bytes, filename: str, media_type: str) -> Response:
    return Response(
        content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{filename}"'}
    )


@router.get("")
def list_engines(
    service: Running, cursor: Cursor = None, limit: Limit = 50, name: ByName = None, tag: ByTags = None
) -> Page[Engine]:
    """Newest first. `name` and `tag` choose builds, and so their engines."""
    page = service.store.engines.page(cursor, limit, name, check_tags(tag or ()))
    mark_engines(page.items, service.gpus)
    return page


@router.get("/{ref}")
def get_engine(ref: str, service: Running, target: Target = None) -> Engine:
    """`ref` is an engine's id or a name."""
    mark_engines([engine := service.store.engines.get(ref, target)], service.gpus)
    return engine


@router.delete("/{ref}", status_code=204)
async def delete_engine(ref: str, service: Running) -> None:
    """Refused with 409 while a name points at the engine. Its evaluations go with it."""
    store = service.store
    service.engines.drop(await asyncio.to_thread(store.freeing, lambda: store.engines.delete(ref)))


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
    return _download(files[file], filename, "application/octet-stream")


@router.get("/{ref}/bundle", response_class=Response, responses=returns("application/zip"))
def download_bundle(ref: str, service: Running, target: Target = None) -> Response:
    """The bundle as a zip, which `load`, `predict` and `build` all take as it is."""
    bundle = open_bundle(service.store, service.store.engines.get(ref, target).id)
    return _download(zipped(bundle.files()), f"{ref}.zip", "application/zip")
