"""Keep CUDA graph captures apart from the user's own code.

That code may wait for the whole device, as `torch.cuda.synchronize` does, and during a capture such a call fails.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

_T = TypeVar("_T")


class UserCode:
    """The threads that are in a user's iterator, or in the body of a loop over a stream."""

    def __init__(self) -> None:
        self._threads: list[int] = []
        self._lock = threading.RLock()

    @contextmanager
    def running(self) -> Iterator[None]:
        """It starts once any capture has ended."""
        with self._lock:
            self._threads.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._threads.remove(thread)

    @contextmanager
    def held_back(self) -> Iterator[bool]:
        """Gives whether none runs on another thread. If so, none starts until the block ends."""
        with self._lock:
            yield set(self._threads) <= {threading.get_ident()}


@contextmanager
def running(models: Sequence[UserCode]) -> Iterator[None]:
    """`UserCode.running`, for each of the models that work on one request."""
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.running())
        yield


def each(models: Sequence[UserCode], items: Iterable[_T]) -> Iterator[_T]:
    """A user's `items`, of which each is made inside `running`."""
    iterator = iter(items)
    while True:
        with running(models):
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item
