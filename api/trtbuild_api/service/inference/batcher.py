"""The library's batcher, as the event loop uses it."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any

from trtbuild.facade import Batcher, Job
from trtbuild_api.service import observe

Work = tuple[Hashable, Any, int]
"""A job's kind, payload and rows."""


class LoopBatcher:
    """Use it from the event loop that made it. That loop is woken once for each batch."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher, self._loop = batcher, asyncio.get_running_loop()
        self._arrived: list[Job] = []

    def submit(self, kind: Hashable, payload: Any, rows: int) -> asyncio.Future[Any]:
        if not self._arrived:  # requests that the event loop has already read go together, at no wait
            self._loop.call_soon(self._hand_over)
        self._arrived.append(Job(kind, payload, rows, future := self._loop.create_future(), self._deliver))
        return future

    def prepare_and_submit(self, prepare: Callable[[], Work], future: asyncio.Future[Any]) -> None:
        """For another thread: the job goes from it straight to the engine's."""
        if future.cancelled():
            return
        try:
            self._batcher.submit(Job(*prepare(), future, self._deliver))
        except Exception as error:
            self._loop.call_soon_threadsafe(Job(None, None, 0, future, outcome=error).settle)

    def _deliver(self, batch: list[Job], started: float, ended: float) -> None:
        self._loop.call_soon_threadsafe(_settle, batch, started, ended)

    def _hand_over(self) -> None:
        self._batcher.submit(*self._arrived)
        self._arrived.clear()


def _settle(batch: list[Job], started: float, ended: float) -> None:
    observe.RUN.observe(ended - started)
    observe.BATCH_SIZE.observe(sum(job.rows for job in batch))
    for job in batch:
        observe.QUEUE.observe(started - job.queued_at)
        job.settle()
