"""Pictures in GPU memory, and decoding JPEG straight into it with nvJPEG."""

import ctypes
import io
import threading
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image

from trtbuild.errors import DeviceError
from trtbuild.gpu import Gpu
from trtbuild.runtime.buffers import BlockPool, DeviceBlock, DriverAllocator
from trtbuild.runtime.stream import Stream

_DEFAULT_BACKEND, _INTERLEAVED_RGB = 0, 5
_INTERPOLATE_CHROMA = 1 << 5  # as libjpeg does. nvJPEG's default repeats each chroma sample.
_MOST_IDLE_BYTES = 256 << 20


def upright_view(height: int, width: int, orientation: int = 1) -> tuple[int, int, int, int, int]:
    """How to walk stored RGB pixels so that they come out upright: origin, row step, column step, height, width."""
    down, across, origin = 3 * width, 3, 0
    if orientation in (3, 4, 6, 7):
        origin, down = origin + (height - 1) * down, -down
    if orientation in (2, 3, 7, 8):
        origin, across = origin + (width - 1) * across, -across
    return (
        (origin, across, down, width, height)
        if 5 <= orientation <= 8
        else (origin, down, across, height, width)
    )


@dataclass(frozen=True)
class DevicePicture:
    block: DeviceBlock
    view: tuple[int, int, int, int, int]

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.view[3:], 3)


class _Planes(ctypes.Structure):
    """`nvjpegImage_t`"""

    _fields_ = (("channel", ctypes.c_void_p * 4), ("pitch", ctypes.c_size_t * 4))


class JpegDecoder:
    """Each thread gets its own state and stream, since Huffman decoding runs on the calling core."""

    def __init__(self, gpu: Gpu) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._gpu, self._handle, self._local = gpu, ctypes.c_void_p(), threading.local()
        try:
            self._library: Any = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"nvJPEG does not load: {str(error).splitlines()[0]}") from error
        self._blocks = BlockPool(DriverAllocator(gpu), _MOST_IDLE_BYTES)
        with gpu.current():
            if status := self._library.nvjpegCreateEx(
                _DEFAULT_BACKEND, None, None, _INTERPOLATE_CHROMA, ctypes.byref(self._handle)
            ):
                raise DeviceError(f"nvJPEG does not start (status {status}).")

    def decode(self, content: bytes, max_pixels: int) -> DevicePicture | None:
        """`None` leaves the picture to the CPU's decoder, which handles the rest and names what is wrong."""
        # nvJPEG would take a truncated file without a word.
        if not content.startswith(b"\xff\xd8") or not content.endswith(b"\xff\xd9"):
            return None
        try:
            with Image.open(io.BytesIO(content), formats=["JPEG"]) as header:
                (width, height), mode = header.size, header.mode
                orientation = int(header.getexif().get(ExifTags.Base.Orientation, 1))
        except Exception:
            return None
        if mode not in ("RGB", "L") or width * height > max_pixels:
            return None
        with self._gpu.current():
            if not self._size_agrees(
                content, height, width
            ):  # the buffer's size must not rest on another parser
                return None
            state, stream = self._thread_state()
            block, planes = self._blocks.device(3 * width * height), _Planes()
            planes.channel[0], planes.pitch[0] = block.address, 3 * width
            target = _INTERLEAVED_RGB, ctypes.byref(planes), ctypes.c_void_p(stream.handle)
            failed = self._library.nvjpegDecode(
                self._handle, state, content, ctypes.c_size_t(len(content)), *target
            )
            stream.synchronize()
        return None if failed else DevicePicture(block, upright_view(height, width, orientation))

    def _size_agrees(self, content: bytes, height: int, width: int) -> bool:
        components, subsampling, widths, heights = ((ctypes.c_int * 4)() for _ in range(4))
        arguments = content, ctypes.c_size_t(len(content)), components, subsampling, widths, heights
        return not self._library.nvjpegGetImageInfo(self._handle, *arguments) and (heights[0], widths[0]) == (
            height,
            width,
        )

    def _thread_state(self) -> tuple[ctypes.c_void_p, Stream]:
        if not hasattr(self._local, "stream"):
            self._local.state = ctypes.c_void_p()
            if status := self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(self._local.state)):
                raise DeviceError(f"nvJPEG cannot make a decoder (status {status}).")
            self._local.stream = Stream()
        return self._local.state, self._local.stream
