"""A job's log and events, the same for a build and for an evaluation."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Query
from fastapi.responses import StreamingResponse

from trtbuild_api.problems import NotFoundError, UnavailableError
from trtbuild_api.routes.common import returns
from trtbuild_api.schemas import UNFINISHED
from trtbuild_api.service import Service
from trtbuild_api.store.builds import Jobs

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
Wait = Annotated[bool, Query(description="Answer when it ends.")]
_EVENT_POLL_SECONDS = 0.1


def log_of(service: Service, jobs: Jobs[Any], job_id: str) -> str:
    return "".join(service.store.journal.read(jobs.get(job_id).id, "log").values())


def events_of(service: Service, jobs: Jobs[Any], job_id: str) -> StreamingResponse:
    events = _events(service, jobs, jobs.get(job_id).id)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def _events(service: Service, jobs: Jobs[Any], job_id: str) -> AsyncIterator[str]:
    sent, status = set[int](), None
    while status is None or status in UNFINISHED:
        try:
            job = await asyncio.to_thread(jobs.get, job_id)
            written = await asyncio.to_thread(service.store.journal.read, job_id, "events", sent)
        except UnavailableError:  # the stream has begun, so all that it can do is wait
            await asyncio.sleep(1)
            continue
        except NotFoundError:  # it was pruned, or its engine was deleted
            return
        for line in "".join(written.values()).split("\n")[:-1]:
            yield f"event: progress\ndata: {line}\n\n"
        sent.update(written)
        if job.status != status:
            status = job.status
            yield f"event: status\ndata: {job.model_dump_json()}\n\n"
        await asyncio.sleep(_EVENT_POLL_SECONDS if status in UNFINISHED else 0)
