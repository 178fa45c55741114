"""List and read the engines that a server has."""

from fastapi import APIRouter

from trtbuild_api.http.context import Inference
from trtbuild_api.http.routes.common import ByName, ByTags, Cursor, Limit, Target
from trtbuild_api.service.ids import check_tags
from trtbuild_api.service.schemas import Engine, Page
from trtbuild_api.service.targets import engine_for_target

router = APIRouter(prefix="/v1/engines", tags=["engines"])


@router.get("")
async def list_engines(
    service: Inference, cursor: Cursor = None, limit: Limit = 50, name: ByName = None, tag: ByTags = None
) -> Page[Engine]:
    """Newest first. `name` and `tag` choose builds, and so their engines."""
    return await service.catalog.page(cursor, limit, name, check_tags(tag or ()))


@router.get("/{ref}")
async def get_engine(ref: str, service: Inference, target: Target = None) -> Engine:
    """`ref` is an engine's id or a name."""
    return engine_for_target(ref, await service.catalog.engines_of(ref), target)
