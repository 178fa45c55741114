"""Layers as a GPU runs them in TF32: each operand of a product keeps 10 bits of its fraction."""

from typing import Any

import torch
from torch import Tensor

from trtbuild.builder.reference.network.record import Layer
from trtbuild.builder.reference.network.registry import MEANINGS, weights


def _rounded(x: Tensor | None) -> Any:
    if x is None or x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _convolution(layer: Layer, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None) -> Any:
    if (own := weights(layer, "kernel")) is not None:
        layer = Layer(**vars(layer) | {"kernel": _rounded(own).numpy()})
    return MEANINGS[layer.kind](layer, _rounded(x), _rounded(kernel), bias)


def _product(layer: Layer, *operands: Tensor) -> Any:
    return MEANINGS[layer.kind](layer, *map(_rounded, operands))


TF32_LAYERS = dict.fromkeys(("CONVOLUTION", "DECONVOLUTION"), _convolution) | dict.fromkeys(
    ("MATRIX_MULTIPLY", "EINSUM"), _product
)
