"""nvJPEG, decoding with Pillow. Its functions have their C prototypes, so a wrongly typed argument shows."""

import ctypes
import io
import logging

import numpy as np
from PIL import Image

from tests.simulated.faults import planted
from tests.simulated.lock import LOCK, unlocked
from tests.simulated.machine import State
from tests.simulated.memory import MEMORY, CudaError
from tests.simulated.streams import THREAD, Context, Handled, Stream, refuse_during_capture

_NOT_INITIALIZED, _INVALID_PARAMETER, _BAD_JPEG, _NOT_SUPPORTED, _EXECUTION_FAILED = 1, 2, 3, 4, 6
_RGBI, _BGRI, _HARDWARE, _ARCH_MISMATCH = 5, 6, 3, 7
_Pointer, _Int, _Size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
PROTOTYPES = {}
_callbacks = []


class _Exported(ctypes._CFuncPtr):
    """Like a library's function, it knows nothing of its parameters."""

    _flags_, _restype_ = ctypes._FUNCFLAG_CDECL, _Int


class _Image(ctypes.Structure):
    _fields_ = (("channel", _Pointer * 4), ("pitch", _Size * 4))


class _Library(Handled):
    is_hardware = False

    def __init__(self):
        super().__init__()
        self.context = Context.current()


class _DecoderState(_Library):
    busy, batch, output_format = False, 0, None


class _Header(_Library):
    image = None


def _offered(*parameters):
    def decorate(function):
        PROTOTYPES[function.__name__] = function, parameters
        return function

    return decorate


def functions():
    return {name: _exported(*prototype) for name, prototype in PROTOTYPES.items()}


def _exported(function, parameters):
    def call(*arguments):
        with LOCK:
            try:
                # An earlier test's decoder may be destroyed at any time, and that is its own machine's to count.
                if machine := THREAD.contexts[-1].machine if THREAD.contexts else State.machine:
                    machine.count(function.__name__)
                return function(*arguments) or 0
            except CudaError as error:
                return _INVALID_PARAMETER if error.status == "INVALID_HANDLE" else _EXECUTION_FAILED
            except OSError:
                return _BAD_JPEG
            except Exception:  # ctypes would swallow it, and return no status
                logging.getLogger("simulated").exception("The simulated nvJPEG failed")
                return _EXECUTION_FAILED

    _callbacks.append(callback := ctypes.CFUNCTYPE(_Int, *parameters)(call))
    return ctypes.cast(callback, _Exported)


def _opened(data, length):
    return Image.open(io.BytesIO(ctypes.string_at(data, length)), formats=["JPEG"])


@_offered(_Int, _Pointer)
def nvjpegGetProperty(type, value):
    if not 0 <= type < 3 or not value:
        return _INVALID_PARAMETER
    _Int.from_address(value).value = State.machine.settings.nvjpeg_version[type]


@_offered(_Int, _Pointer, _Pointer, ctypes.c_uint, _Pointer)
def nvjpegCreateEx(backend, dev_allocator, pinned_allocator, flags, handle):
    if not Context.current().machine.settings.nvjpeg:
        return _NOT_INITIALIZED
    if backend == _HARDWARE and not Context.current().machine.settings.jpeg_hardware:
        return _ARCH_MISMATCH
    library = _Library()
    library.is_hardware, _Pointer.from_address(handle).value = backend == _HARDWARE, library.handle


@_offered(_Pointer)
def nvjpegDestroy(handle):
    _Library.of(handle).destroy()


@_offered(_Pointer, _Pointer)
def nvjpegJpegStateCreate(handle, jpeg_handle):
    _Library.of(handle)
    _Pointer.from_address(jpeg_handle).value = _DecoderState().handle


@_offered(_Pointer)
def nvjpegJpegStateDestroy(jpeg_handle):
    _DecoderState.of(jpeg_handle).destroy()


@_offered(_Pointer, _Pointer)
def nvjpegJpegStreamCreate(handle, jpeg_stream):
    _Library.of(handle)
    _Pointer.from_address(jpeg_stream).value = _Header().handle


