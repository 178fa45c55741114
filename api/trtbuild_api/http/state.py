"""Shorthands for the routes of images and videos."""

from fastapi import Request

from trtbuild_api.http.context import context_of
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.schemas import Engine

exchange_of = context_of


def front_of(request: Request) -> InferenceService:
    return context_of(request).service


async def engine_for(request: Request) -> Engine:
    return await front_of(request).resolve(
        request.path_params["ref"], admission=context_of(request).admission
    )
