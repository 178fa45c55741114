"""Fit images into an engine's input."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.decode import FirstFrame, Pixels
from trtbuild.core.images.placement import Placement

_WIDEST_RADIUS = 3  # Lanczos
_MOST_SCALED_PIXELS = 16_000_000


class Placed(NamedTuple):
    pixels: Any
    """An image to pad, on the host or a GPU; or one already cropped to the input's size."""
    at: Placement


def place(image: Any, preprocess: Preprocess) -> Placed:
    """The part of pre-processing that needs no batch, so that any thread can do it."""
    height, width = image.shape[:2]
    if preprocess.fit == "pad":
        pixels, at = image, Placement.centred(height, width, preprocess.size)
    else:
        at = Placement.covering(height, width, preprocess)
        pixels = (
            _cropped(image, at, preprocess) if preprocess.antialias else _cut_then_scaled(image, preprocess)
        )
    return Placed(pixels, replace(at, first_frame=True) if isinstance(image, FirstFrame) else at)


def input_batch(placed: Sequence[Placed], preprocess: Preprocess) -> NDArray[Any]:
    canvases = np.full((len(placed), *preprocess.size, 3), preprocess.fill, np.uint8)
    for (image, at), canvas in zip(placed, canvases, strict=True):
        area = canvas
        if preprocess.fit == "pad":
            area = canvas[at.top : at.top + at.scaled_height, at.left : at.left + at.scaled_width]
        cv2.resize(image, (area.shape[1], area.shape[0]), area, interpolation=cv2.INTER_LINEAR)
        if preprocess.channels == "BGR":
            cv2.cvtColor(area, cv2.COLOR_RGB2BGR, area)
    if preprocess.layout == "NHWC":
        return canvases
    planes = np.empty((len(placed), 3, *preprocess.size), np.uint8)
    for canvas, own_planes in zip(canvases, planes, strict=True):
        cv2.split(canvas, list(own_planes))
    batch: NDArray[Any] = np.divide(planes, preprocess.divide_by, dtype=np.float32)
    mean, deviation = np.array(preprocess.by_plane(), np.float32)[..., None, None]
    return (batch - mean) / deviation if mean.any() or (deviation != 1).any() else batch


def preprocessed(images: Sequence[Pixels], preprocess: Preprocess) -> tuple[NDArray[Any], list[Placement]]:
    """The images as one input batch, in the recipe's form."""
    placed = [place(image, preprocess) for image in images]
    return input_batch(placed, preprocess), [at for _, at in placed]


def _cut_then_scaled(image: Pixels, preprocess: Preprocess) -> NDArray[Any]:
    if preprocess.fit == "crop" and preprocess.size[0] == preprocess.size[1]:
        side = min(image.shape[:2])
        top, left = ((length - side) // 2 for length in image.shape[:2])
        image = image[top : top + side, left : left + side]
    return cv2.resize(image, preprocess.size[::-1], interpolation=cv2.INTER_LINEAR)


def _cropped(image: Pixels, at: Placement, preprocess: Preprocess) -> Pixels:
    """Scales only what the input shows: all of a thin image, scaled, could take gigabytes."""
    method = Image.Resampling[preprocess.interpolation.upper()]
    is_bilinear = preprocess.interpolation == "bilinear"
    # Sharper filters give other pixels on a part than on the whole.
    if not is_bilinear and at.scaled_height * at.scaled_width <= _MOST_SCALED_PIXELS:
        whole = Image.fromarray(image).resize((at.scaled_width, at.scaled_height), method)
        return np.asarray(whole.crop((-at.left, -at.top, at.size[1] - at.left, at.size[0] - at.top)))
    radius = 1 if is_bilinear else _WIDEST_RADIUS
    rows, top, bottom = _shown(at.height / at.scaled_height, -at.top, at.size[0], at.height, radius)
    columns, left, right = _shown(at.width / at.scaled_width, -at.left, at.size[1], at.width, radius)
    part = Image.fromarray(image[rows, columns])
    return np.asarray(part.resize(at.size[::-1], method, (left, top, right, bottom)))


def _shown(step: float, skipped: int, count: int, length: int, radius: int) -> tuple[slice, float, float]:
    """Along one axis: the pixels that the filter reads, and where the input starts and ends among them."""
    start, end, reach = skipped * step, min((skipped + count) * step, length), radius * math.ceil(step) + 1
    first = max(int(start) - reach, 0)
    return slice(first, math.ceil(end) + reach), start - first, end - first
