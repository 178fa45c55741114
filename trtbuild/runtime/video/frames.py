"""PyAV's frames as images. One that the preprocessing kernel can read stays in YUV, wherever it is."""

from typing import Any

import av
import cv2
import numpy as np

from trtbuild.core.images.image import Pixels
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.stream import copy_and_wait, legacy_stream_event
from trtbuild.runtime.device.yuv import BT601, BT709, BT2020, Plane, YuvFormat, YuvImage
from trtbuild.runtime.video.colours import FULL_RANGE, to_rgb

_SHIFTS = {"nv12": (1, 1), "yuv420p": (1, 1), "yuv422p": (0, 1), "yuv444p": (0, 0)}
_MATRICES = {1: BT709, 2: BT601, 5: BT601, 6: BT601, 9: BT2020}
# By whether it is transposed, and then mirrored left to right, and top to bottom.
_ORIENTATIONS = ((1, 4), (2, 3)), ((5, 8), (6, 7))


def orientation_of(frame: av.VideoFrame) -> int:
    """As EXIF numbers them."""
    if not (shown := frame.side_data.get("DISPLAYMATRIX")):
        return 1
    across, x_to_y, _, y_to_x, down = np.frombuffer(bytes(shown), np.int32).tolist()[:5]
    if is_transposed := abs(x_to_y) > abs(across):
        across, down = y_to_x, x_to_y
    return int(_ORIENTATIONS[is_transposed][across < 0][down < 0])


def upright_rgb(frame: av.VideoFrame, orientation: int) -> Pixels:
    """As a player shows it."""
    pixels = cv2.transpose(to_rgb(frame)) if orientation > 4 else to_rgb(frame)
    if (axis := {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)) is not None:
        pixels = cv2.flip(pixels, axis)
    return np.ascontiguousarray(pixels)


def yuv_format(frame: Any, orientation: int = 1) -> YuvFormat | None:
    """`None` if the kernel cannot read it as FFmpeg does, which interpolates chroma at odd heights and by field."""
    name = (frame.sw_format or frame.format).name
    shifts, matrix = _SHIFTS.get(name.replace("yuvj", "yuv")), _MATRICES.get(frame.colorspace)
    if (
        not (shifts and matrix)
        or (any(shifts) and frame.height % 2)
        or (shifts[0] and frame.interlaced_frame)
    ):
        return None
    is_full_range = frame.color_range == FULL_RANGE or name.startswith("yuvj")
    return YuvFormat(frame.height, frame.width, shifts, matrix, is_full_range, orientation)


def yuv_image(frame: Any, orientation: int, gpu: Gpu) -> YuvImage | None:
    """`gpu` is the one that decoded it, if one did."""
    if not (format := yuv_format(frame, orientation)):
        return None
    planes = tuple(Plane(x.buffer_ptr, x.line_size, x.height) for x in frame.planes)
    if planes[0].pitch < 0 or planes[1].pitch != planes[-1].pitch:
        return None
    written = None
    if frame.sw_format:
        with gpu.current():
            written = legacy_stream_event()  # FFmpeg has queued the frame's copy there, and has not waited

    def as_rgb() -> Pixels:
        return upright_rgb(on_host(frame, gpu), orientation)

    return YuvImage(format, planes, frame, as_rgb, gpu if written else None, written)


def on_host(frame: Any, gpu: Gpu) -> Any:
    """Planar, so that FFmpeg converts a frame alike from either decoder."""
    if (frame.sw_format or frame.format).name != "nv12":
        return frame
    if frame.sw_format:
        luma, chroma = (np.empty((x.height, x.line_size), np.uint8) for x in frame.planes)
        with gpu.current():
            written = legacy_stream_event()
            for array, plane in zip((luma, chroma), frame.planes, strict=True):
                copy_and_wait(array.ctypes.data, plane.buffer_ptr, array.nbytes, written)
    else:
        luma, chroma = map(samples, frame.planes)
    host = av.VideoFrame(frame.width, frame.height, "yuv420p")
    host.colorspace, host.color_range = frame.colorspace, frame.color_range
    for plane, values in zip(host.planes, (luma, chroma[:, ::2], chroma[:, 1::2]), strict=True):
        samples(plane)[:, : plane.width] = values[:, : plane.width]
    return host


def samples(plane: Any) -> Any:
    """A plane on the host, with the padding of its rows."""
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
