"""Decode JPEG straight into GPU memory, with nvJPEG."""

import ctypes
import io
import logging
import weakref
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

from trtbuild.core.errors import DeviceError
from trtbuild.runtime.device.buffers import BlockPool, DriverAllocator, outside_capture
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.images import MOST_IDLE_BYTES, DeviceImage, upright_view
from trtbuild.runtime.device.stream import Stream

_DEFAULT_BACKEND, _INTERLEAVED_RGB = 0, 5
_MAJOR_VERSION, _FIRST_SAFE = 0, 13
_INTERPOLATE_CHROMA = 1 << 5  # as libjpeg does. nvJPEG's default repeats each chroma sample.
_State = tuple[ctypes.c_void_p, Stream]
_log = logging.getLogger("trtbuild.runtime")


class _Planes(ctypes.Structure):
    """`nvjpegImage_t`"""

    _fields_ = (("channel", ctypes.c_void_p * 4), ("pitch", ctypes.c_size_t * 4))


class JpegDecoder:
    """Threads that decode at once get a state and a stream each, since Huffman decoding runs on the calling core."""

    def __init__(self, gpu: Gpu) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._gpu, self._handle = gpu, ctypes.c_void_p()
        self._idle: list[_State] = []
        try:
            self._library: Any = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"nvJPEG does not load: {str(error).splitlines()[0]}") from error
        major = ctypes.c_int()
        if self._library.nvjpegGetProperty(_MAJOR_VERSION, ctypes.byref(major)) or major.value < _FIRST_SAFE:
            raise DeviceError(
                f"nvJPEG {major.value} is not safe for untrusted files (CVE-2025-23272, 23273 and 23275). "
                f"Version {_FIRST_SAFE} is, and needs CUDA {_FIRST_SAFE}."
            )
        self._blocks = BlockPool(DriverAllocator(gpu), MOST_IDLE_BYTES)
        with gpu.current():
            if status := self._library.nvjpegCreateEx(
                _DEFAULT_BACKEND, None, None, _INTERPOLATE_CHROMA, ctypes.byref(self._handle)
            ):
                raise DeviceError(f"nvJPEG does not start (status {status}).")
        weakref.finalize(self, _destroy, gpu, self._library, self._handle, self._idle).atexit = False

    def decode(self, content: bytes, max_pixels: int) -> DeviceImage | None:
        """`None` leaves the image to the CPU's decoder, which handles the rest and names what is wrong."""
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
            # The buffer's size must not rest on another parser.
            if not self._size_agrees(content, height, width):
                return None
            block, planes = self._blocks.device(3 * width * height), _Planes()
            planes.channel[0], planes.pitch[0] = block.address, 3 * width
            state, stream = self._idle_state()
            target = _INTERLEAVED_RGB, ctypes.byref(planes), ctypes.c_void_p(stream.handle)
            failed = self._library.nvjpegDecode(
                self._handle, state, content, ctypes.c_size_t(len(content)), *target
            )
            stream.synchronize()
            self._idle.append((state, stream))
        return None if failed else DeviceImage(self._gpu, block, upright_view(height, width, orientation))

    def _size_agrees(self, content: bytes, height: int, width: int) -> bool:
        components, subsampling, widths, heights = ((ctypes.c_int * 4)() for _ in range(4))
        arguments = content, ctypes.c_size_t(len(content)), components, subsampling, widths, heights
        return not self._library.nvjpegGetImageInfo(self._handle, *arguments) and (heights[0], widths[0]) == (
            height,
            width,
        )

    def _idle_state(self) -> _State:
        with suppress(IndexError):
            return self._idle.pop()
        state = ctypes.c_void_p()
        if status := self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(state)):
            raise DeviceError(f"nvJPEG cannot make a decoder (status {status}).")
        return state, Stream()


def _destroy(gpu: Gpu, library: Any, handle: ctypes.c_void_p, states: list[_State]) -> None:
    with outside_capture(gpu):
        for state, stream in states:
            library.nvjpegJpegStateDestroy(state)
            stream.close()
        library.nvjpegDestroy(handle)


def jpeg_decoder(gpu: Gpu) -> JpegDecoder | None:
    try:
        return JpegDecoder(gpu)
    except DeviceError as error:
        _log.warning("JPEG will be decoded on the CPU. %s", error)
        return None
