"""Video frames for the self-check, which needs no video decoder."""

import numpy as np

from trtbuild.runtime.device.yuv import Plane, YuvFormat, YuvImage


def yuv_noise(format: YuvFormat, random: np.random.Generator, *, is_nv12: bool = False) -> YuvImage:
    """Its rows are padded, as a decoder's are. Its RGB is worked out here, by the kernel's arithmetic."""
    (height, width), (down, across) = format.chroma_size, format.shifts
    sizes = [format[:2], (height, 2 * width)] if is_nv12 else [format[:2], *[(height, width)] * 2]
    arrays = [random.integers(0, 256, (rows, columns + 6), np.uint8) for rows, columns in sizes]
    chroma = (arrays[1][:, ::2], arrays[1][:, 1::2]) if is_nv12 else arrays[1:]
    black, floors, luma, red_v, green_u, green_v, blue_u = format.coefficients()
    rows, columns = np.arange(format.height)[:, None] >> down, np.arange(format.width) >> across
    y = luma * (arrays[0][:, : format.width].astype(np.int32) - black)
    u, v = (x[rows, columns].astype(np.int32) - 128 for x in chroma)
    terms = (y, red_v * v), (y, green_u * u, green_v * v), (y, blue_u * u)
    channels = [sum(x >> 13 for x in own) if floors else (sum(own) + 4096) >> 13 for own in terms]
    rgb, turn = np.dstack(channels).clip(0, 255).astype(np.uint8), format.orientation
    rgb = rgb[:: -1 if turn in (3, 4, 6, 7) else 1, :: -1 if turn in (2, 3, 7, 8) else 1]
    upright = np.ascontiguousarray(rgb.swapaxes(0, 1) if turn > 4 else rgb)
    planes = tuple(Plane(x.ctypes.data, x.shape[1], len(x)) for x in arrays)
    return YuvImage(format, planes, arrays, lambda: upright)
