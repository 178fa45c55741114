"""Host memory that a server receives tensors into. It is reused, because pinning it or first touching it is slow."""

import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.errors import DeviceError
from trtbuild.core.files import MIB

MOST_BYTES = 256 * MIB


class InputPool:
    """One thread takes buffers. Each comes back when its last view is dropped, on any thread."""

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]]) -> None:
        self._allocate, self._room = allocate, MOST_BYTES
        self._idle: list[NDArray[np.uint8]] = []

    def take(self, size: int) -> NDArray[np.uint8]:
        """Of the type that `allocate` gives or, if the pool is used up, ordinary memory."""
        fitting = [(len(block), index) for index, block in enumerate(self._idle) if len(block) >= size]
        if fitting:
            block = self._idle.pop(min(fitting)[1])
        elif (whole := size + -size % MIB) > self._room:
            return np.empty(size, np.uint8)
        else:
            try:
                block = self._allocate(whole)
            except DeviceError:  # the system limits pinned memory
                self._room = 0
                return np.empty(size, np.uint8)
            self._room -= whole
        lent = np.frombuffer(block.data, np.uint8, size)  # the base of every view that is made of it
        weakref.finalize(lent, self._idle.append, block).atexit = False
        return lent.view(type(block))

    def clear(self) -> None:
        self._idle = []
