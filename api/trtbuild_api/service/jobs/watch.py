"""Wait for a job, or stream its events. All of a job's clients share one poll of the database."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from trtbuild_api.service.problems import NotFoundError, UnavailableError
from trtbuild_api.service.schemas import UNFINISHED
from trtbuild_api.service.store.builds import Jobs, Record
from trtbuild_api.service.store.journal import Journal

_POLL_SECONDS, _RETRY_SECONDS = 0.1, 1.0


class _Watch:
    def __init__(self, jobs: Jobs[Any], journal: Journal, job_id: str) -> None:
        self.job: Any = None
        self.progress: list[str] = []
        self.followers, self.changed = 0, asyncio.Event()
        self.polling = asyncio.create_task(self._poll(jobs, journal, job_id))
        self.polling.add_done_callback(lambda _: self.changed.set())

    async def _poll(self, jobs: Jobs[Any], journal: Journal, job_id: str) -> None:
        seen = set[int]()
        while True:
            try:
                job, written = await asyncio.to_thread(
                    lambda: (jobs.get(job_id), journal.read(job_id, "events", seen))
                )
            except UnavailableError:  # a 503 now would hide that the job was accepted
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except NotFoundError:  # it was pruned, or its engine was deleted
                return
            if written or job != self.job:
                seen.update(written)
                self.job = job
                self.progress += "".join(written.values()).split("\n")[:-1]
                self.changed.set()
                self.changed = asyncio.Event()
            if job.status not in UNFINISHED:
                return
            await asyncio.sleep(_POLL_SECONDS)


class Watches:
    """Use it from the event loop only."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._is_draining = journal, False
        self._watches: dict[str, _Watch] = {}

    def drain(self) -> None:
        """End every wait and stream, now and from now on."""
        self._is_draining = True
        for watch in self._watches.values():
            watch.polling.cancel()

    async def wait(self, jobs: Jobs[Record], job: Record) -> Record:
        """The job once it has ended, or as it stands if the server stops first."""
        if job.status not in UNFINISHED:
            return job
        with self._following(jobs, job.id) as watch:
            await asyncio.wait([watch.polling])
        latest: Record = watch.job or job
        if not self._is_draining and latest.status in UNFINISHED:
            watch.polling.result()
            raise NotFoundError(f"{job.id} was deleted before it ended.")
        return latest

    async def events(self, jobs: Jobs[Any], job_id: str) -> AsyncIterator[str]:
        """As server-sent events."""
        sent, status = 0, None
        with self._following(jobs, job_id) as watch:
            while True:
                changed, is_last = watch.changed, watch.polling.done()
                events = [f"event: progress\ndata: {line}\n\n" for line in watch.progress[sent:]]
                sent += len(events)
                if watch.job and watch.job.status != status:
                    status = watch.job.status
                    events.append(f"event: status\ndata: {watch.job.model_dump_json()}\n\n")
                if events:
                    yield "".join(events)
                if is_last:
                    return
                await changed.wait()

    @contextmanager
    def _following(self, jobs: Jobs[Any], job_id: str) -> Iterator[_Watch]:
        if (watch := self._watches.get(job_id)) is None:
            watch = self._watches[job_id] = _Watch(jobs, self._journal, job_id)
        if self._is_draining:
            watch.polling.cancel()
        watch.followers += 1
        try:
            yield watch
        finally:
            watch.followers -= 1
            if not watch.followers:
                del self._watches[job_id]
                watch.polling.cancel()
