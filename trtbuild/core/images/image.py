"""An image, wherever its pixels are."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Upright RGB on the host: [height, width, 3]."""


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
    notes: tuple[str, ...]
    """What was left out of its file, for the result to repeat."""

    @abstractmethod
    def pixels(self) -> Pixels: ...

    @abstractmethod
    def window(self, part: Window) -> Self:
        """A part of it, as an image of its own. Nothing is copied."""


class HostImage(Image):
    __slots__ = ("_pixels", "height", "notes", "width")

    def __init__(self, pixels: Pixels, notes: tuple[str, ...] = ()) -> None:
        self._pixels, self.notes = pixels, notes
        self.height, self.width, _ = pixels.shape

    def pixels(self) -> Pixels:
        return self._pixels

    def window(self, part: Window) -> Self:
        return type(self)(self._pixels[part.top : part.bottom, part.left : part.right], self.notes)
