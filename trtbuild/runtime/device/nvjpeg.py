"""The calls to nvJPEG."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from trtbuild.core.errors import DeviceError
from trtbuild.runtime.device.buffers import outside_capture
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.stream import Stream

SOFTWARE, HARDWARE = 0, 3
_INTERLEAVED_RGB, _MAJOR_VERSION, _FIRST_SAFE = 5, 0, 13
_INTERPOLATE_CHROMA = 1 << 5  # as libjpeg does. nvJPEG's default repeats each chroma sample.


class _Planes(ctypes.Structure):
    """`nvjpegImage_t`"""

    _fields_ = (("channel", ctypes.c_void_p * 4), ("pitch", ctypes.c_size_t * 4))


class Jpeg(NamedTuple):
    """A file, and where its packed RGB goes."""

    content: bytes
    address: int
    width: int

    def planes(self) -> _Planes:
        return _Planes((self.address,), (3 * self.width,))


class _State(NamedTuple):
    decoder: ctypes.c_void_p
    header: ctypes.c_void_p
    stream: Stream


def load_library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"nvJPEG does not load: {str(error).splitlines()[0]}") from error
    major = ctypes.c_int()
    if library.nvjpegGetProperty(_MAJOR_VERSION, ctypes.byref(major)) or major.value < _FIRST_SAFE:
        raise DeviceError(
            f"nvJPEG {major.value} is not safe for untrusted files (CVE-2025-23272, 23273 and 23275). "
            f"Version {_FIRST_SAFE} is, and needs CUDA {_FIRST_SAFE}."
        )
    return library


class Backend:
    """One of nvJPEG's. Threads that decode at once get a state and a stream each."""

    def __init__(self, gpu: Gpu, library: Any, kind: int) -> None:
        self._gpu, self._library, self._handle = gpu, library, ctypes.c_void_p()
        self._idle: list[_State] = []
        with gpu.current():
            if status := library.nvjpegCreateEx(
                kind, None, None, _INTERPOLATE_CHROMA, ctypes.byref(self._handle)
            ):
                raise DeviceError(f"nvJPEG does not start (status {status}).")
        weakref.finalize(self, _destroy, gpu, library, self._handle, self._idle).atexit = False

    def size(self, content: bytes) -> tuple[int, int] | None:
        components, subsampling, widths, heights = ((ctypes.c_int * 4)() for _ in range(4))
        arguments = content, ctypes.c_size_t(len(content)), components, subsampling, widths, heights
        return None if self._library.nvjpegGetImageInfo(self._handle, *arguments) else (heights[0], widths[0])

    def decode(self, jpeg: Jpeg) -> bool:
        """Whether it did."""
        with self._state() as state:
            file, planes = (jpeg.content, ctypes.c_size_t(len(jpeg.content))), jpeg.planes()
            target = _INTERLEAVED_RGB, ctypes.byref(planes), ctypes.c_void_p(state.stream.handle)
            return not self._library.nvjpegDecode(self._handle, state.decoder, *file, *target)

    def decode_batch(self, _kind: object, jpegs: Sequence[Jpeg]) -> list[bool]:
        """Whether it did, for each. One damaged file fails them all."""
        library, handle = self._library, self._handle
        with self._state() as state:
            supported = [self._supports(jpeg.content, state.header) for jpeg in jpegs]
            taken = [jpeg for jpeg, can in zip(jpegs, supported, strict=True) if can]
            count = len(taken)
            files = (ctypes.c_char_p * count)(*(jpeg.content for jpeg in taken))
            lengths = (ctypes.c_size_t * count)(*(len(jpeg.content) for jpeg in taken))
            planes, stream = (_Planes * count)(*map(Jpeg.planes, taken)), ctypes.c_void_p(state.stream.handle)
            failed = (
                not taken
                or library.nvjpegDecodeBatchedInitialize(handle, state.decoder, count, 1, _INTERLEAVED_RGB)
                or library.nvjpegDecodeBatched(handle, state.decoder, files, lengths, planes, stream)
            )
        return [can and not failed for can in supported]

    def _supports(self, content: bytes, header: ctypes.c_void_p) -> bool:
        library, refusal = self._library, ctypes.c_int(1)
        return not (
            library.nvjpegJpegStreamParseHeader(self._handle, content, ctypes.c_size_t(len(content)), header)
            or library.nvjpegDecodeBatchedSupported(self._handle, header, ctypes.byref(refusal))
            or refusal.value
        )

    @contextmanager
    def _state(self) -> Iterator[_State]:
        """The block ends once its stream's work is done."""
        with self._gpu.current():
            try:
                state = self._idle.pop()
            except IndexError:
                state = self._new_state()
            yield state
            state.stream.synchronize()
            self._idle.append(state)

    def _new_state(self) -> _State:
        decoder, header = ctypes.c_void_p(), ctypes.c_void_p()
        status = self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(decoder))
        if status := status or self._library.nvjpegJpegStreamCreate(self._handle, ctypes.byref(header)):
            raise DeviceError(f"nvJPEG cannot make a decoder (status {status}).")
        return _State(decoder, header, Stream())


def _destroy(gpu: Gpu, library: Any, handle: ctypes.c_void_p, states: list[_State]) -> None:
    with outside_capture(gpu):
        for decoder, header, stream in states:
            library.nvjpegJpegStreamDestroy(header)
            library.nvjpegJpegStateDestroy(decoder)
            stream.close()
        library.nvjpegDestroy(handle)
