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
_RGBI, _BGRI = 5, 6
_Pointer, _Int, _Size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
PROTOTYPES = {}
_callbacks = []


class _Exported(ctypes._CFuncPtr):
    """Like a library's function, it knows nothing of its parameters."""

    _flags_, _restype_ = ctypes._FUNCFLAG_CDECL, _Int


class _Image(ctypes.Structure):
    _fields_ = (("channel", _Pointer * 4), ("pitch", _Size * 4))


class _Library(Handled):
    def __init__(self):
        super().__init__()
        self.context = Context.current()


class _DecoderState(_Library):
    busy = False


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
    _Pointer.from_address(handle).value = _Library().handle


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
        if fault := planted(queue.context.machine, "decoder"):
            pixels = fault(pixels, image)

    def work():
        state.busy = False
        target = MEMORY.reach(address, pitch * (height - 1) + 3 * width, queue.context)
        rows = np.ndarray(pixels.shape, np.uint8, target, strides=(pitch, 3, 1))
        rows[:] = pixels if output_format == _RGBI else pixels[..., ::-1]

    queue.submit(work, {"JPEG decodes": 1})
