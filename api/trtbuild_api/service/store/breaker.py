"""A circuit breaker: a peer that has stopped answering costs one caller its time limit, and not every caller."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trtbuild_api.service.problems import UnavailableError

_TURN_SECONDS = 0.25


class CircuitBreaker:
    def __init__(self, message: str, *faults: type[Exception]) -> None:
        self._message, self._faults = message, faults
        self._is_open, self._trial = False, threading.Lock()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """After one of the faults, callers try one at a time until one gets through."""
        is_trial = self._is_open and self._trial.acquire(timeout=_TURN_SECONDS)
        if self._is_open and not is_trial:
            raise UnavailableError(self._message)
        try:
            yield
            self._is_open = False
        except Exception as error:
            self._is_open = isinstance(error, self._faults)
            raise
        finally:
            if is_trial:
                self._trial.release()
