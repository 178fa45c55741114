"""What each possible scale of a layer's input would cost the results, summed over the samples."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trtbuild.builder.ops.quantized import FORMATS
from trtbuild.builder.passes.filters import as_scale

_SCALES = as_scale(2 ** np.arange(-14, 9, 1 / 24))
# A value's bin is the top of its FP16 form, so no range has to be known beforehand.
_DROPPED_BITS = 3
_BINS = 1 << (16 - _DROPPED_BITS)
_CHANNEL_SETS = 16
_EVEN_SHARE = 0.1  # so that values count even in images, or branches, that no detection depends on
# The least range, in units of the largest value seen. FP8's error is relative, so room to spare is free.
_LEAST_RANGE = {"int8": 0, "fp8": 2}


@functools.cache
def _errors(format: str) -> tuple[Tensor, Tensor]:
    """For each bin and each scale, what rounding and clipping add to a value; and the square of that."""
    middles = np.arange(1 << (_DROPPED_BITS - 1), 1 << 16, 1 << _DROPPED_BITS, dtype=np.uint16).view(
        np.float16
    )
    values = np.where(np.isfinite(middles), middles, 0).astype(np.float64)
    columns = [FORMATS[format].nearest(values / scale) * scale - values for scale in _SCALES]
    errors = torch.from_numpy(np.stack(columns, axis=1, dtype=np.float32))
    return errors, errors.square()


class ScaleCosts:
    """For each scale, the squared change in the results, to first order. Its size is fixed."""

    def __init__(self, format: str) -> None:
        self.format, self.peak = format, 0.0
        self.costs = np.zeros(len(_SCALES))

    def add(self, values: Tensor, gradient: Tensor) -> None:
        """Their last axis is the channels."""
        errors, squared_errors = _errors(self.format)
        values, gradient = (y.reshape(-1, y.shape[-1]) for y in (values, gradient))
        bins = (values.clamp(-65504, 65504).half().view(torch.int16).int() & 0xFFFF) >> _DROPPED_BITS
        counts = torch.bincount(bins.flatten(), minlength=_BINS).float()
        bins += torch.arange(values.shape[1], dtype=torch.int32) % _CHANNEL_SETS * _BINS
        pull = torch.bincount(bins.flatten(), gradient.flatten(), _CHANNEL_SETS * _BINS).view(-1, _BINS)
        # Effects are summed before they are squared, since they often share a sign: all clipping does, and so
        # does rounding near SiLU's minimum, where many values lie. Sets of channels make the sum less noisy.
        self.costs += (pull @ errors).double().square().sum(0).numpy()
        even = max(_EVEN_SHARE * float(gradient.square().mean()), 1e-30)
        self.costs += even * (counts @ squared_errors).double().numpy()
        self.peak = max(self.peak, float(values.abs().max()))

    def at(self, scale: float) -> float:
        return float(self.costs[np.searchsorted(_SCALES, scale)])


def best_scale(inputs: Sequence[ScaleCosts]) -> float:
    """One scale for all of these inputs."""
    format, peak = inputs[0].format, max(x.peak for x in inputs)
    least = min(_LEAST_RANGE[format] * peak / FORMATS[format].highest, _SCALES[-1])
    costs = np.where(least <= _SCALES, np.sum([x.costs for x in inputs], axis=0), np.inf)
    return float(_SCALES[costs.argmin()])
