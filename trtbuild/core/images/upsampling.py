"""Scale a model's map back to its image. The CPU and the kernel both take their weights from here."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.images.placement import Placement

RESTORED = "restored maps"
"""Among a batch's outputs: each image's map, if the GPU has scaled it already."""
_BAND_VALUES = 1 << 18
_CUBIC = -0.75  # torch's and OpenCV's


class Taps(NamedTuple):
    """Along one axis: the cells that each pixel reads, and their weights. Both are [pixels, taps]."""

    cells: NDArray[np.int32]
    weights: NDArray[np.float32]

    def part(self, pixels: slice) -> "Taps":
        return Taps(self.cells[pixels], self.weights[pixels])


@functools.lru_cache(64)
def map_taps(at: Placement, shape: tuple[int, int]) -> tuple[Taps, Taps]:
    """Of the image's rows and its columns, in a map of `shape` that covers the input."""
    to, method = at.destination, at.upsampling

    def along(cells: int, side: int, start: int, length: int, pixels: int) -> Taps:
        if cells == side or (length == side and not method.endswith("_twice")):
            taps = _scaling(length if cells == side else cells, pixels, method)
            return Taps(taps.cells + start, taps.weights)
        # To the input's size, where the padding is whole pixels and is cut off, and from there to the image's.
        first, second = _scaling(cells, side, method), _scaling(length, pixels, method)
        read = second.cells + start
        weights = first.weights[read] * second.weights[..., None]
        return Taps(first.cells[read].reshape(pixels, -1), weights.reshape(pixels, -1))

    return (
        along(shape[0], at.size[0], to.top, to.height, at.height),
        along(shape[1], at.size[1], to.left, to.width, at.width),
    )


def map_dtype(channels: int, labels: bool) -> type:
    return np.float32 if not labels else np.uint8 if channels <= 256 else np.uint16


def restored(maps: NDArray[Any], at: Placement, labels: bool) -> NDArray[Any]:
    """From [channels, rows, columns] to the image's size. With `labels`, each pixel is its best channel."""
    result: NDArray[Any] = np.empty((at.height, at.width), map_dtype(len(maps), labels))
    for rows, values in scaled(maps, *map_taps(at, maps.shape[1:])):
        result[rows] = (
            values[..., 0] if not labels else values.argmax(2) if len(maps) > 1 else values[..., 0] > 0
        )
    return result


def scaled(maps: NDArray[Any], rows: Taps, columns: Taps) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Bands of rows, each [rows, columns, channels], so that many classes on a large image take little memory."""
    cells = np.ascontiguousarray(maps.transpose(1, 2, 0), np.float32)
    step = max(_BAND_VALUES // (len(maps) * max(len(columns.cells), cells.shape[1])), 1)
    for top in range(0, len(rows.cells), step):
        band = slice(top, top + step)
        yield band, _weighed(_weighed(cells, rows.part(band), 0), columns, 1)


def _weighed(values: NDArray[np.float32], taps: Taps, axis: int) -> Any:
    shape = (-1, *[1] * (2 - axis))
    pairs = zip(taps.cells.T, taps.weights.T, strict=True)
    return sum(values.take(cells, axis) * weights.reshape(shape) for cells, weights in pairs)


def _scaling(cells: int, pixels: int, method: str) -> Taps:
    """As torch's `interpolate` scales."""
    if method == "corners_twice":
        places = np.linspace(0, cells - 1, pixels)
    else:
        places = (np.arange(pixels) + 0.5) * (cells / pixels) - 0.5
    read = np.floor(places)[:, None] + ((-1, 0, 1, 2) if method == "bicubic" else (0, 1))
    x = np.abs(places[:, None] - read)
    weights = 1 - x
    if method == "bicubic":
        weights = np.where(
            x <= 1, ((_CUBIC + 2) * x - _CUBIC - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * _CUBIC
        )
    return Taps(read.clip(0, cells - 1).astype(np.int32), weights.astype(np.float32))
