"""Round a convolution's filters to 8 bits. It takes no images, so a rebuild gets the same ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.ops.quantized import FORMATS, Format

_HALF = np.finfo(np.float16)


def as_scale(wanted: Any) -> NDArray[np.float64]:
    """The nearest normal FP16 number: a scale has its tensor's dtype."""
    return np.asarray(np.clip(wanted, _HALF.smallest_normal, _HALF.max), np.float16).astype(np.float64)


def round_filters(weight: NDArray[Any], format: str) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """The weight as `format` holds it, and each filter's scale.

    Neighbouring pixels are alike, and activations are not centred on 0, so errors that share a sign add up.
    They are made to cancel within each window, and then within each filter.
    """
    numbers, (filters, _, height, width) = FORMATS[format], weight.shape
    scales = as_scale(np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / numbers.highest)
    levels = np.clip(weight / scales, numbers.lowest, numbers.highest)
    rounded = numbers.nearest(levels)
    for rows in ((-1, height * width), (filters, -1)):
        rounded = _balanced(levels.reshape(rows), rounded.reshape(rows), numbers)
    return (rounded.reshape(weight.shape) * scales).astype(weight.dtype), scales.ravel()


def _balanced(levels: NDArray[Any], rounded: NDArray[Any], numbers: Format) -> NDArray[Any]:
    """Round the closest calls of each row the other way, for as long as that shrinks the row's total error."""
    errors, steps = levels - rounded, numbers.step(levels)
    total = errors.sum(axis=1, keepdims=True)
    steps = np.where(errors * total > 0, steps, np.inf)  # the others would move the wrong way
    order = np.argsort(steps - 2 * np.abs(errors), axis=1, kind="stable")
    moved = np.take_along_axis(steps, order, axis=1)
    with np.errstate(invalid="ignore"):
        helps = moved.cumsum(axis=1) - moved / 2 < np.abs(total)
    changes = np.empty_like(rounded)
    np.put_along_axis(changes, order, np.where(helps, moved, 0), axis=1)
    return np.asarray(rounded + np.sign(total) * changes)
