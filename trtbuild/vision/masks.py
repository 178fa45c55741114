"""Instance masks in a picture's own pixels, as the places where they switch on and off.

A mask is where a bilinear surface over the prototypes' grid is positive. Solving for its crossings costs as
much as the mask's outline, where testing each pixel would cost as much as its area.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from trtbuild.vision.placement import Placement

Switches = NDArray[np.int64]
"""Ascending indices into the pixels, column by column as COCO counts them. Each pair is a run's start and end."""


@dataclass(frozen=True, eq=False)
class Masks:
    """Nothing is worked out until it is asked for, so the thread that ran the engine never pays."""

    coefficients: NDArray[Any]
    prototypes: NDArray[Any]
    boxes: NDArray[np.float32]
    """In the picture's pixels. A mask is empty outside its box."""
    at: Placement

    def __getitem__(self, kept: NDArray[np.bool_]) -> Self:
        return dataclasses.replace(self, coefficients=self.coefficients[kept], boxes=self.boxes[kept])

    @functools.cached_property
    def switches(self) -> list[Switches]:
        return [self._trace(*item) for item in zip(self.coefficients, self.boxes, strict=True)]

    def dense(self) -> NDArray[np.bool_]:
        height = self.at.height
        masks = np.zeros((len(self.boxes), height, self.at.width), bool)
        for mask, switches in zip(masks, self.switches, strict=True):
            if len(switches):  # only its own columns are written, so the other pages are never touched
                left, right = switches[0] // height, -(-switches[-1] // height)
                lengths = np.diff(switches, prepend=left * height, append=right * height)
                columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, height)
                rows = np.flatnonzero(columns.any(axis=0))
                mask[rows[0] : rows[-1] + 1, left:right] = columns[:, rows[0] : rows[-1] + 1].T
        return masks

    def encoded(self) -> list[dict[str, Any]]:
        """COCO's compressed RLE."""
        from faster_coco_eval.core.mask import frPyObjects  # slow to import, and only masks need it

        size, encoded = [self.at.height, self.at.width], []
        for switches in self.switches:
            lengths = np.trim_zeros(np.diff(switches, prepend=0, append=math.prod(size)), "b")
            counts = frPyObjects({"size": size, "counts": lengths.tolist()}, *size)["counts"]
            encoded.append({"size": size.copy(), "counts": counts.decode()})
        return encoded

    def _trace(self, coefficients: NDArray[Any], box: NDArray[np.float32]) -> Switches:
        at = self.at
        left, top, right, bottom = np.ceil(np.nan_to_num(box)).astype(int).tolist()
        if left >= right or top >= bottom:
            return np.empty(0, np.int64)
        grid = self._logits(coefficients)
        rows, columns = grid.shape
        xs = ((np.arange(left, right) + 0.5) * (columns / at.width) - 0.5).clip(0, columns - 1)
        ys = ((np.array([top, bottom - 1]) + 0.5) * (rows / at.height) - 0.5).clip(0, rows - 1)
        first_row, first_column = int(ys[0]), int(xs[0])
        window = grid[first_row : int(ys[1]) + 2, first_column : int(xs[-1]) + 2]
        x, row = _crossings(window, xs - first_column)
        y = np.ceil((row + first_row + 0.5) * (at.height / rows) - 0.5).clip(top, bottom).astype(np.int64)
        switches, repeats = np.unique((x + left) * at.height + y, return_counts=True)
        return np.asarray(switches[repeats % 2 == 1])  # on and off at one pixel is no switch

    def _logits(self, coefficients: NDArray[Any]) -> NDArray[np.float32]:
        """Over the picture alone. The grid is refined until the padding is whole cells, as Ultralytics does."""
        at, (_, rows, _) = self.at, self.prototypes.shape
        stride = at.size[0] // rows
        cell = math.gcd(stride, at.top, at.left, at.scaled_height, at.scaled_width)
        coarse = np.nan_to_num(np.einsum("m,myx->yx", coefficients, self.prototypes, dtype=np.float32))
        fine: Any = cv2.resize(coarse, None, fx=stride // cell, fy=stride // cell)
        top, left = at.top // cell, at.left // cell
        return np.asarray(fine[top : top + at.scaled_height // cell, left : left + at.scaled_width // cell])


def _crossings(grid: NDArray[np.float32], xs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where `grid` changes sign down the lines at the ascending `xs`: an index into `xs`, and a fractional row.

    A line that is positive at an end crosses at an infinite row beyond it.
    """
    framed = np.full((len(grid) + 2, grid.shape[1] + 1), -1, np.float32)
    framed[1:-1, :-1], framed[1:-1, -1] = grid, grid[:, -1]
    positive = (framed > 0).view(np.uint8)
    down = positive[:-1] + positive[1:]
    row, column = np.divmod(np.flatnonzero((down[:, :-1] + down[:, 1:]) & 3 != 0), grid.shape[1])

    # Those cells have corners of both signs. Follow each line that passes through one.
    starts = np.searchsorted(xs, np.arange(grid.shape[1] + 1))
    counts = np.diff(starts)[column]
    line = np.arange(counts.sum()) + np.repeat(starts[column] - (counts.cumsum() - counts), counts)
    row, column = row.repeat(counts), column.repeat(counts)
    share = xs[line] - column
    above, below = (framed[r, column] * (1 - share) + framed[r, column + 1] * share for r in (row, row + 1))
    crosses = (above > 0) != (below > 0)
    line, row, above, below = line[crosses], row[crosses], above[crosses], below[crosses]
    inside = row - 1 + above / (above - below)
    return line, np.where(row == 0, -np.inf, np.where(row == len(grid), np.inf, inside))
