"""What the ops of `ops/sizing.py` mean, in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtbuild.builder.ops.sizing import resized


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
