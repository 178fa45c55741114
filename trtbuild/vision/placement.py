"""Where an image lies in an engine's input, and the way back."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.bundle.preparation import Letterbox

_ZERO = np.zeros((), np.float32)


@dataclass(frozen=True)
class Placement:
    """Where a picture of `height` x `width` lies in an input of `size`. A cropped one starts outside it."""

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
    def covering(cls, height: int, width: int, recipe: Letterbox) -> Self:
        """As torchvision's Resize and CenterCrop, with their rounding."""
        size = recipe.size
        rows, columns = (round(side * zoom) for side, zoom in zip(size, recipe.zoom, strict=True))
        if recipe.fit == "crop" and size[0] == size[1]:
            rows, columns = (rows * side // min(height, width) for side in (height, width))
        top, left = round((size[0] - rows) / 2), round((size[1] - columns) / 2)
        return cls(height, width, top, left, rows, columns, size)

    def restore(self, points: NDArray[np.float32], *, clip: bool = True) -> NDArray[np.float32]:
        """From input pixels to the picture's own. The last axis holds pairs of x, y."""
        origin, scale, extent = _way_back(self, points.shape[-1] // 2)
        restored: NDArray[np.float32] = (points - origin) * scale
        return np.minimum(np.maximum(restored, _ZERO), extent) if clip else restored


@functools.lru_cache(256)
def _way_back(at: Placement, pairs: int) -> tuple[NDArray[np.float32], ...]:
    sides = (at.left, at.top), (at.scaled_width, at.scaled_height), (at.width, at.height)
    origin, scaled, extent = np.array([pair * pairs for pair in sides], np.float32)
    return origin, extent / scaled, extent
