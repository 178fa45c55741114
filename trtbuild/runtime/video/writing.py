"""Frames to an H.264 MP4 file."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from trtbuild.core.images.decode import Pixels

_TICK = Fraction(1, 90_000)


class VideoWriter:
    """Each frame keeps its own time. The first sets the size, and others are scaled to it."""

    def __init__(self, path: Path, pixel_aspect: Fraction = Fraction(1), comment: str = "") -> None:
        """`pixel_aspect` is a pixel's width over its height."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(f"file:{path.absolute()}", "w", "mp4")
        self._container.metadata["comment"] = comment
        self._stream: Any = None
        self._last_tick, self._pixel_aspect = -1, pixel_aspect

    def write(self, image: Pixels, seconds: float) -> None:
        height, width = image.shape[:2]
        if height % 2 or width % 2:  # players need even sides
            image = np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if self._stream is None:
            # Without B-frames, the file's length is right at any spacing of the frames.
            self._stream = self._container.add_stream("h264", 30, {"preset": "veryfast", "bf": "0"})
            self._stream.height, self._stream.width = image.shape[:2]
            self._stream.codec_context.sample_aspect_ratio = self._pixel_aspect
            self._stream.pix_fmt = "yuv420p"
            self._stream.time_base = self._stream.codec_context.time_base = _TICK
            self._stream.codec_context.colorspace = 6  # BT.601, which the conversion from RGB uses
        frame = av.VideoFrame.from_ndarray(image, "rgb24")
        frame.pts = self._last_tick = max(round(seconds / _TICK), self._last_tick + 1)
        frame.time_base = _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            if self._stream is not None:
                self._container.mux(self._stream.encode(None))
