"""Names: stable addresses that move from build to build."""

from typing import Annotated, TypeVar

from fastapi import APIRouter, Query

from trtbuild_api.http.routes.common import Cursor, Limit
from trtbuild_api.http.routes.jobs import Running
from trtbuild_api.service.building import BuildService
from trtbuild_api.service.schemas import Expectation, MovedName, Name, NameHistory, NameTarget, Page
from trtbuild_api.service.upgrades import mark_names

router = APIRouter(prefix="/v1/names", tags=["names"])
Force = Annotated[bool, Query(description="Override the name's protection and its gate.")]
DryRun = Annotated[
    bool, Query(description="Change nothing, and answer with `changes`, `failures` and `refused`.")
]
Expected = Annotated[str | None, Query(description="Answer 409 unless the name is at this build.")]
Marked = TypeVar("Marked", bound=Name)


def _marked(service: BuildService, name: Marked) -> Marked:
    mark_names(service.store, [name], service.gpus)
    return name


@router.get("")
def list_names(service: Running, cursor: str | None = None, limit: Limit = 50) -> Page[Name]:
    page = service.store.names.page(cursor, limit)
    mark_names(service.store, page.items, service.gpus)
    return page


@router.get("/{name}")
def get_name(name: str, service: Running, cursor: Cursor = None, limit: Limit = 50) -> NameHistory:
    """Where it points, and each move that took it there."""
    return _marked(service, service.store.names.get(name, cursor, limit))


@router.put("/{name}")
def point_name(
    name: str, target: NameTarget, service: Running, force: Force = False, dry_run: DryRun = False
) -> MovedName:
    """Promote a build, protect the name, or set its gate. A move that either holds back is answered with 409."""
    moved = service.store.names.point(
        name,
        target.build_id,
        target.protected,
        gate=target.gate,
        expected=target.expected_build_id,
        force=force,
        dry_run=dry_run,
    )
    return _marked(service, moved)


@router.post("/{name}/rollback")
def roll_back_name(
    name: str,
    service: Running,
    expectation: Expectation | None = None,
    force: Force = False,
    dry_run: DryRun = False,
) -> MovedName:
    """Undo the last move. Repeated, it walks further back, and answers 409 at the start."""
    expected = expectation.expected_build_id if expectation else None
    return _marked(
        service, service.store.names.roll_back(name, expected=expected, force=force, dry_run=dry_run)
    )


@router.delete("/{name}", status_code=204)
def delete_name(
    name: str, service: Running, force: Force = False, expected_build_id: Expected = None
) -> None:
    """Its history goes with it. The engine stays."""
    service.store.reserve.draw_on(
        lambda: service.store.names.delete(name, expected=expected_build_id, force=force)
    )
