"""What the routes that need the store share."""

from typing import Annotated

from fastapi import Depends, Request

from trtbuild_api.service.building import BuildService


async def _service(request: Request) -> BuildService:
    service: BuildService = request.app.state.service
    return service


Running = Annotated[BuildService, Depends(_service)]
