"""Decoding with NVDEC, for as long as it can be trusted. The CPU can take over at any frame, and none is lost.

FFmpeg copies each frame from the decoder's few surfaces into a pool that grows, so waiting frames starve nothing.
"""

import errno
import functools
import logging
import os
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.frame import PictureType

from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.user_code import UserCode
from trtbuild.runtime.video.addresses import RefusedError
from trtbuild.runtime.video.frames import on_host, orientation_of, samples, yuv_format

SETTING = "TRTBUILD_NVDEC"
_CODECS = ("h264", "hevc", "vp8", "vp9", "av1")  # their standards fix every pixel, so answers do not change
_TRIAL_FRAMES, _MOST_KEPT_BYTES, _PACKET_BYTES = 4, 64 << 20, 1024
_log = logging.getLogger("trtbuild.video")


class _Unfit(Exception):
    """Why the CPU has to decode."""


@dataclass
class _Given:
    """The frames that have been given, counted from the key frame with this mark, or else from the start."""

    mark: object = None
    count: int = 0

    def skipped(self, frames: Iterable[Any]) -> Iterator[Any]:
        """The others, of frames that are decoded again from there."""
        for frame in frames:
            if self.mark is None or frame.opaque is self.mark:
                self.mark, self.count = None, self.count - 1
                if self.count < 0:
                    yield frame


