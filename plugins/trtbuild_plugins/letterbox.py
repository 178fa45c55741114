"""Launches of the fused pre-processing kernel."""

import struct
from collections.abc import Sequence

from trtbuild_plugins.launch import THREADS, Launch, Step, ceil_div, divisor, kernel

_PICTURES = 8


def letterbox_steps(
    pictures: Sequence[Sequence[int]],
    size: tuple[int, int],
    *,
    fill: int,
    scaling: Sequence[float],
    bgr: bool,
) -> list[Step]:
    """The buffers are each picture's pixels, then the batch. A picture is the nine numbers of the kernel's struct.

    `scaling` is the divisor, three means and three deviations for float NCHW, and empty for uint8 NHWC.
    """
    bits = struct.unpack("7I", struct.pack("7f", *scaling or [0] * 7))
    variant = kernel("letterbox", "float32", 1, PICTURES=_PICTURES, PLANAR=bool(scaling), BGR=bgr)
    steps: list[Step] = []
    for first in range(0, len(pictures), _PICTURES):
        count = min(_PICTURES, len(pictures) - first)
        members = [*range(first, first + count), *[first] * (_PICTURES - count)]
        pixels = count * size[0] * size[1]
        numbers = [first, pixels, fill, *bits, *divisor(size[1]), *divisor(size[0])]
        for member in members:
            numbers += pictures[member]
        steps.append(Launch(variant, ceil_div(pixels, THREADS), (*members, len(pictures)), tuple(numbers)))
    return steps
