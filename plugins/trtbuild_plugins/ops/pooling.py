"""`PoolingModuleNoProj` and `Dilation2D`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtbuild_plugins.launch import (
    THREADS,
    WORKSPACE,
    Fill,
    Launch,
    Step,
    ceil_div,
    divisor,
    kernel,
    vector_width,
)
from trtbuild_plugins.ops.base import Operator, Shape, require

# As in running_mean.cu
_TILE_FRAMES, _LANES, _SECTION_TILES = 256, 8, 32


@dataclass(frozen=True)
class PoolingModuleNoProj(Operator):
    """The running mean of x [T,C], continued from count [1] and mean [1,C]. Returns it and the new state."""

    input_count = 3
    output_count = 3
    fp32_inputs = (1, 2)  # FP16 stops counting at 2048
    fp32_outputs = (1, 2)

    def check(self, shapes: Sequence[Shape]) -> None:
        x, count, mean = shapes
        require(
            len(x) == 2 and min(x) >= 1, f"x has shape {list(x)}, and needs [T, C] with at least one frame"
        )
        require(count == (1,), f"the count has shape {list(count)}, and needs [1]")
        require(mean == (1, x[1]), f"the mean has shape {list(mean)}, and needs [1, {x[1]}]")

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        return [tuple(shape) for shape in shapes]

    def steps(self, shapes: Sequence[Shape], dtype: str) -> list[Step]:
        frames, channels = shapes[0]
        width = vector_width(dtype, channels)
        tiles, strips = ceil_div(frames, _TILE_FRAMES), ceil_div(channels, _LANES * width)
        numbers = (frames, channels, tiles, *divisor(strips))
        scan = Launch(kernel("running_mean", dtype, width), tiles * strips, (*range(6), WORKSPACE), numbers)
        sums = _LANES * width * (1 + strips * (tiles + tiles // _SECTION_TILES))
        return [scan] if tiles == 1 else [Fill(WORKSPACE, 4 * sums, 0xFF), scan]


@dataclass(frozen=True)
class Dilation2D(Operator):
    """out[b,y,x,c] = the largest x + filter over the window's taps that lie inside the NHWC image."""

    strides: Shape = (1, 1)
    rates: Shape = (1, 1)
    same_padding: int = 0
    input_count = 2

    def check(self, shapes: Sequence[Shape]) -> None:
        x, taps = shapes
        require(len(self.strides) == len(self.rates) == 2, "strides and rates need a height and a width")
        require(
            len(x) == 4 and len(taps) == 3,
            f"needs x [N,H,W,C] and a filter [h,w,C], not {list(x)} and {list(taps)}",
        )
        require(
            min(*self.strides, *self.rates, *taps, *x) >= 1, "strides, rates and sizes must be at least 1"
        )
        require(
            max(*self.strides, *(k * r for k, r in zip(taps, self.rates, strict=False))) < 2**20,
            "the window is too wide",
        )
        require(x[3] == taps[2], f"x has {x[3]} channels, and the filter {taps[2]}")
        require(min(self.output_shapes(shapes)[0]) >= 1, f"the window does not fit the {x[1]}x{x[2]} input")

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        x, taps = shapes
        covered = [1 if self.same_padding else (taps[i] - 1) * self.rates[i] + 1 for i in range(2)]
        return [(x[0], *((x[1 + i] - covered[i]) // self.strides[i] + 1 for i in range(2)), x[3])]

    def steps(self, shapes: Sequence[Shape], dtype: str) -> list[Step]:
        (batch, *size, channels), (*window, _) = shapes
        out = self.output_shapes(shapes)[0][1:3]
        overhang = [
            (out[i] - 1) * self.strides[i] + (window[i] - 1) * self.rates[i] + 1 - size[i] for i in range(2)
        ]
        rows_overlap = self.rates[0] == 1 and self.strides[0] < window[0] <= 7
        rows, width = 4 if rows_overlap else 1, vector_width(dtype, channels)
        geometry = dict(
            zip(("KH", "KW", "SH", "SW", "RH", "RW"), (*window, *self.strides, *self.rates), strict=True)
        )
        vectors, strips = channels // width, ceil_div(out[0], rows)
        count = batch * strips * out[1] * vectors
        pads = (max(extra, 0) // 2 for extra in overhang)
        numbers = (count, *size, out[0], *pads, *divisor(vectors), *divisor(out[1]), *divisor(strips))
        variant = kernel("dilation", dtype, width, ROWS=rows, **geometry)
        return [Launch(variant, ceil_div(count, THREADS), (0, 1, 2), numbers)]
