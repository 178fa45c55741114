"""`TensorAsStrided` and `Raster`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trtbuild_plugins.launch import ITEM_SIZES, Fill, Step
from trtbuild_plugins.ops.base import MAX_ELEMENTS, MAX_RANK, Operator, Shape, require
from trtbuild_plugins.ops.regions import Axis, Region

_REGION_LENGTH = 11


def _check_output(shape: Shape) -> None:
    require(min(shape, default=0) >= 0, f"the output shape {list(shape)} has a negative size")
    require(len(shape) <= MAX_RANK, f"the output has {len(shape)} axes, and TensorRT allows {MAX_RANK}")
    require(
        max([math.prod(shape), *shape]) <= MAX_ELEMENTS, f"the output {list(shape)} is too large for TensorRT"
    )


def _check_span(what: str, span: tuple[int, int], shape: Shape) -> None:
    count = math.prod(shape)
    require(
        span[0] >= 0 and span[1] < count,
        f"{what} addresses {span[0]} to {span[1]}, out of range for {count} elements",
    )


@dataclass(frozen=True)
class TensorAsStrided(Operator):
    """out[i0, i1, ...] = flat(x)[storage_offset + i0 * strides[0] + i1 * strides[1] + ...]"""

    sizes: Shape
    strides: Shape
    storage_offset: int = 0
    static = True

    def region(self) -> Region:
        packed = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        return Region(self.storage_offset, 0, tuple(map(Axis, self.sizes, self.strides, packed)))

    def check(self, shapes: Sequence[Shape]) -> None:
        require(len(self.sizes) == len(self.strides), "sizes and strides differ in length")
        require(
            min([*self.strides, self.storage_offset]) >= 0, "strides and storage_offset cannot be negative"
        )
        _check_output(self.sizes)
        if 0 not in self.sizes:
            _check_span("it reads", self.region().source_span(), shapes[0])

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        return [self.sizes]

    def steps(self, shapes: Sequence[Shape], dtype: str) -> list[Step]:
        return [] if 0 in self.sizes else [self.region().launch(dtype, 0, 1)]


@dataclass(frozen=True)
class Raster(Operator):
    """Copy one strided region from each input into a zeroed output, in order."""

    shape: Shape
    regions: Shape
    """Eleven for each input: source offset and 3 strides, destination offset and 3 strides, 3 sizes."""
    input_count = None
    static = True

    @classmethod
    def from_rows(cls, shape: Sequence[int], regions: Sequence[Sequence[int]]) -> Self:
        require(
            all(len(row) == _REGION_LENGTH for row in regions), f"a region needs {_REGION_LENGTH} integers"
        )
        return cls(tuple(shape), tuple(number for row in regions for number in row))

    def parts(self) -> dict[int, Region]:
        """By input, leaving out the empty ones."""
        starts = range(0, len(self.regions), _REGION_LENGTH)
        rows = (self.regions[start : start + _REGION_LENGTH] for start in starts)
        parts = (Region(row[0], row[4], tuple(map(Axis, row[8:], row[1:4], row[5:8]))) for row in rows)
        return {index: region for index, region in enumerate(parts) if region.elements}

    def check(self, shapes: Sequence[Shape]) -> None:
        _check_output(self.shape)
        require(
            len(self.regions) == _REGION_LENGTH * len(shapes),
            f"{len(shapes)} input(s) need one region of {_REGION_LENGTH} integers each",
        )
        require(
            all(n >= 0 for i, n in enumerate(self.regions) if i % _REGION_LENGTH >= 8),
            "a region has a negative size",
        )
        for index, region in self.parts().items():
            _check_span(f"region {index} reads", region.source_span(), shapes[index])
            _check_span(f"region {index} writes", region.target_span(), self.shape)
            require(region.is_nested() or self._distinct(region), f"region {index} writes an element twice")

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        return [self.shape]

    def steps(self, shapes: Sequence[Shape], dtype: str) -> list[Step]:
        parts, output, count = self.parts(), len(shapes), math.prod(self.shape)
        copies: list[Step] = [region.launch(dtype, index, output) for index, region in parts.items()]
        if sum(region.elements for region in parts.values()) >= count == self._written(list(parts.values())):
            return copies
        return [Fill(output, count * ITEM_SIZES[dtype], 0), *copies]

    def _distinct(self, region: Region) -> bool:
        return region.elements <= math.prod(self.shape) and self._written([region]) == region.elements

    def _written(self, regions: list[Region]) -> int:
        mask = np.zeros(math.prod(self.shape), bool)
        for region in regions:
            region.written(mask)[...] = True
        return int(np.count_nonzero(mask))
