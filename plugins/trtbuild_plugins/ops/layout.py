"""`SimpleUpsample` and `Stack`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from trtbuild_plugins.launch import (
    THREADS,
    Launch,
    Step,
    ceil_div,
    divisor,
    items_per_thread,
    kernel,
    vector_width,
)
from trtbuild_plugins.ops.base import MAX_RANK, Operator, Shape, require


@dataclass(frozen=True)
class SimpleUpsample(Operator):
    """out[t * U + u] = x[t] + bias[u], for x [T,C] and bias [U,C]."""

    input_count = 2

    def check(self, shapes: Sequence[Shape]) -> None:
        x, bias = shapes
        require(
            len(x) == len(bias) == 2 and x[1] == bias[1] and min(bias) >= 1,
            f"needs x [T, C] and a bias [U, C], not {list(x)} and {list(bias)}",
        )

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        (frames, channels), (factor, _) = shapes
        return [(frames * factor, channels)]

    def steps(self, shapes: Sequence[Shape], dtype: str) -> list[Step]:
        (frames, channels), (factor, _) = shapes
        width = vector_width(dtype, channels)
        count = frames * channels // width
        numbers = (count, factor, *divisor(channels // width))
        launch = Launch(kernel("upsample", dtype, width), ceil_div(count, THREADS), (0, 1, 2), numbers)
        return [launch] if count else []


@dataclass(frozen=True)
class Stack(Operator):
    """Join inputs of one shape along a new axis."""

    axis: int = 0
    input_count = None
    MAX_INPUTS: ClassVar[int] = 500  # their addresses must fit in a kernel's 4 KB of arguments

    def position(self, rank: int) -> int:
        return self.axis % (rank + 1)

    def check(self, shapes: Sequence[Shape]) -> None:
        rank = len(shapes[0])
        require(len(shapes) <= self.MAX_INPUTS, f"takes at most {self.MAX_INPUTS} inputs, not {len(shapes)}")
        require(
            len(set(shapes)) == 1,
            f"the inputs' shapes differ: {', '.join(str(list(s)) for s in dict.fromkeys(shapes))}",
        )
        require(-rank - 1 <= self.axis <= rank, f"axis {self.axis} is outside {-rank - 1} to {rank}")
        require(rank < MAX_RANK, f"the output would have over {MAX_RANK} axes")

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        shape, axis = shapes[0], self.position(len(shapes[0]))
        return [(*shape[:axis], len(shapes), *shape[axis:])]

    def steps(self, shapes: Sequence[Shape], dtype: str) -> list[Step]:
        inner = math.prod(shapes[0][self.position(len(shapes[0])) :])
        total = len(shapes) * math.prod(shapes[0])
        if not total:
            return []
        width = vector_width(dtype, total)
        count, items = total // width, items_per_thread(dtype, width, total // width)
        variant = kernel(
            "stack", dtype, width, INPUTS=len(shapes), ITEMS=items, CONTIGUOUS=inner % width == 0
        )
        buffers, numbers = tuple(range(len(shapes) + 1)), (count, *divisor(inner))
        return [Launch(variant, ceil_div(count, THREADS * items), buffers, numbers)]
