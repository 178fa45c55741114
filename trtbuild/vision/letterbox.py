"""Fit pictures into an engine's input."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trtbuild.bundle.preparation import Letterbox
from trtbuild.vision.decode import FirstFrame, Picture
from trtbuild.vision.placement import Placement

_WIDEST_RADIUS = 3  # Lanczos
_MOST_SCALED_PIXELS = 16_000_000


class Placed(NamedTuple):
    pixels: Any
    """A picture to pad, on the host or a GPU; or one already cropped to the input's size."""
    at: Placement


def place(picture: Any, recipe: Letterbox) -> Placed:
    """The part of pre-processing that needs no batch, so that any thread can do it."""
    height, width = picture.shape[:2]
    if recipe.fit == "pad":
        pixels, at = picture, Placement.centred(height, width, recipe.size)
    else:
        at = Placement.covering(height, width, recipe)
        pixels = _cropped(picture, at, recipe) if recipe.antialias else _cut_then_scaled(picture, recipe)
    return Placed(pixels, replace(at, first_frame=True) if isinstance(picture, FirstFrame) else at)


def input_batch(placed: Sequence[Placed], recipe: Letterbox) -> NDArray[Any]:
    canvases = np.full((len(placed), *recipe.size, 3), recipe.fill, np.uint8)
    for (picture, at), canvas in zip(placed, canvases, strict=True):
        area = canvas
        if recipe.fit == "pad":
            area = canvas[at.top : at.top + at.scaled_height, at.left : at.left + at.scaled_width]
        cv2.resize(picture, (area.shape[1], area.shape[0]), area, interpolation=cv2.INTER_LINEAR)
        if recipe.channels == "BGR":
            cv2.cvtColor(area, cv2.COLOR_RGB2BGR, area)
    if recipe.layout == "NHWC":
        return canvases
    planes = np.empty((len(placed), 3, *recipe.size), np.uint8)
    for canvas, own_planes in zip(canvases, planes, strict=True):
        cv2.split(canvas, list(own_planes))
    batch: NDArray[Any] = np.divide(planes, recipe.divide_by, dtype=np.float32)
    mean, deviation = np.array(recipe.by_plane(), np.float32)[..., None, None]
    return (batch - mean) / deviation if mean.any() or (deviation != 1).any() else batch


def letterbox(pictures: Sequence[Picture], recipe: Letterbox) -> tuple[NDArray[Any], list[Placement]]:
    """The pictures as one input batch, in the recipe's form."""
    placed = [place(picture, recipe) for picture in pictures]
    return input_batch(placed, recipe), [at for _, at in placed]


def _cut_then_scaled(picture: Picture, recipe: Letterbox) -> NDArray[Any]:
    if recipe.fit == "crop" and recipe.size[0] == recipe.size[1]:
        side = min(picture.shape[:2])
        top, left = ((length - side) // 2 for length in picture.shape[:2])
        picture = picture[top : top + side, left : left + side]
    return cv2.resize(picture, recipe.size[::-1], interpolation=cv2.INTER_LINEAR)


def _cropped(picture: Picture, at: Placement, recipe: Letterbox) -> Picture:
    """Scales only what the input shows: all of a thin picture, scaled, could take gigabytes."""
    method = Image.Resampling[recipe.interpolation.upper()]
    is_bilinear = recipe.interpolation == "bilinear"
    # Sharper filters give other pixels on a part than on the whole.
    if not is_bilinear and at.scaled_height * at.scaled_width <= _MOST_SCALED_PIXELS:
        whole = Image.fromarray(picture).resize((at.scaled_width, at.scaled_height), method)
        return np.asarray(whole.crop((-at.left, -at.top, at.size[1] - at.left, at.size[0] - at.top)))
    radius = 1 if is_bilinear else _WIDEST_RADIUS
    rows, top, bottom = _shown(at.height / at.scaled_height, -at.top, at.size[0], at.height, radius)
    columns, left, right = _shown(at.width / at.scaled_width, -at.left, at.size[1], at.width, radius)
    part = Image.fromarray(picture[rows, columns])
    return np.asarray(part.resize(at.size[::-1], method, (left, top, right, bottom)))


def _shown(step: float, skipped: int, count: int, length: int, radius: int) -> tuple[slice, float, float]:
    """Along one axis: the pixels that the filter reads, and where the input starts and ends among them."""
    start, end, reach = skipped * step, min((skipped + count) * step, length), radius * math.ceil(step) + 1
    first = max(int(start) - reach, 0)
    return slice(first, math.ceil(end) + reach), start - first, end - first
