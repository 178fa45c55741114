"""Stop work for a client that has left."""

import asyncio
import functools

from starlette.requests import ClientDisconnect, Request

from trtbuild_api.http.deadlines import Deadlines

# Most requests are done sooner, and then never pay for a watching task.
_WATCH_AFTER_SECONDS = 0.025


@functools.lru_cache(1)
def _delays(_: asyncio.AbstractEventLoop) -> Deadlines:
    return Deadlines(_WATCH_AFTER_SECONDS)


class WhileConnected:
    """Cancels the block when the client disconnects. Read the request's body first."""

    def __init__(self, request: Request) -> None:
        self._request, self._left = request, False
        self._watcher: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        loop = asyncio.get_running_loop()
        self._task, self._delays = asyncio.current_task(loop), _delays(loop)
        self._delays.start(self._start)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._delays.cancel(self._start)
        if self._watcher:
            self._watcher.cancel()
            self._watcher = (
                None  # its traceback leads back here, and the cycle would keep the request in memory
            )
        if self._left and self._task and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise ClientDisconnect

    def _start(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._left = True
        if self._task:
            self._task.cancel()
