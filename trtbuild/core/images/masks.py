"""Instance masks in an image's own pixels, from a model's prototypes.

A mask is where a bilinear surface over the prototypes' grid is positive. Solving for its crossings costs as
much as the mask's outline, where testing each pixel would cost as much as its area.
"""

import functools
import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from trtbuild.core.images.placement import Placement
from trtbuild.core.images.runs import Runs, Switches


class Masks(Runs):
    """Nothing is worked out until it is asked for, so the thread that ran the engine never pays."""

    def __init__(
        self, coefficients: NDArray[Any], prototypes: NDArray[Any], boxes: NDArray[np.float32], at: Placement
    ) -> None:
        """`boxes` are in the image's pixels. A mask is empty outside its box."""
        self.coefficients, self.prototypes, self.boxes, self.at = coefficients, prototypes, boxes, at
        self.height, self.width = at.height, at.width

    def __getitem__(self, rows: NDArray[Any]) -> "Masks":
        return Masks(self.coefficients[rows], self.prototypes, self.boxes[rows], self.at)

    @functools.cached_property
    def switches(self) -> list[Switches]:
        return [self._trace(*item) for item in zip(self.coefficients, self.boxes, strict=True)]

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
        """Over the image alone. The grid is refined until the padding is whole cells, as Ultralytics does."""
        to, (_, rows, _) = self.at.destination, self.prototypes.shape
        stride = self.at.size[0] // rows
        cell = math.gcd(stride, to.top, to.left, to.height, to.width)
        coarse = np.nan_to_num(np.einsum("m,myx->yx", coefficients, self.prototypes, dtype=np.float32))
        fine: Any = cv2.resize(coarse, None, fx=stride // cell, fy=stride // cell)
        top, left = to.top // cell, to.left // cell
        return np.asarray(fine[top : top + to.height // cell, left : left + to.width // cell])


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
