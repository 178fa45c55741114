"""Score a stored engine on an uploaded dataset."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from trtbuild import InputError
from trtbuild_api.http.routes.common import ByHash, ByStatus, Cursor, Limit
from trtbuild_api.http.routes.forms import DATASET_BODY, read_dataset
from trtbuild_api.http.routes.jobs import EVENTS, Running, Wait, accepted, events_of, log_of, started
from trtbuild_api.service.building import BuildService
from trtbuild_api.service.schemas import Engine, Evaluation, Page

router = APIRouter(prefix="/v1", tags=["evaluations"])


@router.post(
    "/engines/{ref}/evaluations", status_code=202, responses=started(Evaluation), openapi_extra=DATASET_BODY
)
async def create_evaluation(
    ref: str, request: Request, response: Response, service: Running, wait: Wait = False
) -> Evaluation:
    """Upload a zip of labelled images. The score is kept with the engine, and with `against` it is a comparison."""
    engines = await asyncio.to_thread(service.store.engines.all_of, ref)
    async with service.intake.place(), read_dataset(request) as (dataset, options):
        against = await asyncio.to_thread(_baselines, service, ref, engines[0], options.against)
        if against:  # or a model that has lost a class would not be scored on it
            options.strict = True
        evaluation = await service.intake.submit_evaluation(engines, dataset, options, against)
    return await accepted(evaluation, service.store.evaluations, request, response, wait)


def _baselines(service: BuildService, ref: str, engine: Engine, against: str | None) -> list[Engine]:
    others = service.store.engines.all_of(against) if against else []
    if others and (theirs := others[0].manifest.task) != engine.manifest.task:
        raise InputError(
            f"{ref} is for {engine.manifest.task}, and {against} for {theirs}. Compare models of one task."
        )
    return others


@router.get("/engines/{ref}/evaluations")
def list_engine_evaluations(
    ref: str,
    service: Running,
    cursor: Cursor = None,
    limit: Limit = 50,
    status: ByStatus = None,
    dataset_sha256: ByHash = None,
) -> Page[Evaluation]:
    """Of that engine, or of those that the name has now. Newest first."""
    engine_ids = [engine.id for engine in service.store.engines.all_of(ref)]
    return service.store.evaluations.page(cursor, limit, engine_ids, status, dataset_sha256)


@router.get("/evaluations")
def list_evaluations(
    service: Running,
    cursor: Cursor = None,
    limit: Limit = 50,
    status: ByStatus = None,
    dataset_sha256: ByHash = None,
) -> Page[Evaluation]:
    """Newest first."""
    return service.store.evaluations.page(cursor, limit, None, status, dataset_sha256)


@router.get("/evaluations/{id}")
def get_evaluation(id: str, service: Running) -> Evaluation:
    return service.store.evaluations.get(id)


@router.delete("/evaluations/{id}")
async def cancel_evaluation(id: str, service: Running) -> Evaluation:
    return await service.builds.cancel(service.store.evaluations, id)


@router.get("/evaluations/{id}/log", response_class=PlainTextResponse)
def get_evaluation_log(id: str, service: Running) -> str:
    return log_of(service, service.store.evaluations, id)


@router.get("/evaluations/{id}/events", response_class=StreamingResponse, responses=EVENTS)
def get_evaluation_events(id: str, service: Running) -> StreamingResponse:
    """Server-sent events, as for a build."""
    return events_of(service, service.store.evaluations, id)
