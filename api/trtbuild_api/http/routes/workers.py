"""Who can build what."""

from fastapi import APIRouter

from trtbuild_api.http.routes.building import Running
from trtbuild_api.http.routes.common import Cursor, Limit
from trtbuild_api.service.schemas import Page, Worker

router = APIRouter(prefix="/v1/workers", tags=["builds"])


@router.get("")
def list_workers(service: Running, cursor: Cursor = None, limit: Limit = 50) -> Page[Worker]:
    """The live workers, newest first. With no broker, a server is its own worker."""
    return service.store.workers.page(cursor, limit)
