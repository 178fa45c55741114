"""Launches of the kernels that upload and pre-process images."""

import functools
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trtbuild_plugins.launch import THREADS, Launch, ceil_div, divisor, kernel

TRANSFER = struct.Struct("<3Q8x")
"""The upload kernel's `Transfer`: source, target, and how many pieces of 16 bytes."""
IMAGE = struct.Struct("<2Q5i2h6i2Q4i4h5i4x")
"""The preprocessing kernel's `Entry`: an `Image` and a `Yuv`."""
NOT_YUV = (0,) * 15
_UPLOAD_BLOCKS = 32  # they have 512 KiB in flight, and leave room for another stream's engine


def upload_launch(table_bytes: int) -> Launch:
    """The buffers are a table in pinned memory, which starts with a `TRANSFER`, and its place on the device."""
    return Launch(kernel("upload", "float32", 1), _UPLOAD_BLOCKS + 1, (0, 1), (ceil_div(table_bytes, 16),))


def preprocess_launch(
    batch: int, size: tuple[int, int], *, fill: int, scaling: Sequence[float], bgr: bool, planes: int = 3
) -> Launch:
    """The buffers are an `IMAGE` for each row of the batch, and the batch.

    `scaling` is the divisor, three means and three deviations for float NCHW, and empty for uint8 NHWC.
    """
    bits = struct.unpack("7I", struct.pack("7f", *scaling or [0] * 7))
    variant = kernel("preprocess", "float32", 1, PLANAR=bool(scaling), BGR=bgr, PLANES=planes)
    pixels = batch * size[0] * size[1]
    numbers = pixels, fill, *bits, *divisor(size[1]), *divisor(size[0])
    return Launch(variant, ceil_div(pixels, THREADS), (0, 1), numbers)


@functools.lru_cache(64)
def paired_rows(height: int, scaled_height: int) -> NDArray[np.intp]:
    """The two rows that the kernel reads for each scaled row, by its own arithmetic. Or one, if it weighs all."""
    if height % scaled_height == 0 and (step := height // scaled_height) % 2:  # as from 1080 to 360
        return np.arange(step // 2, height, step)
    numerators = (2 * np.arange(scaled_height) + 1) * height - scaled_height
    near = np.floor(numerators.astype(np.float32) / np.float32(2 * scaled_height)).astype(np.intp)
    return np.asarray(near[:, None] + [0, 1]).clip(0, height - 1).ravel()
