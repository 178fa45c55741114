"""The first process's side: it answers the others' calls, and gathers their metrics."""

import asyncio
import os
import pickle
import signal
from contextlib import suppress
from typing import Any

from prometheus_client import Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtbuild_api.http.processes.link import FIRST, Peers
from trtbuild_api.http.processes.relay import take_over
from trtbuild_api.service import observe
from trtbuild_api.service.inference.catalog import Catalog
from trtbuild_api.service.problems import UnavailableError

_PUBLISH_SECONDS, _ANSWER_SECONDS = 0.05, 2


class Followers:
    """The processes beside the first. With `--processes 1` there are no `peers`, and this does nothing."""

    def __init__(self, peers: Peers | None, catalog: Catalog) -> None:
        self._peers, self._catalog = peers, catalog
        self._numbers = range(1, len(peers.beats) if peers else 1)
        self._published: int | None = None
        self._publisher: asyncio.Task[None] | None = None
        self._reported: dict[int, tuple[int, list[Metric]]] = {}
        self._left_behind: list[Metric] = []

    def publishing(self, app: ASGIApp) -> ASGIApp:
        """Middleware that shares the revision before each answer, so that the next request finds a change anywhere."""

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            async def publish_and_send(message: Message) -> None:
                self._publish()
                await send(message)

            await app(scope, receive, publish_and_send)

        return wrapped

    async def start(self, app: ASGIApp) -> None:
        if not (peers := self._peers):
            return
        with suppress(EOFError, pickle.UnpicklingError):  # unless this process replaces one that saved them
            saved = os.pread(peers.metrics_file, os.fstat(peers.metrics_file).st_size, 0)
            self._reported, self._left_behind = pickle.loads(saved)
        self._publish()
        handlers: dict[str, Any] = {
            "request": lambda link, scope: take_over(app, link, scope),
            "catalog": lambda _, method, *arguments: getattr(self._catalog, method)(*arguments),
        }
        self._answering = await peers.answer(handlers)
        self._publisher = asyncio.create_task(self._keep_publishing())

    def drain(self) -> None:
        """Whatever makes the first process stop, the whole server does."""
        if self._peers:
            os.kill(self._peers.supervisor_pid, signal.SIGTERM)

    async def stop(self) -> None:
        """The followers need this process for as long as they have requests."""
        if self._peers and self._publisher:
            while any(self._peers.beats[number] for number in self._numbers):
                await asyncio.sleep(_PUBLISH_SECONDS)
            self._publisher.cancel()
            self._answering.close()

    async def ask_all(self, name: str, *arguments: Any) -> None:
        """Make that call in each follower. It raises what one of them raised."""
        if peers := self._peers:
            await asyncio.gather(*(peers.call(number, name, *arguments) for number in self._numbers))

    async def metrics(self, own: list[Metric]) -> list[Metric]:
        """`own` and theirs. A process that is busy or dead stands at what it last reported, so counts never fall."""
        if not (peers := self._peers):
            return own

        async def update(number: int) -> None:
            with suppress(UnavailableError, TimeoutError):
                self._note(number, *await asyncio.wait_for(peers.call(number, "metrics"), _ANSWER_SECONDS))

        self._note(FIRST, os.getpid(), own)
        await asyncio.gather(*map(update, self._numbers))
        os.ftruncate(peers.metrics_file, 0)
        os.pwrite(peers.metrics_file, pickle.dumps((self._reported, self._left_behind)), 0)
        return [*self._left_behind, *(metric for _, each in self._reported.values() for metric in each)]

    def _note(self, number: int, pid: int, metrics: list[Metric]) -> None:
        earlier_pid, earlier = self._reported.get(number, (pid, []))
        if earlier_pid != pid:
            counts = [metric for metric in earlier if metric.type != "gauge"]
            self._left_behind = observe.summed([*self._left_behind, *counts])
        self._reported[number] = pid, metrics

    def _publish(self) -> None:
        """Not the catalog's own number, which starts again in a new process."""
        if self._peers and self._published != (revision := self._catalog.revision):
            self._published = revision
            self._peers.revision[0] += 1

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(_PUBLISH_SECONDS)
            self._publish()
