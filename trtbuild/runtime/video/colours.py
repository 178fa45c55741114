"""A decoded frame as RGB on the CPU, with the matrices of ITU-T H.273 that FFmpeg's scaler refuses."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from trtbuild.core.images.image import Pixels

_FFMPEG_KNOWS = (0, 1, 2, 4, 5, 6, 7, 9)
_YCGCO, _CONSTANT, _DERIVED, _DERIVED_CONSTANT, _ICTCP, _YCGCO_RE, _YCGCO_RO = 8, 10, 12, 13, 14, 16, 17
FULL_RANGE, _PQ, _HLG = 2, 16, 18
_BT709, _BT2020 = (0.2126, 0.0722), (0.2627, 0.0593)
_BY_PRIMARIES = {
    5: (0.222, 0.0713),
    6: (0.2124, 0.0866),
    7: (0.2124, 0.0866),
    9: _BT2020,
    12: (0.229, 0.0793),
}
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_PQ_TO_ICTCP = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_HLG_TO_ICTCP = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096
_log = logging.getLogger("trtbuild.video")


class _Scalers(threading.local):
    """A scaler keeps its tables between frames, and serves one thread."""

    def __init__(self) -> None:
        self.reformat = functools.partial(VideoReformatter().reformat, threads=1)


_scalers = _Scalers()


def to_rgb(frame: av.VideoFrame) -> Any:
    """As it is stored: not turned, and not tone-mapped."""
    matrix = frame.colorspace
    if matrix in _FFMPEG_KNOWS:
        return _scalers.reformat(frame, format="rgb24").to_ndarray()
    untagged: dict[str, Any] = {"src_colorspace": "itu601", "dst_colorspace": "itu601"}
    is_known = matrix in (_YCGCO, _CONSTANT, _DERIVED, _DERIVED_CONSTANT, _ICTCP, _YCGCO_RE, _YCGCO_RO)
    if not is_known or frame.format.is_rgb:
        _warn_once(matrix)
        return _scalers.reformat(frame, format="rgb24", **untagged).to_ndarray()
    planes = _scalers.reformat(frame, format="yuv444p16le", dst_color_range=FULL_RANGE, **untagged)
    y, u, v = np.moveaxis(planes.to_ndarray(), 2, 0) / np.float32(65535)
    return _bytes(np.stack(_from_planes(frame, y, u - 0.5, v - 0.5), axis=2))


def _from_planes(frame: av.VideoFrame, y: Any, u: Any, v: Any) -> Any:
    """Luma is from 0 to 1 and chroma from -0.5 to 0.5. Gives red, green and blue from 0 to 1."""
    matrix, transfer = frame.colorspace, frame.color_trc
    if matrix == _YCGCO:
        if frame.color_range != FULL_RANGE:  # its chroma has luma's 219 steps, not 224
            u, v = u * (224 / 219), v * (224 / 219)
        return y - u + v, y + u, y - u - v
    if matrix in (_YCGCO_RE, _YCGCO_RO):  # RGB had two bits fewer than these planes, or one
        bits = frame.format.components[0].bits
        gain = (2**bits - 1) / (2 ** (bits - (2 if matrix == _YCGCO_RE else 1)) - 1)
        return gain * (y + (v - u) / 2), gain * (y + u / 2), gain * (y - (u + v) / 2)
    linear, coded = _curves(transfer)
    if matrix == _ICTCP:
        to_lms = np.linalg.inv(_HLG_TO_ICTCP if transfer == _HLG else _PQ_TO_ICTCP)
        lms = linear(np.tensordot(to_lms.astype(np.float32), [y, u, v], 1))
        return coded(np.tensordot(np.linalg.inv(_RGB_TO_LMS).astype(np.float32), lms, 1))
    red, blue = _BT2020 if matrix == _CONSTANT else _BY_PRIMARIES.get(frame.color_primaries, _BT709)
    if matrix == _DERIVED:
        r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
        return r, (y - red * r - blue * b) / (1 - red - blue), b
    r, b = (y + 2 * x * np.where(x < 0, coded(1 - k), 1 - coded(k)) for x, k in ((v, red), (u, blue)))
    return r, coded((linear(y) - red * linear(r) - blue * linear(b)) / (1 - red - blue)), b


@functools.cache
def _curves(transfer: int) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """From a signal to linear light, and back."""
    signal = np.linspace(0, 1, 1024)
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        light = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    elif transfer == _HLG:
        high = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, high)
    else:
        light = np.where(signal < 0.08124, signal / 4.5, ((signal + 0.0993) / 1.0993) ** (1 / 0.45))
    return lambda x: np.interp(x, signal, light), lambda x: np.interp(x, light, signal)


def _bytes(values: Any) -> Pixels:
    return np.asarray((255 * values).round().clip(0, 255), np.uint8)


@functools.cache
def _warn_once(matrix: int) -> None:
    _log.warning("A video states the colour matrix %d, which is not known. It is read as BT.601.", matrix)
