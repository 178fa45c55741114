"""A session's threads. `ThreadPoolExecutor` refuses work once the main thread has ended, and hangs after a fork."""

import os
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 60


class Threads:
    """They start when there is work, and end when they have long had none. The work must not raise."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._reset()

    def start(self, work: Callable[[], None]) -> None:
        if self._process != os.getpid():  # a forked child has none of its parent's threads
            self._reset()
        with self._changed:
            self._waiting.put(work)
            self._unfinished += 1
            if self._count < min(self._unfinished, self._most):
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._count += 1

    def wait(self) -> None:
        """Until all work is done."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished or self._process != os.getpid())

    def _reset(self) -> None:
        self._waiting: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._changed, self._count, self._unfinished = threading.Condition(threading.Lock()), 0, 0
        self._process = os.getpid()

    def _serve(self) -> None:
        while True:
            try:
                self._waiting.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._changed:
                    if self._waiting.empty():
                        self._count -= 1
                        return
            else:
                with self._changed:
                    self._unfinished -= 1
                    self._changed.notify_all()