class Nvdec:
    """It decodes and flushes as `cpu`, the stream's own decoder, does."""

    def __init__(self, cpu: Any, gpu: Gpu, user_code: UserCode, label: str) -> None:
        self._cpu, self._gpu, self._user_code, self._label = cpu, gpu, user_code, label
        self.refusal = ""
        """Why the CPU decodes, once it does."""
        self.orientation = 0
        """Of the first frame, if NVDEC gave it. Only the CPU's decoder is told what the container says."""
        self._hardware: Any = None
        self._packets: deque[Any] = deque()
        self._given, self._kept_bytes = _Given(), 0
        self._ready: list[Any] = []
        self._checked: Counter[Hashable] = Counter()
        cpu.copy_opaque = True
        try:
            self._hardware = self._open()
        except _Unfit as unfit:
            self._leave(str(unfit))

    def decode(self, packet: Any) -> list[Any]:
        if self._hardware:
            # Making a decoder may wait for the whole device, which would spoil a capture.
            with nullcontext() if self.orientation else self._user_code.running():
                self._decode_on_gpu(packet)
        if not self._hardware:
            self._ready += self._given.skipped(self._cpu.decode(packet))
            if packet is None and self._given.mark:
                raise av.InvalidDataError(errno.EINVAL, "The key frame was not decoded again")
        frames, self._ready = self._ready, []
        return frames

    def flush_buffers(self) -> None:
        (self._hardware or self._cpu).flush_buffers()
        self._packets.clear()
        self._given, self._kept_bytes = _Given(), 0

    def close(self) -> None:
        self._hardware = None

    def _open(self) -> Any:
        cpu, codec = self._cpu, self._cpu.codec.canonical_name
        if (mode := os.environ.get(SETTING) or "on") not in ("on", "off"):
            raise RefusedError(f"{SETTING} is {mode!r}. Use on or off.")
        if mode == "off":
            raise _Unfit(f"{SETTING} is off")
        if codec not in _CODECS:
            raise _Unfit(f"its codec is {codec}, and NVDEC is used for {', '.join(_CODECS)}")
        if cpu.pix_fmt not in (None, "yuv420p", "yuvj420p"):
            raise _Unfit(f"its pixels are {cpu.pix_fmt}, and NVDEC is used for 8-bit 4:2:0")
        # By default PyAV asks for the primary context, which FFmpeg refuses once it is in use with other flags.
        ours: dict[str, Any] = {"primary_ctx": "0", "current_ctx": "1"}
        # With the fallback, a stream that NVDEC lacks shows as a frame on the host, and not as damage.
        cuda = HWAccel("cuda", str(self._gpu.index), True, ours, is_hw_owned=True)
        try:
            with self._gpu.current():
                hardware: Any = av.CodecContext.create(codec, "r", cuda)
        except av.FFmpegError as error:
            raise _Unfit(f"FFmpeg cannot use the GPU ({error.strerror})") from None
        for name in ("extradata", "colorspace", "color_range", "copy_opaque"):
            setattr(hardware, name, getattr(cpu, name))
        hardware.options, hardware.thread_count = dict(cpu.options), 1  # each thread would take a surface
        return hardware

    def _decode_on_gpu(self, packet: Any) -> None:
        """If it has to leave, the CPU is brought up to just before `packet`."""
        try:
            if packet is not None:
                self._keep(packet)
            for frame in self._hardware.decode(packet):
                self._check(frame)
                self._count(frame)
                self._ready.append(frame)
            return
        except av.FFmpegError as error:
            if isinstance(error, av.InvalidDataError) and packet is not None and not packet.is_keyframe:
                raise  # the parser's verdict, which is the same on the CPU
            self._leave(f"NVDEC failed ({error.strerror})")
        except _Unfit as unfit:
            self._leave(str(unfit))
        self._ready += self._given.skipped(self._decoded_again(x for x in self._packets if x is not packet))
        self._packets.clear()

    def _keep(self, packet: Any) -> None:
        if packet.is_keyframe:
            packet.opaque = object()
        self._packets.append(packet)
        self._kept_bytes += packet.size + _PACKET_BYTES
        if self._kept_bytes > _MOST_KEPT_BYTES:
            raise _Unfit(f"its key frames are over {_MOST_KEPT_BYTES >> 20} MiB apart")

    def _count(self, frame: Any) -> None:
        """Once a key frame is given, no earlier packet is needed again."""
        mark = frame.opaque
        if mark and frame.pict_type == PictureType.I and any(x.opaque is mark for x in self._packets):
            while self._packets[0].opaque is not mark:
                self._kept_bytes -= self._packets.popleft().size + _PACKET_BYTES
            self._given = _Given(mark)
        self._given.count += 1

    def _check(self, frame: Any) -> None:
        """The first frames of each kind of stream are compared with the CPU's."""
        if not frame.sw_format:
            raise _Unfit(
                f"NVDEC does not take it at {frame.width}x{frame.height}, or the driver has no libnvcuvid. A "
                "container needs `video` in NVIDIA_DRIVER_CAPABILITIES"
            )
        if frame.sw_format.name != "nv12" or not (format := yuv_format(frame)):
            raise _Unfit(
                "it is interlaced, or has a depth, a colour matrix or a height that the kernel does not read"
            )
        kind = self._gpu, self._hardware.name, self._hardware.profile, format
        is_right = _verdicts().get(kind)
        if is_right is None:
            self._checked[kind] += 1
            is_right = _are_equal(on_host(frame, self._gpu), self._by_the_cpu(frame))
            if not is_right or self._checked[kind] == _TRIAL_FRAMES:
                _verdicts()[kind] = is_right
        elif is_right and not self.orientation:
            self._by_the_cpu(frame)
        if not is_right:
            raise _Unfit("NVDEC's pixels differ from the CPU's for this kind of stream")

    def _by_the_cpu(self, frame: Any) -> Any:
        expected = next(replace(self._given).skipped(self._decoded_again([*self._packets, None])), None)
        self._cpu.flush_buffers()
        if expected is None or expected.is_corrupt:  # each decoder hides damage in its own way
            raise _Unfit("it is damaged where NVDEC was to be compared with the CPU")
        if yuv_format(expected) != yuv_format(frame):
            raise _Unfit("NVDEC's frames have another size or other colours than the CPU's")
        self.orientation = self.orientation or orientation_of(expected)
        return expected

    def _decoded_again(self, packets: Iterable[Any]) -> Iterator[Any]:
        for packet in packets:
            with suppress(av.FFmpegError):  # it was raised the first time
                yield from self._cpu.decode(packet)

    def _leave(self, reason: str) -> None:
        self._hardware, self.refusal = None, reason
        if self._label and (self._label, reason) not in _told() and os.environ.get(SETTING) != "off":
            _told().append((self._label, reason))
            _log.warning("%s is decoded on the CPU: %s.", self._label, reason)


def _are_equal(*frames: Any) -> bool:
    ours, theirs = ([samples(x)[:, : x.width] for x in frame.planes] for frame in frames)
    return all(map(np.array_equal, ours, theirs))


@functools.cache
def _verdicts() -> dict[Hashable, bool]:
    return {}


@functools.cache
def _told() -> deque[tuple[str, str]]:
    """So that a camera that reconnects, or a server's uploads, do not fill the log."""
    return deque(maxlen=256)


def why_not_nvdec(gpu: Gpu) -> str:
    """Empty if it decodes a small H.264 stream as the CPU does."""
    encoder: Any = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 320, 240, "yuv420p", 1
    noise = np.random.default_rng(0).integers(0, 256, (360, 320), np.uint8)
    frames = [av.VideoFrame.from_ndarray(np.roll(noise, 2 * n, 1), "yuv420p") for n in range(_TRIAL_FRAMES)]
    decoder = Nvdec(av.CodecContext.create("h264", "r"), gpu, UserCode(), "")
    for packet in [*(x for frame in [*frames, None] for x in encoder.encode(frame)), None]:
        decoder.decode(packet)
    return decoder.refusal
