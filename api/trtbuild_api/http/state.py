"""The parts that the routes share."""

from typing import Annotated

from fastapi import Depends, Request

from trtbuild_api.http.exchange import exchange_of
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import NotFoundError
from trtbuild_api.service.schemas import Engine


def front_of(request: Request) -> InferenceService:
    """For the inference routes, which skip FastAPI's dependency solver."""
    front: InferenceService = request.scope["front"]
    return front


async def engine_for(request: Request) -> Engine:
    """The one that the path's `ref` and `version` name."""
    parameters = request.path_params
    engine = await front_of(request).engines.resolve(ref := parameters["ref"])
    # Many clients always ask for version 1.
    if (version := parameters.get("version", "1")) not in ("1", engine.id):
        raise NotFoundError(f"{ref} has no version {version[:80]!r}. Its version is {engine.id}.")
    if request.scope["method"] == "POST":
        exchange_of(request).name = ref if ref != engine.id else next(iter(engine.names), "(unnamed)")
    return engine


async def _inference(request: Request) -> InferenceService:
    return front_of(request)


Inference = Annotated[InferenceService, Depends(_inference)]
