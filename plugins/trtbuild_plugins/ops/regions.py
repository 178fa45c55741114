"""A strided region: its bounds, and the fastest launch that copies it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtbuild_plugins.launch import THREADS, Launch, ceil_div, divisor, items_per_thread, kernel, vector_width

_TILE = 64
_SMALLEST_TILED_SIDE = 16


class Axis(NamedTuple):
    size: int
    source_step: int
    target_step: int


class Region(NamedTuple):
    source_offset: int
    target_offset: int
    axes: tuple[Axis, ...]

    @property
    def elements(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def source_span(self) -> tuple[int, int]:
        """The lowest and the highest address."""
        return _span(self.source_offset, [(a.size - 1) * a.source_step for a in self.axes])

    def target_span(self) -> tuple[int, int]:
        return _span(self.target_offset, [(a.size - 1) * a.target_step for a in self.axes])

    def simplified(self) -> "Region":
        """The same copy in the target's order, outermost axis first, with as few axes as possible."""
        source, target, turned = self.source_offset, self.target_offset, []
        for size, source_step, target_step in (axis for axis in self.axes if axis.size != 1):
            if target_step < 0:
                source, target = source + (size - 1) * source_step, target + (size - 1) * target_step
                source_step, target_step = -source_step, -target_step
            turned.append(Axis(size, source_step, target_step))
        merged: list[Axis] = []
        for axis in sorted(turned, key=lambda axis: -axis.target_step):
            if merged and merged[-1][1:] == (axis.size * axis.source_step, axis.size * axis.target_step):
                axis = axis._replace(size=merged.pop().size * axis.size)
            merged.append(axis)
        return Region(source, target, tuple(merged) or (Axis(1, 1, 1),))

    def is_nested(self) -> bool:
        """Each axis steps over all of those inside it, so no target element is written twice."""
        reach = 0
        for axis in reversed(self.simplified().axes):
            if axis.target_step <= reach:
                return False
            reach += (axis.size - 1) * axis.target_step
        return True

    def written(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The elements of the flat array `mask` that this region writes, as a view."""
        _, start, axes = self.simplified()
        return np.lib.stride_tricks.as_strided(
            mask[start:], [a.size for a in axes], [a.target_step for a in axes]
        )

    def launch(self, dtype: str, source: int, target: int) -> Launch:
        source_offset, target_offset, (*outer, inner) = self.simplified()
        rows = next((a for a in outer if a.source_step == 1 and a.size >= _SMALLEST_TILED_SIDE), None)
        is_wide = min(inner.size, abs(inner.source_step)) >= _SMALLEST_TILED_SIDE
        if rows and is_wide and inner.target_step == 1:
            outer.remove(rows)
            axes = [*outer, _in_groups(rows, _TILE), _in_groups(inner, _TILE)]
            variant, per_block = kernel("strided", dtype, 1, RANK=len(axes), TILED=True), 1
            tiling = (rows.size, inner.size, rows.target_step)
        else:
            aligned = [inner.size, target_offset, *(a.target_step for a in outer)]
            width = vector_width(dtype, *aligned) if inner.target_step == 1 else 1
            source_width = vector_width(dtype, source_offset, *(a.source_step for a in outer))
            contiguous = inner.source_step == 1 and source_width >= width
            axes = [*outer, _in_groups(inner, width)]
            items = items_per_thread(dtype, width, self.elements // width)
            variant = kernel(
                "strided", dtype, width, RANK=len(axes), TILED=False, ITEMS=items, CONTIGUOUS=contiguous
            )
            per_block, tiling = THREADS * items, (0, 0, 0)
        count = math.prod(axis.size for axis in axes)
        walk = [
            n for axis in reversed(axes) for n in (*divisor(axis.size), axis.source_step, axis.target_step)
        ]
        numbers = (source_offset, target_offset, count, inner.source_step, *tiling, *walk)
        return Launch(variant, ceil_div(count, per_block), (source, target), numbers)


def _span(offset: int, reaches: list[int]) -> tuple[int, int]:
    return offset + sum(min(reach, 0) for reach in reaches), offset + sum(max(reach, 0) for reach in reaches)


def _in_groups(axis: Axis, group: int) -> Axis:
    return Axis(ceil_div(axis.size, group), axis.source_step * group, axis.target_step * group)
