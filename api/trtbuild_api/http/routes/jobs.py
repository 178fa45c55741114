"""What the routes that need the store share: the service, and how a build or an evaluation is started and followed."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.http.routes.common import returns
from trtbuild_api.service.building import BuildService
from trtbuild_api.service.schemas import UNFINISHED
from trtbuild_api.service.store.builds import Jobs, Record

_EVENT = {
    "type": "object",
    "required": ["event", "data"],
    "properties": {
        "event": {"enum": ["progress", "status"]},
        "data": {
            "type": "string",
            "description": "JSON. For `status`, the build or evaluation. For `progress`, a `message` and a `fraction` "
            "from 0 to 1, or null when the stage's length is not known; and `target`, if the build has several.",
        },
    },
}
EVENTS = returns("text/event-stream", _EVENT)
Wait = Annotated[bool, Query(description="Answer when it ends, or with 202 if the server stops first.")]


async def _service(request: Request) -> BuildService:
    service: BuildService = request.app.state.service
    return service


Running = Annotated[BuildService, Depends(_service)]


def started(job: type[Record]) -> dict[int | str, dict[str, Any]]:
    """For OpenAPI: the answers of a route that starts a job."""
    location = {"description": "The job's path.", "required": True, "schema": {"type": "string"}}
    accepted: dict[str, Any] = {"headers": {"Location": location}}
    ended = {"model": job, "description": "With `wait`: it has ended. See its `status`."}
    return {200: accepted | ended, 202: accepted}


async def accepted(
    job: Record, jobs: Jobs[Record], request: Request, response: Response, wait: bool
) -> Record:
    """202 for a job that was submitted. With `wait` it is 200 once the job has ended, unless the server stops first."""
    service = await _service(request)
    service.builds.wake()
    response.headers["Location"] = f"/v1/{jobs.noun}s/{job.id}"
    if wait:
        with WhileConnected(request):  # the job itself goes on
            job = await service.watches.wait(jobs, job)
        if job.status not in UNFINISHED:
            response.status_code = 200
    return job


def log_of(service: BuildService, jobs: Jobs[Any], job_id: str) -> str:
    return "".join(service.store.journal.read(jobs.get(job_id).id, "log").values())


def events_of(service: BuildService, jobs: Jobs[Any], job_id: str) -> StreamingResponse:
    events = service.watches.events(jobs, jobs.get(job_id).id)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
