"""Pillow's antialiased scaling, along one axis: which pixels it reads, and with what weights."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.images.placement import Placement

WEIGHT_BITS = 22
_MOST_SCALED_PIXELS = 16_000_000
_FILTERS: dict[str, tuple[float, Callable[[Any], Any]]] = {
    "nearest": (0.5, np.ones_like),
    "box": (0.5, lambda x: (x > -0.5) & (x <= 0.5)),
    "bilinear": (1, lambda x: (1 - abs(x)).clip(0)),
    "hamming": (1, lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)) * (abs(x) < 1)),
    "bicubic": (2, lambda x: _cubic(abs(x))),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3)),
}
"""Each one's radius and function."""


class Span(NamedTuple):
    """The pixels from `first` to `last` are read. `start` to `end` among them becomes `scaled` pixels."""

    first: int
    last: int
    start: float
    end: float
    scaled: int
    skipped: int
    shown: int
    """Of the scaled pixels, this many are in the input, after those that are skipped."""

    @property
    def step(self) -> float:
        return float(np.float32(self.end) - np.float32(self.start)) / self.scaled  # Pillow's box is FP32


@functools.lru_cache(256)
def spans(at: Placement) -> tuple[Span, Span]:
    """Of the source rectangle's rows, and its columns."""
    to, shown = at.destination, at.shown
    # Sharper filters give other pixels on a part than on the whole. But a thin image, scaled, could take gigabytes.
    whole = at.filter != "bilinear" and to.height * to.width <= _MOST_SCALED_PIXELS

    def span(length: int, scaled: int, skipped: int, count: int) -> Span:
        if whole:
            return Span(0, length, 0, length, scaled, skipped, count)
        step = length / scaled
        start, end = skipped * step, min((skipped + count) * step, length)
        reach = math.ceil(_FILTERS[at.filter][0]) * math.ceil(step) + 1
        first, last = max(int(start) - reach, 0), min(math.ceil(end) + reach, length)
        return Span(first, last, start - first, end - first, count, 0, count)

    return (
        span(at.source.height, to.height, shown.top - to.top, shown.height),
        span(at.source.width, to.width, shown.left - to.left, shown.width),
    )


def is_vertical_first(rows: Span, columns: Span) -> bool:
    """Pillow 13's order of its two passes. The first is rounded and clipped to bytes, so the order shows."""
    fewer_rows, fewer_columns = (span.last - span.first - span.scaled for span in (rows, columns))
    return fewer_rows > max(2 * fewer_columns, 0)


@functools.lru_cache(256)
def taps(span: Span, name: str) -> NDArray[np.int32]:
    """A row for each shown pixel: the first pixel that it reads, and then the weights of that one and the next."""
    (radius, weight), length, step = _FILTERS[name], span.last - span.first, span.step
    start, shown = float(np.float32(span.start)), slice(span.skipped, span.skipped + span.shown)
    if name == "nearest":  # Pillow adds up its steps, and rounding decides the ties
        places = np.cumsum([start + step / 2, *[step] * (span.scaled - 1)])[shown].clip(0, length - 1)
        return np.column_stack([places, np.full(span.shown, 1 << WEIGHT_BITS)]).astype(np.int32)
    widened = max(step, 1)
    centres = start + (np.arange(span.scaled)[shown, None] + 0.5) * step
    low, high = ((centres + side * radius * widened + 0.5).astype(int).clip(0, length) for side in (-1, 1))
    count = int((high - low).max())
    places = np.minimum(low, length - count) + np.arange(count)
    weights = weight((places - centres + 0.5) * (1 / widened)) * ((low <= places) & (places < high))
    weights = weights / weights.sum(axis=1, keepdims=True) * (1 << WEIGHT_BITS)
    return np.column_stack([places[:, 0], weights + np.copysign(0.5, weights)]).astype(np.int32)


def _cubic(x: Any) -> Any:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2))
