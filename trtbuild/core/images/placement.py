"""Where an image lies in an engine's input, and the way back."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.fits import FITS
from trtbuild.core.images.image import Window

_ZERO = np.zeros((), np.float32)
_LEAST_STRIDE = 32  # Ultralytics pads to this, even for a model with a finer one
WIDE_AND_TALL = ((1080, 1920), (640, 480))
"""The heights and widths of a video's frame, and of an upright photo."""


def padding_step(stride: int) -> int:
    return math.lcm(stride, _LEAST_STRIDE)


def padded_sizes(preprocess: Preprocess, images: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The inputs that `rect` makes of images of these sizes, where they are smaller than the whole."""
    sizes = (Placement.of(*image, preprocess).trimmed(preprocess).size for image in images)
    return [size for size in dict.fromkeys(sizes) if size != preprocess.size]


@dataclass(frozen=True)
class Placement:
    """The rectangle `source` of a `height` x `width` image is scaled to `destination`, in an input of `size`."""

    height: int
    width: int
    size: tuple[int, int]
    source: Window
    destination: Window
    filter: str = "linear"
    scale: float | None = None
    """Image pixels for one of the input's, if results go back by this and not by the rounded rectangles."""
    upsampling: str = "bilinear"

    @classmethod
    @functools.lru_cache(256)
    def of(cls, height: int, width: int, preprocess: Preprocess) -> Self:
        rectangles = FITS[preprocess.fit](height, width, preprocess)
        size = (
            (rectangles[1].height, rectangles[1].width)
            if preprocess.fit == "proportional"
            else preprocess.size
        )
        scale = (
            max(height / size[0], width / size[1]) if preprocess.fit == "top_left" else None
        )  # as YOLOX does
        return cls(height, width, size, *rectangles, preprocess.filter, scale, preprocess.upsampling)

    @classmethod
    def unscaled(cls, size: tuple[int, int]) -> Self:
        """Of an image that is the input as it stands."""
        whole = Window(0, 0, size[1], size[0])
        return cls(*size, size, whole, whole)

    def trimmed(self, preprocess: Preprocess) -> Self:
        """With only the padding that brings each side to a multiple of the stride, as the option `rect` asks."""
        to, step = self.destination, padding_step(preprocess.stride)
        needed = map(max, (to.height, to.width), preprocess.min_size)
        rows, columns = ((side - least) // step * step for side, least in zip(self.size, needed, strict=True))
        top, left = max(to.top - rows // 2, 0), max(to.left - columns // 2, 0)
        moved = Window(left, top, left + to.width, top + to.height)
        return replace(self, size=(self.size[0] - rows, self.size[1] - columns), destination=moved)

    @functools.cached_property
    def shown(self) -> Window:
        """The part of `destination` that is inside the input."""
        left, top, right, bottom = self.destination
        return Window(max(left, 0), max(top, 0), min(right, self.size[1]), min(bottom, self.size[0]))

    def restore(self, points: NDArray[np.float32], *, clip: bool = True) -> NDArray[np.float32]:
        """From input pixels to the image's own. The last axis holds pairs of x, y."""
        pairs = points.shape[-1] // 2
        if (known := self._ways_back.get(pairs)) is None:
            rectangles = [(x.left, x.top, x.width, x.height) for x in (self.source, self.destination)]
            (start, taken), (origin, scaled) = np.tile(
                np.array(rectangles, np.float32).reshape(2, 2, 2), pairs
            )
            extent = np.array((self.width, self.height) * pairs, np.float32)
            scale = np.full_like(taken, self.scale) if self.scale else taken / scaled
            known = self._ways_back[pairs] = origin - start / scale, scale, extent
        origin, scale, extent = known
        restored: NDArray[np.float32] = points - origin
        restored *= scale
        if clip:
            np.minimum(np.maximum(restored, _ZERO, out=restored), extent, out=restored)
        return restored

    @functools.cached_property
    def _ways_back(self) -> dict[int, tuple[NDArray[np.float32], ...]]:
        """By the number of pairs. Images of one size share a placement, and so this work."""
        return {}