@_offered(_Pointer)
def nvjpegJpegStreamDestroy(jpeg_stream):
    _Header.of(jpeg_stream).destroy()


@_offered(_Pointer, _Pointer, _Size, _Pointer)
def nvjpegJpegStreamParseHeader(handle, data, length, jpeg_stream):
    _Header.of(jpeg_stream).image = _opened(data, length)


def _refuses(handle, image):
    return _Library.of(handle).is_hardware and "progressive" in image.info


@_offered(_Pointer, _Pointer, _Pointer)
def nvjpegDecodeBatchedSupported(handle, jpeg_stream, is_supported):
    """0 means that it is."""
    _Int.from_address(is_supported).value = _refuses(handle, _Header.of(jpeg_stream).image)


@_offered(_Pointer, _Pointer, _Int, _Int, _Int)
def nvjpegDecodeBatchedInitialize(handle, jpeg_handle, batch_size, max_cpu_threads, output_format):
    state = _DecoderState.of(jpeg_handle)
    if state.busy or min(batch_size, max_cpu_threads) < 1:
        return _INVALID_PARAMETER
    state.batch, state.output_format = batch_size, output_format


@_offered(*[_Pointer] * 6)
def nvjpegDecodeBatched(handle, jpeg_handle, data, lengths, destinations, stream):
    state = _DecoderState.of(jpeg_handle)
    if not state.batch:
        return _NOT_INITIALIZED
    files = zip(
        (_Pointer * state.batch).from_address(data), (_Size * state.batch).from_address(lengths), strict=True
    )
    for index, file in enumerate(files):
        if _refuses(handle, _opened(*file)):
            return _NOT_SUPPORTED
        state.busy, planes = False, destinations + index * ctypes.sizeof(_Image)
        if status := nvjpegDecode(handle, jpeg_handle, *file, state.output_format, planes, stream):
            return status


@_offered(_Pointer, _Pointer, _Size, _Pointer, _Pointer, _Pointer, _Pointer)
def nvjpegGetImageInfo(handle, data, length, nComponents, subsampling, widths, heights):
    """Gives the first component's size alone."""
    _Library.of(handle)
    image = _opened(data, length)
    for address, value in (
        (nComponents, len(image.getbands())),
        (widths, image.width),
        (heights, image.height),
    ):
        _Int.from_address(address).value = value


@_offered(_Pointer, _Pointer, _Pointer, _Size, _Int, _Pointer, _Pointer)
def nvjpegDecode(handle, jpeg_handle, data, length, output_format, destination, stream):
    """The file is read now, and the pixels are written by the stream."""
    state, queue, image = _DecoderState.of(jpeg_handle), Stream.of(stream), _opened(data, length)
    refuse_during_capture()
    if not _Library.of(handle).context is state.context is queue.context is Context.current() or state.busy:
        return _EXECUTION_FAILED
    if output_format not in (_RGBI, _BGRI) or image.mode not in ("RGB", "L"):
        return _NOT_SUPPORTED
    planes, (width, height) = _Image.from_address(destination), image.size
    address, pitch = planes.channel[0], planes.pitch[0]
    if not address or pitch < 3 * width:
        return _INVALID_PARAMETER
    if not queue.context.machine.settings.idle:
        state.busy = True  # already, so that two threads that share a state collide
        try:
            with unlocked():
                pixels = np.asarray(image.convert("RGB"))
        except OSError:
            state.busy = False
            raise
        if fault := planted(
            queue.context.machine, "decoder", *["hardware decoder"] * _Library.of(handle).is_hardware
        ):
            pixels = fault(pixels, image)

    def work():
        state.busy = False
        target = MEMORY.reach(address, pitch * (height - 1) + 3 * width, queue.context)
        rows = np.ndarray(pixels.shape, np.uint8, target, strides=(pitch, 3, 1))
        rows[:] = pixels if output_format == _RGBI else pixels[..., ::-1]

    queue.submit(work, {"JPEG decodes": 1})
