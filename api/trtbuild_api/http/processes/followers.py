"""The first process's side: it starts the others, starts them again if they die, and answers their calls."""

import asyncio
import logging
import pickle
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from prometheus_client import Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtbuild_api.http.processes.link import FIRST, Link, Peers
from trtbuild_api.http.processes.relay import take_over
from trtbuild_api.service import observe
from trtbuild_api.service.inference.catalog import Catalog
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.settings import Settings

_PUBLISH_SECONDS, _ANSWER_SECONDS, _RESTART_SECONDS = 0.05, 2, 1
_log = logging.getLogger("trtbuild_api")


class Followers:
    """The processes beside the first. With `--processes 1` there are none, and this does nothing."""

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._settings, self._catalog = settings, catalog
        self._ready: set[int] = set()
        self._processes: dict[int, asyncio.subprocess.Process] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._metrics: dict[int, list[Metric]] = {}
        self._left_behind: list[Metric] = []
        self._is_stopping = False

    def publishing(self, app: ASGIApp) -> ASGIApp:
        """Middleware that shares the revision before each answer, so that the next request finds a change anywhere."""

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            async def publish_and_send(message: Message) -> None:
                if self._keepers:
                    self._publish()
                await send(message)

            await app(scope, receive, publish_and_send)

        return wrapped

    async def start(self, app: ASGIApp) -> None:
        """Start them, and return when each is serving, or has failed to."""
        if self._settings.processes == 1:
            return
        self._peers = Peers(Path(tempfile.mkdtemp(prefix="trtbuild-")))
        self._publish()
        handlers: dict[str, Any] = {
            "request": lambda link, scope: take_over(app, link, scope),
            "catalog": lambda _, method, *arguments: getattr(self._catalog, method)(*arguments),
            "ready": self._note_ready,
        }
        self._tried = {number: asyncio.Event() for number in range(1, self._settings.processes)}
        self._listener = await self._peers.answer(FIRST, handlers)
        self._keepers = [asyncio.create_task(self._keep(number)) for number in self._tried]
        self._publisher = asyncio.create_task(self._keep_publishing())
        for tried in self._tried.values():
            await tried.wait()

    def drain(self) -> None:
        """A follower stops when its input ends, as it also does if this process is killed."""
        self._is_stopping = True
        for process in self._processes.values():
            if process.stdin:
                process.stdin.close()

    async def stop(self) -> None:
        if not self._keepers:
            return
        self.drain()
        await asyncio.wait(self._keepers, timeout=self._settings.drain_seconds + 5)
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                process.kill()
        await asyncio.wait(self._keepers)
        self._publisher.cancel()
        self._listener.close()
        shutil.rmtree(self._peers.folder, ignore_errors=True)

    async def ask_all(self, name: str, *arguments: Any) -> None:
        """Make that call in each follower. It raises what one of them raised."""
        await asyncio.gather(*(self._peers.call(number, name, *arguments) for number in self._ready))

    async def metrics(self) -> list[Metric]:
        """Their metrics. One that is busy or dead stands at what it last reported, so that counts never fall."""

        async def update(number: int) -> None:
            with suppress(UnavailableError, TimeoutError):
                asking = self._peers.call(number, "metrics")
                self._metrics[number] = await asyncio.wait_for(asking, _ANSWER_SECONDS)

        await asyncio.gather(*map(update, self._ready))
        return [*self._left_behind, *(metric for own in self._metrics.values() for metric in own)]

    def _publish(self) -> None:
        self._peers.revision[0] = self._catalog.revision

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(_PUBLISH_SECONDS)
            self._publish()

    async def _note_ready(self, _: Link, number: int) -> None:
        self._ready.add(number)
        self._tried[number].set()

    async def _keep(self, number: int) -> None:
        command = [sys.executable, "-P", "-m", "trtbuild_api.http.processes.follower"]
        while not self._is_stopping:
            # Its own session, so that Ctrl-C reaches the first process alone.
            process = self._processes[number] = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.PIPE, start_new_session=True
            )
            assert process.stdin is not None
            process.stdin.write(pickle.dumps((self._settings, self._peers.folder, number)))
            if self._is_stopping:
                process.stdin.close()
            status = await process.wait()
            self._ready.discard(number)
            self._tried[number].set()
            counts = [metric for metric in self._metrics.pop(number, ()) if metric.type != "gauge"]
            self._left_behind = observe.summed([*self._left_behind, *counts])
            if not self._is_stopping:
                _log.error("Process %d ended with status %d, and will be started again", number, status)
                await asyncio.sleep(_RESTART_SECONDS)
