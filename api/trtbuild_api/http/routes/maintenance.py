"""Upgrades and clean-up."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from trtbuild_api.http.routes.builds import STARTED, answer, submit_rebuild
from trtbuild_api.http.routes.forms import BuildRequest
from trtbuild_api.http.routes.jobs import Running, Wait
from trtbuild_api.service.schemas import Build, Pruned, PruneRule
from trtbuild_api.service.store.builds import About
from trtbuild_api.service.store.pruning import prune
from trtbuild_api.service.upgrades import rebuild_options

router = APIRouter(prefix="/v1", tags=["maintenance"])


@router.post("/names/{name}/upgrade", status_code=202, responses=STARTED)
async def upgrade_name(
    name: str, request: Request, response: Response, service: Running, wait: Wait = False
) -> Build:
    """Rebuild the name's engines so that this server loads them. The name follows, unless it has moved."""
    builds, current = service.store.builds, await asyncio.to_thread(service.store.names.get, name)
    if (build := await asyncio.to_thread(builds.replacing, name, current.build_id)) is None:
        old = await asyncio.to_thread(builds.get, current.build_id)
        engine = await asyncio.to_thread(service.store.engines.get, name)
        variants = rebuild_options(
            old.options, await asyncio.to_thread(service.intake.live_capabilities), service.gpus
        )
        async with service.intake.place():
            asked = BuildRequest({}, variants, name, About(tags=old.tags, replaces=old.id))
            build = await submit_rebuild(service, engine, asked)
    return await answer(build, request, response, service, wait)


@router.post("/prune")
async def prune_store(
    rule: PruneRule,
    service: Running,
    dry_run: Annotated[bool, Query(description="Remove nothing, and answer with what would go.")] = False,
) -> Pruned:
    """Remove old builds with their logs, and the engines that only they had. What names need is spared."""
    store = service.store
    pruned = await asyncio.to_thread(store.reserve.draw_on, lambda: prune(store, rule, dry_run=dry_run))
    for engine_id in () if dry_run else pruned.engine_ids:
        service.inference.engines.drop(engine_id)
    return pruned
