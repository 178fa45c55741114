"""What each op means, in torch. Each is given every attribute of its rule in `ops/`, which has the defaults."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtbuild.builder.graph.window import Pads, Window
from trtbuild.builder.ops.indexing import cropped
from trtbuild.builder.ops.quantized import FORMATS
from trtbuild.builder.ops.shaping import reshaped
from trtbuild.builder.ops.sizing import multiplied, resized
from trtbuild.builder.reference.meanings.composites import COMPOSITES
from trtbuild.builder.reference.meanings.detection import decode, detect, efficient_nms


def padded(x: Tensor, pads: Sequence[int], value: float) -> tuple[Tensor, tuple[int, int]]:
    """torch's windows pad both sides alike, so uneven padding is applied first."""
    top, left, bottom, right = pads
    if (top, left) == (bottom, right):
        return x, (top, left)
    return functional.pad(x, (left, right, top, bottom), value=value), (0, 0)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    x, padding = padded(x, Window(weight.shape[2:], strides, pads, dilations).pads_for(x.shape[2:]), 0)
    return torch.conv2d(x, weight, bias, tuple(strides), padding, tuple(dilations), groups)


def quantize(x: Tensor, *, format: str, scale: float) -> Tensor:
    numbers = FORMATS[format]
    levels = (x / scale).clamp_(numbers.lowest, numbers.highest)
    if not numbers.relative_step:
        return levels.round_().mul_(scale)
    # Masking out all but the exponent leaves the power of two below. A cast to float8 is far slower.
    steps = (levels.view(torch.int32) & 0x7F800000).view(torch.float32)
    steps.mul_(numbers.relative_step).clamp_(min=numbers.finest_step)
    return levels.div_(steps).round_().mul_(steps).mul_(scale)


def batch_norm(
    x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, shift, eps=epsilon)


def max_pool(x: Tensor, *, kernel: Sequence[int], strides: Sequence[int], pads: Pads, fixed: bool) -> Tensor:
    pads = Window(kernel, strides, pads).pads_for(x.shape[2:])
    if all(pads[i] == pads[2 + i] <= kernel[i] // 2 for i in range(2)):
        return torch.max_pool2d(x, tuple(kernel), tuple(strides), tuple(pads[:2]))
    x = functional.pad(x, (pads[1], pads[3], pads[0], pads[2]), value=-torch.inf)
    return torch.max_pool2d(x, tuple(kernel), tuple(strides))


def avg_pool(x: Tensor, *, kernel: Sequence[int], strides: Sequence[int], pads: Pads, fixed: bool) -> Tensor:
    top, left, bottom, right = Window(kernel, strides, pads).pads_for(x.shape[2:])
    total, taps = (
        functional.avg_pool2d(functional.pad(y, (left, right, top, bottom)), tuple(kernel), tuple(strides))
        for y in (x, torch.ones_like(x[:1, :1]))
    )
    return total / taps


def deconv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    groups: int,
) -> Tensor:
    whole = torch.conv_transpose2d(x, weight, bias, stride=tuple(strides), groups=groups)
    return functional.pad(whole, (-pads[1], -pads[3], -pads[0], -pads[2]))


def upsample(x: Tensor, *, factors: Sequence[int]) -> Tensor:
    size = (x.shape[2] * factors[0], x.shape[3] * factors[1])
    return functional.interpolate(x, size, mode="nearest-exact")


def resize(
    x: Tensor,
    like: Tensor | None = None,
    *,
    mode: str,
    coordinates: str,
    factors: Sequence[int],
    size: Sequence[int],
) -> Tensor:
    """torch's `interpolate` has neither TensorFlow's asymmetric blend nor its rounding."""
    for axis, count in enumerate(resized((x if like is None else like).shape, factors, size), 2):
        steps, last = torch.arange(count, dtype=torch.float32), x.shape[axis] - 1
        if coordinates == "align_corners":
            places = steps * (last / max(count - 1, 1))
        else:
            shift = 0.5 * (coordinates == "half_pixel")
            places = (steps + shift) * ((last + 1) / count) - (shift if mode == "linear" else 0)
        if mode == "nearest":
            places = places + 0.5 * (coordinates == "align_corners")
        places = places.clamp(0, last)
        below = x.index_select(axis, places.long())
        if mode == "linear":
            above = x.index_select(axis, places.ceil().long())
            below = torch.lerp(below, above, places.frac().reshape(-1, *[1] * (3 - axis)))
        x = below
    return x


