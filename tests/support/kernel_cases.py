"""Each plugin operator beside the torch expression that a user would write for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trtbuild_plugins.ops import (
    Dilation2D,
    Operator,
    PoolingModuleNoProj,
    Raster,
    SimpleUpsample,
    Stack,
    TensorAsStrided,
)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    name: str
    operator: Operator
    shapes: Sequence[Shape]
    in_torch: Callable[..., Any]
    contiguous: bool = False
    """Large, and read and written in long runs: it should come near a plain copy."""

    def inputs(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        fp32 = self.operator.fp32_inputs
        return [
            torch.rand(shape, device=device) * 9 if i in fp32 else torch.randn(shape, device=device).to(dtype)
            for i, shape in enumerate(self.shapes)
        ]


def as_strided(
    name: str, shape: Shape, sizes: Shape, strides: Shape, offset: int = 0, contiguous: bool = False
) -> Case:
    def copied(x: Tensor) -> Tensor:
        return x.as_strided(sizes, strides, offset).clone(memory_format=torch.contiguous_format)

    return Case(
        f"TensorAsStrided, {name}", TensorAsStrided(sizes, strides, offset), [shape], copied, contiguous
    )


def side_by_side(name: str, rows: int, columns: int, gap: int, contiguous: bool = False) -> Case:
    shape = (rows, 2 * columns + gap)
    regions = [(0, 0, columns, 1, start, 0, shape[1], 1, 1, rows, columns) for start in (0, columns + gap)]

    def assembled(left: Tensor, right: Tensor) -> Tensor:
        out = left.new_zeros(shape) if gap else left.new_empty(shape)
        out[:, :columns], out[:, columns + gap :] = left, right
        return out

    return Case(
        f"Raster, {name}",
        Raster(shape, regions[0] + regions[1]),
        [(rows, columns)] * 2,
        assembled,
        contiguous,
    )


def running_mean(name: str, frames: int, channels: int, contiguous: bool = False) -> Case:
    def scanned(x: Tensor, count: Tensor, mean: Tensor) -> list[Tensor]:
        seen = count + torch.arange(1, frames + 1, device=x.device)[:, None]
        y = (x.cumsum(0, dtype=torch.float32) + count * mean) / seen
        return [y.to(x.dtype), count + frames, y[-1:]]

    return Case(
        f"PoolingModuleNoProj, {name}",
        PoolingModuleNoProj(),
        [(frames, channels), (1,), (1, channels)],
        scanned,
        contiguous,
    )


def dilation(name: str, shape: Shape, window: int, contiguous: bool = False) -> Case:
    def dilated(x: Tensor, taps: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(x, (0, 0, *[window // 2] * 4), value=-math.inf)
        best = torch.full_like(x, -math.inf)
        for i, j in ((i, j) for i in range(window) for j in range(window)):
            best = torch.maximum(best, padded[:, i : i + shape[1], j : j + shape[2]] + taps[i, j])
        return best

    return Case(
        f"Dilation2D, {name}",
        Dilation2D(same_padding=1),
        [shape, (window, window, shape[3])],
        dilated,
        contiguous,
    )


def upsample(name: str, frames: int, channels: int, factor: int, contiguous: bool = False) -> Case:
    shapes = [(frames, channels), (factor, channels)]
    return Case(
        f"SimpleUpsample, {name}",
        SimpleUpsample(),
        shapes,
        lambda x, bias: (x[:, None] + bias).flatten(0, 1),
        contiguous,
    )


def stack(name: str, shape: Shape, count: int, axis: int, contiguous: bool = False) -> Case:
    return Case(
        f"Stack, {name}", Stack(axis), [shape] * count, lambda *parts: torch.stack(parts, axis), contiguous
    )


def cases(n: int) -> list[Case]:
    """The large cases have about `n` x `n` elements."""
    return [
        as_strided("crop", (n + 8, n + 64), (n, n), (n + 64, 1), 8, contiguous=True),
        as_strided("transpose", (n, n), (n, n), (1, n)),
        as_strided("relative shift", (n // 256, 512, 1023), (n // 256, 512, 512), (512 * 1023, 1022, 1), 511),
        as_strided("small", (8, 16, 95), (8, 16, 80), (16 * 95, 94, 1), 15),
        side_by_side("two halves", n, n // 2, gap=0, contiguous=True),
        side_by_side("with a gap", n, n // 2 - 1, gap=5),
        side_by_side("small", 32, 64, gap=8),
        running_mean("long", n * n // 512, 512, contiguous=True),
        running_mean("small", 32, 384),
        dilation("3x3", (n // 512, n // 32, 256, 64), 3, contiguous=True),
        dilation("7x7 on RGB", (2, n // 8, n // 8, 3), 7),
        dilation("small", (1, 32, 32, 16), 3),
        upsample("long", n * n // 1024, 512, 2, contiguous=True),
        upsample("small", 16, 384, 2),
        stack("first axis", (n // 4, n), 4, 0, contiguous=True),
        stack("last axis", (n // 4, n), 3, -1),
        stack("small", (16, 384), 5, 1),
    ]
