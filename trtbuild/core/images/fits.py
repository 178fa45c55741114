"""The ways to fit an image to an input. Each chooses a rectangle of the image, and one of the input to scale it to.

The second may reach beyond the input, which cuts it off. What it leaves uncovered gets the fill.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from trtbuild.core.images.image import Window

if TYPE_CHECKING:
    from trtbuild.core.bundle.preprocess import Preprocess

Rectangles = tuple[Window, Window]


def pad(height: int, width: int, preprocess: "Preprocess") -> Rectangles:
    """All of the image, in its own proportions, in the middle."""
    size = preprocess.size
    scale = min(size[0] / height, size[1] / width)
    rows, columns = max(round(height * scale), 1), max(round(width * scale), 1)
    top, left = (size[0] - rows) // 2, (size[1] - columns) // 2
    return Window(0, 0, width, height), Window(left, top, left + columns, top + rows)


def top_left(height: int, width: int, preprocess: "Preprocess") -> Rectangles:
    """All of the image, in its own proportions, padded below and to the right. Its sides are rounded down."""
    scale = min(preprocess.size[0] / height, preprocess.size[1] / width)
    return Window(0, 0, width, height), Window(0, 0, max(int(width * scale), 1), max(int(height * scale), 1))


def proportional(height: int, width: int, preprocess: "Preprocess") -> Rectangles:
    """All of the image, in its own proportions, with transformers' rounding. The input takes that size."""
    whole, to = top_left(height, width, preprocess)
    rows, columns = to.height, to.width
    if preprocess.edges:
        (shortest, longest, step), (short, long) = preprocess.edges, sorted((height, width))
        exact = longest * short / long if long / short * shortest > longest else shortest
        sides = round(exact), long if round(exact) == short else int(exact * long / short)
        own = [side - side % step for side in (sides if height <= width else sides[::-1])]
        if preprocess.least_scaling:
            scale = min(shortest / height, shortest / width, key=lambda x: abs(1 - x))
            own = [round(scale * side / step) * step for side in (height, width)]
        if own[0] <= preprocess.size[0] and own[1] <= preprocess.size[1]:
            rows, columns = own
    return whole, Window(0, 0, max(columns, preprocess.min_size[1]), max(rows, preprocess.min_size[0]))


def cover(height: int, width: int, preprocess: "Preprocess") -> Rectangles:
    """The middle of the image, for an input that is not square, with timm's rounding."""
    rows, columns = _zoomed(preprocess)
    step = min(height / rows, width / columns)
    return Window(0, 0, width, height), _centred(round(height / step), round(width / step), preprocess)


def stretch(height: int, width: int, preprocess: "Preprocess") -> Rectangles:
    """All of the image, in the input's proportions."""
    return Window(0, 0, width, height), _centred(*_zoomed(preprocess), preprocess)


def crop(height: int, width: int, preprocess: "Preprocess") -> Rectangles:
    """The middle of the image, with the rounding of torchvision's Resize and CenterCrop. Only for a square input."""
    if preprocess.size[0] != preprocess.size[1]:
        return stretch(height, width, preprocess)
    side = min(height, width)
    if preprocess.antialias:
        rows = _zoomed(preprocess)[0]
        return Window(0, 0, width, height), _centred(rows * height // side, rows * width // side, preprocess)
    top, left = (height - side) // 2, (width - side) // 2  # OpenCV's users cut first, and scale after
    return Window(left, top, left + side, top + side), _centred(*preprocess.size, preprocess)


FITS: dict[str, Callable[[int, int, "Preprocess"], Rectangles]] = {
    "pad": pad,
    "top_left": top_left,
    "proportional": proportional,
    "crop": crop,
    "cover": cover,
    "stretch": stretch,
}


def _zoomed(preprocess: "Preprocess") -> tuple[int, int]:
    (rows, columns), zoom = preprocess.size, preprocess.zoom if preprocess.antialias else (1, 1)
    return round(rows * zoom[0]), round(columns * zoom[1])


def _centred(rows: int, columns: int, preprocess: "Preprocess") -> Window:
    whole = math.ceil if preprocess.floor_crop else round  # the margins are negative
    top, left = whole((preprocess.size[0] - rows) / 2), whole((preprocess.size[1] - columns) / 2)
    return Window(left, top, left + columns, top + rows)
