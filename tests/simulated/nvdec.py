"""NVDEC, at PyAV's boundary: `av.CodecContext.create` with a CUDA `HWAccel`. FFmpeg's own decoder makes the pixels.

As in FFmpeg, a frame is copied into a pool on the legacy stream, and nothing waits for that. Its block is poisoned and
used again as soon as the frame is dropped.
"""

import errno
import weakref
from types import SimpleNamespace

import numpy as np

from tests.simulated.lock import LOCK
from tests.simulated.memory import MEMORY, CudaError, poison, view
from tests.simulated.streams import THREAD

_PITCH = 512
_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "mpeg4", "mjpeg")


def codec_context(av, real):
    def create(codec, mode=None, hwaccel=None):
        if hwaccel is None:
            return real.create(codec, mode)
        assert hwaccel.is_hw_owned and hwaccel.allow_software_fallback and codec in _CODECS, "not simulated"
        if hwaccel.options.get("primary_ctx") == "1":  # it is active, and lacks the flags that FFmpeg wants
            raise av.FFmpegError(errno.ENOTSUP, "Operation not supported")
        assert hwaccel.options.get("current_ctx") == "1", "its frames would be in another context"
        assert THREAD.contexts[-1].index == hwaccel.device_id
        return _Decoder(av, real.create("libdav1d" if codec == "av1" else codec, "r"), THREAD.contexts[-1])

    return SimpleNamespace(create=create)


class _Proxy:
    def __getattr__(self, name):
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value)


class _Decoder(_Proxy):
    def __init__(self, av, real, context):
        vars(self).update(_av=av, _real=real, _context=context, _pools={})

    def decode(self, packet=None):
        return [self._on_device(frame) for frame in self._real.decode(packet)]

    def _on_device(self, frame):
        context, machine = self._context, self._context.machine
        if frame.width > machine.settings.nvdec_width or frame.format.name not in ("yuv420p", "yuvj420p"):
            return frame
        pitch, rows = frame.width + -frame.width % _PITCH, frame.height + -frame.height % 16
        if (pitch, rows) not in self._pools:
            self._pools.clear()
        pool = self._pools.get((pitch, rows)) or self._pools.setdefault((pitch, rows), _Pool(context))
        with LOCK:
            try:
                block = pool.take(pitch * rows * 3 // 2)
            except CudaError:
                raise self._av.error.MemoryError(errno.ENOMEM, "Cannot allocate memory") from None

            def work():
                target = np.frombuffer(MEMORY.reach(block.address, block.size, context), np.uint8).reshape(
                    -1, pitch
                )
                luma, *chroma = (
                    np.frombuffer(x, np.uint8).reshape(x.height, -1)[:, : x.width] for x in frame.planes
                )
                pairs = np.dstack(chroma[:: -1 if machine.settings.nvdec_swaps_chroma else 1])
                target[: frame.height, : frame.width] = luma
                target[rows : rows + len(pairs), : pairs[0].size] = pairs.reshape(len(pairs), -1)

            context.use_legacy_stream()
            context.default_stream.submit(work, {"NVDEC frames": 1})
        planes = [
            SimpleNamespace(buffer_ptr=block.address + start * pitch, line_size=pitch, height=height)
            for start, height in ((0, frame.height), (rows, -(-frame.height // 2)))
        ]
        on_device = _Frame(frame, planes)
        weakref.finalize(on_device, pool.give_back, block).atexit = False
        return on_device


class _Pool:
    """It is freed once the decoder and all its frames have gone."""

    def __init__(self, context):
        self._context, self._idle, self._blocks = context, [], []
        weakref.finalize(self, _free, context, self._blocks).atexit = False

    def take(self, size):
        if not self._idle:
            self._blocks.append(self._context.allocate(size))
            return self._blocks[-1]
        return self._idle.pop()

    def give_back(self, block):
        if not self._context.machine.settings.idle:
            poison(view(block.address, block.size))
        self._idle.append(block)


def _free(context, blocks):
    with LOCK:
        for block in blocks:
            context.free(block)


class _Frame(_Proxy):
    format, sw_format = SimpleNamespace(name="cuda"), SimpleNamespace(name="nv12")
    to_ndarray = reformat = None  # they would wait for the legacy stream

    def __init__(self, real, planes):
        vars(self).update(_real=real, planes=planes)
