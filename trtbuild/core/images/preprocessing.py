"""Preprocessing on the CPU. The kernel gives the same pixels."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.image import Pixels
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.resampling import is_vertical_first, spans


def scaled(pixels: Pixels, at: Placement) -> NDArray[Any]:
    """What an image puts in the rectangle `at.shown` of the input."""
    left, top, right, bottom = at.source
    source, to, shown = pixels[top:bottom, left:right], at.destination, at.shown
    if at.filter == "linear":
        whole = cv2.resize(source, (to.width, to.height), interpolation=cv2.INTER_LINEAR)
        return whole[shown.top - to.top :, shown.left - to.left :][: shown.height, : shown.width]
    rows, columns = spans(at)
    read = source[rows.first : rows.last, columns.first : columns.last]
    # As RGBA, Pillow would weigh the colours by the fourth channel.
    part = (
        Image.fromarray(read)
        if read.shape[2] == 3
        else Image.frombytes("CMYK", read.shape[1::-1], read.tobytes())
    )
    method = Image.Resampling[at.filter.upper()]
    # One pass at a time, so that the order is the kernel's with any release of Pillow.
    for vertical in (True, False) if is_vertical_first(rows, columns) else (False, True):
        if vertical:
            part = part.resize((part.width, rows.scaled), method, (0, rows.start, part.width, rows.end))
        else:
            part = part.resize(
                (columns.scaled, part.height), method, (columns.start, 0, columns.end, part.height)
            )
    whole = np.asarray(part)
    return whole[rows.skipped :, columns.skipped :][: rows.shown, : columns.shown]


def input_batch(placed: Sequence[tuple[Pixels, Placement]], preprocess: Preprocess) -> NDArray[Any]:
    """For a model of four planes, an image of three repeats its red. Only the checks give it such images."""
    size, count = placed[0][1].size, preprocess.planes
    canvases = np.full((len(placed), *size, count), preprocess.fill, np.uint8)
    for (pixels, at), canvas in zip(placed, canvases, strict=True):
        left, top, right, bottom = at.shown
        part = scaled(pixels, at)
        if part.shape[2] != count:
            part = (
                cv2.cvtColor(part, cv2.COLOR_RGB2GRAY)[..., None] if count == 1 else part[..., [0, 1, 2, 0]]
            )
        canvas[top:bottom, left:right] = part
        if preprocess.channels == "BGR" and count > 1:
            cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR if count == 3 else cv2.COLOR_RGBA2BGRA, canvas)
    if preprocess.layout == "NHWC":
        return canvases
    planes = np.empty((len(placed), count, *size), np.uint8)
    for canvas, own_planes in zip(canvases, planes, strict=True):
        cv2.split(canvas, list(own_planes))
    batch: NDArray[Any] = np.divide(planes, preprocess.divide_by, dtype=np.float32)
    mean, deviation = np.array(preprocess.by_plane(), np.float32)[..., None, None]
    return (batch - mean) / deviation if mean.any() or (deviation != 1).any() else batch


def preprocessed(images: Sequence[Pixels], preprocess: Preprocess) -> tuple[NDArray[Any], list[Placement]]:
    """The images as one input batch, and where each lies in it."""
    placements = [Placement.of(len(pixels), pixels.shape[1], preprocess) for pixels in images]
    return input_batch(list(zip(images, placements, strict=True)), preprocess), placements