def reshape_from(x: Tensor, *likes: Tensor, shape: Sequence[int], factors: Sequence[Sequence[int]]) -> Any:
    return reshaped(x, shape=multiplied(shape, factors, [like.shape for like in likes]))


def slice_(x: Tensor, *, axis: int, start: int, size: int, step: int) -> Tensor:
    if step == 1:
        return x.narrow(axis, start, size)
    return x.index_select(axis, start + step * torch.arange(size))


def pad(x: Tensor, *, before: Sequence[int], after: Sequence[int], value: float) -> Tensor:
    last_axis_first = [count for pair in reversed(list(zip(before, after, strict=True))) for count in pair]
    return functional.pad(x, last_axis_first, value=value)


def gather(x: Tensor, indices: Tensor, *, axis: int, batched: bool) -> Tensor:
    if batched:
        rows = zip(x, indices, strict=True)
        return torch.stack([gather(*row, axis=axis - 1, batched=False) for row in rows])
    picked = x.index_select(axis, indices.flatten())
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def top_k(x: Tensor, *, k: int, axis: int) -> list[Tensor]:
    return [part.narrow(axis, 0, k) for part in x.sort(dim=axis, descending=True, stable=True)]


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], scale, shift, epsilon)


def sample(x: Tensor, points: Tensor) -> Tensor:
    maps, grid = x.reshape(len(x) * points.shape[1], -1, *x.shape[2:]), 2 * points.flatten(0, 1)[:, None] - 1
    found = functional.grid_sample(maps, grid, align_corners=False)
    return found.reshape(*points.shape[:2], -1, points.shape[2]).mT


MEANINGS: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "avg_pool": avg_pool,
    "batch_norm": batch_norm,
    "cast": lambda x, *, dtype: x,  # the executor gives every output its declared dtype
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "conv": conv,
    "crop": cropped,
    "cumsum": lambda x, *, axis: x.cumsum(axis),
    "decode": decode,
    "deconv": deconv,
    "detect": detect,
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "efficient_nms": efficient_nms,
    "elu": lambda x, *, alpha: functional.elu(x, alpha),
    "equal": torch.eq,
    "gather": gather,
    "gelu": lambda x, *, approximate: functional.gelu(x, approximate=approximate),
    "greater": torch.gt,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "l2_normalize": lambda x, *, axis: functional.normalize(x, dim=axis),
    "layer_norm": layer_norm,
    "leaky_relu": lambda x, *, slope: functional.leaky_relu(x, slope),
    "logical_and": torch.logical_and,
    "matmul": torch.matmul,
    "max_pool": max_pool,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "mish": functional.mish,
    "mul": torch.mul,
    "pad": pad,
    "positions": lambda like, *, axis: torch.arange(like.shape[axis]),
    "pow": torch.pow,
    "quantize": quantize,
    "quantized_conv": lambda *operands, format, scales, **geometry: conv(*operands, **geometry),
    "reduce_max": lambda x, *, axis, keep: x.amax(axis, keep),
    "reduce_mean": lambda x, *, axis, keep: x.mean(axis, keep),
    "reduce_sum": lambda x, *, axis, keep: x.sum(axis, keep),
    "relu": torch.relu,
    "relu6": functional.relu6,
    "require_size": lambda x, like, **_: x,
    "reshape": reshaped,
    "reshape_from": reshape_from,
    "reshape_like": torch.Tensor.reshape_as,
    "resize": resize,
    "sample": sample,
    "shape": lambda x: torch.tensor(x.shape),
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "slice": slice_,
    "softmax": lambda x, *, axis: x.softmax(axis),
    "sub": torch.sub,
    "top_k": top_k,
    "transpose": lambda x, *, order: x.permute(tuple(order)),
    "unsqueeze": lambda x, *, axis: x.unsqueeze(axis),
    "upsample": upsample,
    "where": torch.where,
    **{
        name: getattr(torch, name)
        for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sin", "sqrt", "tanh")
    },
    **COMPOSITES,
}
