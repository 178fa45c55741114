"""An image, wherever its pixels are."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Upright RGB on the host: [height, width, 3]. Only a model of four channels is given a fourth."""


class Window(NamedTuple):
    """A rectangle, in pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left


class Image(ABC):
    """Decoded pixels, on the host or on a GPU. The size is the upright one."""

    __slots__ = ()
    height: int
    width: int
    gpu: Any = None
    """The GPU that holds it, if it is not on the host."""
    notes: tuple[str, ...]
    """What was left out of its file, for the result to repeat."""

    @abstractmethod
    def pixels(self) -> Pixels: ...

    @abstractmethod
    def window(self, part: Window) -> Self:
        """A part of it, as an image of its own. Nothing is copied."""


class HostImage(Image):
    __slots__ = ("height", "is_bgr", "notes", "origin", "stored", "width")

    def __init__(self, stored: Pixels, notes: tuple[str, ...] = (), is_bgr: bool = False) -> None:
        self.stored, self.notes, self.is_bgr = stored, notes, is_bgr
        self.height, self.width, _ = stored.shape
        self.origin: bytes | Pixels | None = None
        """The file or the array that it is from, if that may have a fourth channel."""

    def pixels(self) -> Pixels:
        if not self.is_bgr:
            return self.stored
        import cv2  # every command imports this file, and OpenCV is slow to import

        swap = cv2.COLOR_BGR2RGB if self.stored.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
        return np.asarray(cv2.cvtColor(self.stored, swap))

    def noting(self, note: str, applies: bool) -> Self:
        self.notes += (note,) * applies
        return self

    def window(self, part: Window) -> Self:
        return type(self)(
            self.stored[part.top : part.bottom, part.left : part.right], self.notes, self.is_bgr
        )

    def swapped(self) -> Self:
        """With red and blue exchanged."""
        return type(self)(self.stored, self.notes, not self.is_bgr).taken_from(self.origin)

    def taken_from(self, origin: bytes | Pixels | None) -> Self:
        self.origin = origin
        return self
