"""Get accepted builds and evaluations run: in this process, or through the broker. The database is the queue."""

import asyncio
import functools
import logging
import math
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from trtbuild_api.service import observe
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.jobs.attempt import run_attempt
from trtbuild_api.service.jobs.capabilities import local_capabilities
from trtbuild_api.service.jobs.placement import evaluation_queues
from trtbuild_api.service.jobs.process import Handover
from trtbuild_api.service.problems import DiskFullError, UnavailableError
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.builds import Jobs, Record

POLL_SECONDS = 1.0
_SWEEP_SECONDS, _CLEAR_SECONDS, _THREADS = 2.0, 600, 32
_log = logging.getLogger("trtbuild_api.builds")


class BuildQueue:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.handover = Handover()
        self._store, self._settings, self._id = store, settings, new_id("wrk")
        self._has_work = asyncio.Event()
        self._loops: list[asyncio.Task[None]] = []
        self._running: dict[asyncio.Task[None], str] = {}
        self._dispatcher = None
        if settings.broker_url:
            from trtbuild_api.service.cluster.broker import Dispatcher

            self._dispatcher = Dispatcher(store, settings)
        self._capabilities = [] if self._dispatcher else list(local_capabilities())
        self._evaluates = evaluation_queues(settings, self._capabilities)
        self._queues = [*(x.queue for x in self._capabilities), *self._evaluates]
        observe.QUEUE_DEPTH.labels("builds").set_function(self._depth)

    def start(self, after_poll: Callable[[], Awaitable[None]]) -> None:
        if fault := self._store.database.fault:
            _log.error("%s", fault)
            return
        # The default has as few as five threads, which a database that hangs would take at once.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        steps: list[Callable[[], Awaitable[None]]] = [self._send]
        if not self._dispatcher:
            steps = [self._heartbeat, *[self._build] * self._settings.parallel_builds]
        if self._settings.is_shared:
            steps.append(functools.partial(self._watch, after_poll))
            if not self._dispatcher:
                self._announce()
        else:
            try:
                self._store.reserve.draw_on(self._recover)
            except DiskFullError as error:
                _log.error("%s Engines are served, but builds wait for a restart.", error)
                return
        self._loops = [asyncio.create_task(_repeat(step)) for step in (*steps, self._clear)]

    async def stop(self) -> None:
        tasks = [*self._loops, *self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if not self._dispatcher:
            with suppress(UnavailableError, DiskFullError):
                self._store.parts.give_back(self._id)
                self._store.workers.leave(self._id)

    def wake(self) -> None:
        self._has_work.set()

    async def cancel(self, jobs: Jobs[Record], job_id: str) -> Record:
        """Another machine's attempt stops when it next renews its lease."""
        job = await asyncio.to_thread(self._store.reserve.draw_on, jobs.cancel, job_id)
        for task in [task for task, own in self._running.items() if own == job_id]:
            task.cancel()
            await asyncio.wait([task])
        self.wake()
        return job

    def _depth(self) -> float:
        with suppress(UnavailableError):
            return self._store.builds.count_queued()
        return math.nan

    def _recover(self) -> None:
        """This process owns the store, so whatever is running was left by one that died."""
        store = self._store
        store.parts.expire(everything=True)
        store.workers.forget_all_but(self._id)
        store.leftovers.clear_all()
        self._announce()

    async def _clear(self) -> None:
        await asyncio.sleep(_CLEAR_SECONDS * random.uniform(0.5, 1.5))  # replicas start together
        await asyncio.to_thread(self._store.leftovers.clear)
        await asyncio.to_thread(self._store.reserve.refill)

    async def _build(self) -> None:
        self._has_work.clear()
        queues = self._queues if self._settings.is_shared else None
        claiming = asyncio.create_task(asyncio.to_thread(self._store.parts.claim, self._id, queues=queues))
        try:
            claim = await asyncio.shield(claiming)
        finally:
            # A thread cannot be cancelled, and `stop` must give its claim back.
            await asyncio.wait([claiming])
        if claim is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), POLL_SECONDS)
            return
        task = asyncio.create_task(run_attempt(self._store, self._settings, claim, self.handover))
        self._running[task] = claim.build_id
        await asyncio.wait([task])
        del self._running[task]

    async def _send(self) -> None:
        await self._has_work.wait()
        self._has_work.clear()
        if self._dispatcher:
            await asyncio.to_thread(self._dispatcher.send)

    async def _watch(self, after_poll: Callable[[], Awaitable[None]]) -> None:
        """See what other replicas have changed, and take a turn at queueing the work of dead processes again."""
        await asyncio.sleep(POLL_SECONDS)
        if await asyncio.to_thread(
            self._store.database.poll, _SWEEP_SECONDS, self._settings.lease_seconds / 2
        ):
            await asyncio.to_thread(self._sweep)
            self.wake()
        await after_poll()

    def _sweep(self) -> None:
        store, seconds = self._store, self._settings.worker_wait_seconds
        store.parts.expire()
        store.parts.fail_unserved(store.workers.recent_queues(seconds), seconds)

    async def _heartbeat(self) -> None:
        await asyncio.sleep(self._settings.lease_seconds / 4)
        await asyncio.to_thread(self._announce)

    def _announce(self) -> None:
        slots = self._settings.parallel_builds
        self._store.workers.announce(self._id, self._capabilities, slots, self._evaluates)


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except Exception as error:
            is_explained = isinstance(error, UnavailableError | DiskFullError)
            _log.warning("The build queue will try again: %s", error, exc_info=not is_explained)
            await asyncio.sleep(POLL_SECONDS)
