"""Instance masks in an image's own pixels, from a model's prototypes.

A mask is where a bilinear surface over the prototypes' grid is positive. Solving for its crossings costs as
much as the mask's outline, where testing each pixel would cost as much as its area.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from trtbuild.core.images.placement import Placement
from trtbuild.core.images.runs import Runs, Switches

CUTS = "cuts"
"""Among an image's outputs, in place of its prototypes: a `Cut` for each detection, which the GPU made."""


class Cut(NamedTuple):
    """One mask's weighted sum of the prototypes, in the cells around its box."""

    left: int
    top: int
    logits: NDArray[np.float32]
    stride: int
    """How many of the input's pixels a cell spans."""


def margin(at: Placement, stride: int) -> int:
    """How many cells past its box a mask can be read: its last pixel's centre may lie half a pixel outside."""
    return 1 + math.ceil(at.destination.width / at.source.width / (2 * stride))


def cut_mask(coefficients: NDArray[Any], prototypes: NDArray[Any], box: NDArray[Any], at: Placement) -> Cut:
    """`box` is in the input's pixels. The masks kernel does the same."""
    stride, (_, rows, columns) = at.size[0] // prototypes.shape[1], prototypes.shape
    beyond = margin(at, stride) + 1
    edges = np.floor(np.nan_to_num(box) / stride) + np.array([-1, -1, beyond, beyond])
    left, top, right, bottom = edges.clip(0, (columns, rows) * 2).astype(int).tolist()
    part = prototypes[:, top:bottom, left:right]
    return Cut(left, top, np.einsum("m,myx->yx", coefficients, part, dtype=np.float32), stride)


class Masks(Runs):
    """No outline is traced until it is asked for, so the thread that ran the engine never pays."""

    def __init__(self, cuts: Sequence[Callable[[], Cut]], boxes: NDArray[np.float32], at: Placement) -> None:
        """`boxes` are in the input's pixels. A mask is empty outside its box."""
        self.cuts, self.boxes, self.at = cuts, boxes, at
        self.height, self.width = at.height, at.width

    def __getitem__(self, rows: NDArray[Any]) -> "Masks":
        return Masks([self.cuts[row] for row in np.arange(len(self.cuts))[rows]], self.boxes[rows], self.at)

    def have_pixels(self) -> list[bool]:
        """At the input's size, which is where Ultralytics decides it."""
        boxes = np.ceil(np.nan_to_num(self.boxes)).clip(0, self.at.size[::-1] * 2).astype(int).tolist()
        return [_has_pixels(cut(), *box) for cut, box in zip(self.cuts, boxes, strict=True)]

    @functools.cached_property
    def switches(self) -> list[Switches]:
        return [self._trace(*item) for item in zip(self.cuts, self.at.restore(self.boxes), strict=True)]

    def _trace(self, cut: Callable[[], Cut], box: NDArray[np.float32]) -> Switches:
        at = self.at
        left, top, right, bottom = np.ceil(np.nan_to_num(box)).astype(int).tolist()
        if left >= right or top >= bottom:
            return np.empty(0, np.int64)
        grid = self._logits(cut())
        rows, columns = grid.shape
        xs = ((np.arange(left, right) + 0.5) * (columns / at.width) - 0.5).clip(0, columns - 1)
        ys = ((np.array([top, bottom - 1]) + 0.5) * (rows / at.height) - 0.5).clip(0, rows - 1)
        first_row, first_column = int(ys[0]), int(xs[0])
        window = grid[first_row : int(ys[1]) + 2, first_column : int(xs[-1]) + 2]
        x, row = _crossings(window, xs - first_column)
        y = np.ceil((row + first_row + 0.5) * (at.height / rows) - 0.5).clip(top, bottom).astype(np.int64)
        switches, repeats = np.unique((x + left) * at.height + y, return_counts=True)
        return np.asarray(switches[repeats % 2 == 1])  # on and off at one pixel is no switch

    def _logits(self, cut: Cut) -> NDArray[np.float32]:
        """Over the image alone. The grid is refined until the padding is whole cells, as Ultralytics does."""
        to, stride, (rows, columns) = self.at.destination, cut.stride, cut.logits.shape
        cell = math.gcd(stride, to.top, to.left, to.height, to.width)
        coarse = np.zeros([side // stride for side in self.at.size], np.float32)
        coarse[cut.top : cut.top + rows, cut.left : cut.left + columns] = np.nan_to_num(cut.logits)
        fine: Any = cv2.resize(coarse, None, fx=stride // cell, fy=stride // cell)
        top, left = to.top // cell, to.left // cell
        return np.asarray(fine[top : top + to.height // cell, left : left + to.width // cell])


def _has_pixels(cut: Cut, left: int, top: int, right: int, bottom: int) -> bool:
    if left >= right or top >= bottom:
        return False
    x, y = cut.left * cut.stride, cut.top * cut.stride
    # Four positive cells around the box's centre settle nearly every mask, without scaling it.
    column, row = (
        int((a + b) / 2 / cut.stride - 0.5) for a, b in ((left - x, right - x), (top - y, bottom - y))
    )
    is_roomy = min(right - left, bottom - top) > 2 * cut.stride
    if is_roomy and cut.logits[row : row + 2, column : column + 2].min() > 0:
        return True
    scaled = cv2.resize(cut.logits, None, fx=cut.stride, fy=cut.stride)
    return bool((scaled[top - y : bottom - y, left - x : right - x] > 0).any())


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
