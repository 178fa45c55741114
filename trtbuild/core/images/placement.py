"""Where an image lies in an engine's input, and the way back."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.preprocess import Preprocess

_ZERO = np.zeros((), np.float32)


@dataclass(frozen=True)
class Placement:
    """Where an image of `height` x `width` lies in an input of `size`. A cropped one starts outside it."""

    height: int
    width: int
    top: int
    left: int
    scaled_height: int
    scaled_width: int
    size: tuple[int, int]
    first_frame: bool = False
    """Its file holds more."""

    @classmethod
    @functools.lru_cache(256)
    def centred(cls, height: int, width: int, size: tuple[int, int]) -> Self:
        scale = min(size[0] / height, size[1] / width)
        rows, columns = max(round(height * scale), 1), max(round(width * scale), 1)
        return cls(height, width, (size[0] - rows) // 2, (size[1] - columns) // 2, rows, columns, size)

    @classmethod
    def covering(cls, height: int, width: int, preprocess: Preprocess) -> Self:
        """As torchvision's Resize and CenterCrop, with their rounding."""
        size = preprocess.size
        rows, columns = (round(side * zoom) for side, zoom in zip(size, preprocess.zoom, strict=True))
        if preprocess.fit == "crop" and size[0] == size[1]:
            rows, columns = (rows * side // min(height, width) for side in (height, width))
        top, left = round((size[0] - rows) / 2), round((size[1] - columns) / 2)
        return cls(height, width, top, left, rows, columns, size)

    def restore(self, points: NDArray[np.float32], *, clip: bool = True) -> NDArray[np.float32]:
        """From input pixels to the image's own. The last axis holds pairs of x, y."""
        pairs = points.shape[-1] // 2
        if (known := self._ways_back.get(pairs)) is None:
            sides = (self.left, self.top), (self.scaled_width, self.scaled_height), (self.width, self.height)
            origin, scaled, extent = np.array([pair * pairs for pair in sides], np.float32)
            known = self._ways_back[pairs] = origin, extent / scaled, extent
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
