"""Many waits of one length on a single timer. A timer for each would be much of a small request's time."""

import asyncio
import time
from collections.abc import Callable


class Deadlines:
    """Use it from one event loop."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due: dict[Callable[[], None], float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def start(self, on_expiry: Callable[[], None]) -> None:
        self._due[on_expiry] = time.monotonic() + self._seconds
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def cancel(self, on_expiry: Callable[[], None]) -> None:
        self._due.pop(on_expiry, None)

    def _expire(self) -> None:
        self._timer, now = None, time.monotonic()
        for on_expiry, due in list(self._due.items()):  # the earliest first
            if due > now:
                self._timer = asyncio.get_running_loop().call_later(due - now + 0.001, self._expire)
                return
            del self._due[on_expiry]
            on_expiry()
