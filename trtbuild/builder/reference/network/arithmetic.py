"""Layers that compute: element by element, along an axis, or as a matrix product."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtbuild.builder.reference.network.record import Layer, UnknownLayerError
from trtbuild.builder.reference.network.registry import (
    MEANINGS,
    Meaning,
    along,
    axes_of,
    choose,
    means,
    weights,
)

_ELEMENTWISE: dict[str, Meaning] = {
    "SUM": torch.add, "SUB": torch.sub, "PROD": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum,
    "POW": torch.pow, "GREATER": torch.gt, "LESS": torch.lt, "EQUAL": torch.eq,
    "AND": torch.logical_and, "OR": torch.logical_or, "XOR": torch.logical_xor,
    "DIV": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "FLOOR_DIV": lambda a, b: torch.div(a, b, rounding_mode="floor"),
}  # fmt: skip
_SAME_IN_TORCH = (
    "exp", "log", "sqrt", "abs", "neg", "sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh",
    "acosh", "atanh", "ceil", "floor", "erf", "sign", "round", "isinf", "isnan",
)  # fmt: skip
_UNARY: dict[str, Meaning] = {
    "RECIP": torch.reciprocal,
    "NOT": torch.logical_not,
    **{name.upper(): getattr(torch, name) for name in _SAME_IN_TORCH},
}
_ACTIVATIONS: dict[str, Meaning] = {
    "RELU": lambda x, alpha, beta: x.relu(),
    "SIGMOID": lambda x, alpha, beta: x.sigmoid(),
    "TANH": lambda x, alpha, beta: x.tanh(),
    "LEAKY_RELU": lambda x, alpha, beta: functional.leaky_relu(x, alpha),
    "ELU": lambda x, alpha, beta: functional.elu(x, alpha),
    "SELU": lambda x, alpha, beta: beta * functional.elu(x, alpha),
    "SOFTSIGN": lambda x, alpha, beta: functional.softsign(x),
    "SOFTPLUS": lambda x, alpha, beta: alpha * functional.softplus(beta * x),
    "CLIP": lambda x, alpha, beta: x.clamp(alpha, beta),
    "HARD_SIGMOID": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "SCALED_TANH": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "THRESHOLDED_RELU": lambda x, alpha, beta: functional.threshold(x, alpha, 0),
    "GELU_ERF": lambda x, alpha, beta: functional.gelu(x),
    "GELU_TANH": lambda x, alpha, beta: functional.gelu(x, approximate="tanh"),
}
_REDUCTIONS: dict[str, Meaning] = {
    "MAX": torch.amax, "MIN": torch.amin, "SUM": torch.sum, "PROD": torch.prod,
    "AVG": lambda x, axis, keep: (x if x.is_floating_point() else x.double()).mean(axis, keep),
}  # fmt: skip

MEANINGS.update(
    ACTIVATION=lambda layer, x: choose(layer, layer.type, _ACTIVATIONS)(x, layer.alpha, layer.beta),
    DEQUANTIZE=lambda layer, x, scales: x.float() * _steps(layer, x, scales),
    EINSUM=lambda layer, *operands: torch.einsum(layer.equation, *operands),
    PARAMETRIC_RELU=lambda layer, x, slopes: torch.where(x < 0, x * slopes, x),
    SELECT=lambda layer, condition, a, b: torch.where(condition, a, b),
    UNARY=lambda layer, x: choose(layer, layer.op, _UNARY)(x),
)


@means("ELEMENTWISE")
def elementwise(layer: Layer, a: Tensor, b: Tensor) -> Any:
    if a.ndim != b.ndim:
        raise ValueError(f"its inputs have ranks {a.ndim} and {b.ndim}")
    return choose(layer, layer.op, _ELEMENTWISE)(a, b)


@means("SCALE")
def scale(layer: Layer, x: Tensor) -> Tensor:
    axis = layer.channel_axis
    for name, operation in (("scale", torch.mul), ("shift", torch.add), ("power", torch.pow)):
        if (values := weights(layer, name)) is not None:
            each = values.reshape(x.shape[axis:]) if layer.mode == "ELEMENTWISE" else along(axis, values, x)
            x = operation(x, each)
    return x


@means("NORMALIZATION")
def normalization(layer: Layer, x: Tensor, gain: Tensor, bias: Tensor) -> Any:
    groups, axes = x, axes_of(layer.axes)
    if layer.num_groups > 1:
        groups, axes = x.reshape(len(x), layer.num_groups, -1), [2]
        # There is one gain and one bias for each group, or for each channel.
        gain, bias = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (gain, bias))
    variance, mean = torch.var_mean(groups, axes, correction=0, keepdim=True)
    return ((groups - mean) / (variance + layer.epsilon).sqrt()).reshape(x.shape) * gain + bias


@means("LRN")
def local_response(layer: Layer, x: Tensor) -> Tensor:
    return functional.local_response_norm(x, layer.window_size, layer.alpha, layer.beta, layer.k)


@means("SOFTMAX")
def softmax(layer: Layer, x: Tensor) -> Tensor:
    (axis,) = axes_of(layer.axes)
    return x.softmax(axis)


@means("REDUCE")
def reduce(layer: Layer, x: Tensor) -> Tensor:
    operation = choose(layer, layer.op, _REDUCTIONS)
    return functools.reduce(lambda y, axis: operation(y, axis, layer.keep_dims), axes_of(layer.axes)[::-1], x)


@means("CUMULATIVE")
def cumulative(layer: Layer, x: Tensor, given_axis: Tensor) -> Tensor:
    axis = int(given_axis)
    x = x.flip(axis) if layer.reverse else x
    sums = choose(layer, layer.op, {"SUM": torch.cumsum})(x, axis)
    if layer.exclusive:
        sums = sums.roll(1, axis).index_fill(axis, torch.tensor(0), 0)
    return sums.flip(axis) if layer.reverse else sums


@means("TOPK")
def top_k(layer: Layer, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    (axis,) = axes_of(layer.axes)
    ranked = x.sort(dim=axis, descending=layer.op == "MAX", stable=True)
    return [each.narrow(axis, 0, layer.k if k is None else int(k)) for each in ranked]


@means("MATRIX_MULTIPLY")
def matrix_multiply(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    a = a.mT if layer.op0 == "TRANSPOSE" else a.unsqueeze(-2) if layer.op0 == "VECTOR" else a
    b = b.mT if layer.op1 == "TRANSPOSE" else b.unsqueeze(-1) if layer.op1 == "VECTOR" else b
    return (a @ b).squeeze([axis for axis, op in ((-2, layer.op0), (-1, layer.op1)) if op == "VECTOR"])


def _steps(layer: Layer, x: Tensor, scales: Tensor) -> Tensor:
    if scales.ndim > 1 and scales.numel() > 1:
        raise UnknownLayerError(f"{layer.kind} (in blocks)")
    return along(layer.axis, scales, x)


@means("QUANTIZE")
def quantize(layer: Layer, x: Tensor, scales: Tensor) -> Tensor:
    levels, dtype = x / _steps(layer, x, scales), layer.outputs[0].dtype
    low, high = choose(layer, dtype, {"INT8": (-128, 127), "FP8": (-448, 448)})
    return (levels.round() if dtype == "INT8" else levels).clamp(low, high)
