"""Keep the scales of a module that was trained with `torch.ao`'s fake quantisation."""

from functools import partial

import torch
from torch.ao.quantization import FakeQuantize


def freeze_scales(module: torch.nn.Module) -> torch.nn.Module:
    """In place. Each quantiser stops observing, which cannot be exported, and becomes a Q/DQ pair."""
    for each in module.modules():
        if isinstance(each, FakeQuantize):
            each.forward = partial(_rounded, each, *_numbers(each))  # type: ignore[method-assign]
    return module


def _numbers(quantiser: FakeQuantize) -> tuple[bool, float, int]:
    return bool(quantiser.fake_quant_enabled), float(quantiser.scale[0]), int(quantiser.zero_point[0])


def _rounded(own: FakeQuantize, is_on: bool, scale: float, zero: int, x: torch.Tensor) -> torch.Tensor:
    if not is_on:
        return x
    if own.is_per_channel:
        return torch.fake_quantize_per_channel_affine(
            x, own.scale, own.zero_point, own.ch_axis, own.quant_min, own.quant_max
        )
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, own.quant_min, own.quant_max)
