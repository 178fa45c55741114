"""One opened video, decoded by PyAV."""

import errno
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import av
import av.logging
import cv2

from trtbuild.core.errors import InputError, LimitError
from trtbuild.runtime.runner import Runner
from trtbuild.runtime.video import tls
from trtbuild.runtime.video.addresses import Address, RefusedError
from trtbuild.runtime.video.frames import orientation_of, upright_rgb, yuv_image
from trtbuild.runtime.video.hls import Playlist
from trtbuild.runtime.video.nvdec import Nvdec

WAIT_SECONDS = 10.0
"""The longest wait to connect, and for each frame of a live source."""
_MOST_THREADS = 8
_SLACK_SECONDS = 0.1
# These formats open further URLs, and pass on no TLS option to them.
_SELF_CONTAINED = ",".join(av.formats_available - {"concat", "dash", "hls", "image2", "imf", "mlv", "vobsub"})
_REFUSALS = (av.HTTPUnauthorizedError, av.HTTPForbiddenError, av.HTTPBadRequestError, PermissionError)
_OTHER_STREAM = "it goes on in another stream. Give joined recordings of different kinds one by one"
_log = logging.getLogger("trtbuild.video")


class Video:
    """FFmpeg's errors and log lines quote the URL, so neither is passed on."""

    def __init__(self, address: Address, runner: Runner | None = None) -> None:
        self._address, self._gpu = address, runner.gpu if runner else None
        self._playlist: Playlist | None = None
        container = self._container = self._open()
        cover = av.stream.Disposition.attached_pic
        streams = [x for x in container.streams.video if not x.disposition & cover]
        try:
            if not streams or container.format.name == "tty":  # FFmpeg would show a text file as a video
                raise RefusedError(f"{address.label} has no video in it.")
            self._stream = streams[0]
            self.is_live = not container.duration if address.is_live is None else address.is_live
            self._decoder = self._cpu_decoder()
            self._nvdec = None
            if runner and runner.gpu:
                self._decoder = self._nvdec = Nvdec(
                    self._decoder, runner.gpu, runner.user_code, address.label
                )
        except InputError:
            container.close()
            raise
        self._ticks = [float(x.time_base or 0) for x in container.streams]  # fractions are slow
        self._tick = self._ticks[self._stream.index]
        self._step = 1 / float(self._stream.guessed_rate or 25)
        self.frame_count: int | None = self._stream.frames or None
        """As the file states or its length suggests."""
        if not self.frame_count and container.duration:
            self.frame_count = round(container.duration / av.time_base / self._step)
        self._is_avi = container.format.name == "avi"  # which stores no presentation times
        self.pixel_aspect = Fraction(self._stream.sample_aspect_ratio or 1)
        """Once there has been an image, that of an upright pixel."""
        self._orientation = 0
        self._last_pts: int | None = None
        self._before_join: list[Any] = []

    def close(self) -> None:
        if self._nvdec:
            self._nvdec.close()
        with av.logging.Capture():
            self._container.close()

    def image(self, frame: av.VideoFrame) -> Any:
        """An `Image` in YUV if there is a GPU whose kernel reads it, and otherwise upright RGB."""
        self._check_size(frame.width, frame.height)
        if not self._orientation:
            self._orientation = (self._nvdec.orientation if self._nvdec else 0) or orientation_of(frame)
            if self._orientation > 4:
                self.pixel_aspect = 1 / self.pixel_aspect
        yuv = yuv_image(frame, self._orientation, self._gpu) if self._gpu else None
        return yuv or upright_rgb(frame, self._orientation)

    def live_frames(self, is_wanted: Callable[[], bool]) -> Iterator[av.VideoFrame]:
        """Until the source ends or stalls, which raises, or is no longer wanted."""
        deadline = time.monotonic() + WAIT_SECONDS
        for packet in self._packets():
            if not is_wanted():
                return
            if packet.stream is self._stream:
                for frame in self._decoded(packet) or ():
                    deadline = time.monotonic() + WAIT_SECONDS
                    yield frame
            if time.monotonic() > deadline:
                raise InputError(f"{self._address.label} sent no frame for {WAIT_SECONDS:g} seconds.")
        raise InputError(f"{self._address.label} stopped sending.")

    def timed_frames(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Every good frame of a file, and its seconds from the first. Damage is raised after the last."""
        origin, previous = None, -self._step
        for frame in self._good_frames():
            stamp = frame.dts if self._is_avi else frame.pts
            seconds = previous + self._step
            if stamp is not None:
                stated = stamp * self._tick
                if origin is None or stated - origin < previous:  # joined recordings start their clock again
                    origin = stated - seconds
                seconds = stated - origin
            previous = seconds
            yield frame, round(seconds, 6)

    def _good_frames(self) -> Iterator[av.VideoFrame]:
        count = damaged = undecodable_start = 0
        reached = widest_gap = 0.0
        last: av.VideoFrame | None = None
        fault, last_dts = "", None
        try:
            packets = self._packets()
            is_transport = self._container.format.name == "mpegts"
            for packet in self._across_joins(packets) if is_transport else packets:
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    reached = max(
                        reached, (stamp + (packet.duration or 0)) * self._ticks[packet.stream_index]
                    )
                if packet.stream is not self._stream:
                    continue
                is_corrupt = packet.is_corrupt and packet not in self._before_join
                frames = None if is_corrupt else self._decoded(packet)
                if frames is None:
                    damaged += bool(count or is_corrupt)
                    undecodable_start += not count
                    continue
                last_dts = packet.dts
                for frame in frames:
                    if last is not None and last.pts is not None and frame.pts is not None:
                        widest_gap = max(widest_gap, (frame.pts - last.pts) * self._tick)
                    damaged += frame.is_corrupt
                    if not frame.is_corrupt:
                        count, last = count + 1, frame
                        yield frame
        except InputError as error:
            fault = f" {error}"
        is_cut = bool(fault or damaged) or self._ends_early(reached, max(widest_gap, self._step))
        held_back = self._decoded(None)
        for frame in held_back or ():
            if frame.is_corrupt or (is_cut and not self._follows(frame, last, last_dts)):
                damaged += 1
                break
            count, last = count + 1, frame
            yield frame
        label = self._address.label
        if is_cut or damaged or held_back is None:
            raise InputError(f"{label} is truncated or damaged: only {count} frames could be read.{fault}")
        if not count:
            raise InputError(f"{label} has no frame that can be decoded.")
        if undecodable_start:
            _log.warning("%s starts before a key frame: %d frames were left out.", label, undecodable_start)

    def _across_joins(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Where MPEG-TS recordings meet, the packets' counter jumps, and FFmpeg marks one of the last as corrupt.

        So such a packet is held until it is known whether a key frame follows. If so, the decoder judges it.
        A video that starts at a join or at the end is a recording with other stream numbers, and not a second channel.
        """
        held: deque[Any] = deque()
        starts: dict[int, int] = {}
        joins: list[tuple[int, float]] = []
        end, clock = 0, None
        try:
            for packet in packets:
                if packet.stream.type == "video":
                    starts.setdefault(packet.stream.index, packet.pos or 0)
                if packet.stream is self._stream:
                    before, clock = clock, clock if packet.dts is None else packet.dts * self._tick
                    if packet.is_keyframe and before is not None and not 0 < clock - before < 2 * self._step:
                        joins.append((end, packet.pos or end))
                    end = packet.pos or end
                    if packet.is_keyframe:
                        self._before_join = list(held)
                    held.append(packet)
                    while held and (packet.is_keyframe or len(held) > 2) and held[0] is not packet:
                        yield held.popleft()
            if any(a < start < b for a, b in [*joins, (end, math.inf)] for start in starts.values()):
                raise InputError(f"Cannot read {self._address.label}: {_OTHER_STREAM}.")
        except InputError:
            yield from held
            raise
        yield from held

    def _follows(self, frame: av.VideoFrame, last: av.VideoFrame | None, last_dts: int | None) -> bool:
        """Frames are stored out of order, so a cut can remove one that is shown before this."""
        if self._is_avi or last is None or last.pts is None or frame.pts is None:
            return frame.dts is not None  # the decoder let it go in its turn, and not for lack of data
        is_next = (frame.pts - last.pts) * self._tick < 1.5 * self._step
        return is_next or (last_dts is not None and frame.pts <= last_dts)

    def _ends_early(self, seconds: float, longest_frame: float) -> bool:
        """FFmpeg takes a cut for the end. These formats state what they should hold."""
        container, stream = self._container, self._stream
        match container.format.name.partition(",")[0]:
            case "mov" if len(entries := stream.index_entries) and container.size:
                final = entries[len(entries) - 1]
                return bool(final.pos + final.size > container.size)
            case "matroska":  # which may not say how long its last frame lasts
                return bool(
                    seconds + longest_frame + _SLACK_SECONDS < (container.duration or 0) / av.time_base
                )
            case "avi":
                return bool(seconds + _SLACK_SECONDS < stream.frames * stream.time_base)
        return False

    def _packets(self) -> Iterator[Any]:
        """Those of every stream, so that sound alone cannot keep a read waiting."""
        packets = self._container.demux()
        while True:
            try:
                with av.logging.Capture():
                    packet = next(packets, None)
            except av.FFmpegError as error:
                reason = self._reason(error)
                break
            except IndexError:  # PyAV's, for a stream that it did not see when it opened the video
                reason = _OTHER_STREAM
                break
            if packet is None:
                if reason := self._playlist.fault if self._playlist else "":
                    break
                return
            if packet.size:
                yield packet
        raise InputError(f"Cannot read {self._address.label}: {reason}.")

    def _decoded(self, packet: Any) -> list[av.VideoFrame] | None:
        try:
            frames: list[av.VideoFrame] = self._restart_at(packet) + self._decoder.decode(packet)
        except av.FFmpegError:
            return None
        return frames

    def _restart_at(self, packet: Any) -> list[av.VideoFrame]:
        """What the decoder holds back, if another recording starts here. It might drop that, or refer to it."""
        if packet is None or packet.pts is None:
            return []
        before, self._last_pts = self._last_pts, packet.pts
        if not packet.is_keyframe or before is None or packet.pts > before or self._is_avi:
            return []
        frames: list[av.VideoFrame] = self._decoder.decode(None)
        self._decoder.flush_buffers()
        return frames

    def _cpu_decoder(self) -> Any:
        decoder, options = self._stream.codec_context, self._address.options
        allowed = options.get("codec_whitelist")
        if decoder is None or (allowed and decoder.name not in allowed.split(",")):
            raise RefusedError(
                f"{self._address.label} has a codec that is not supported. Convert it to H.264."
            )
        self._check_size(decoder.width, decoder.height)
        decoder.options = {name: options[name] for name in ("max_pixels",) if name in options}
        # Each thread delays the frames by one, which only a file can afford.
        decoder.thread_type = "AUTO"
        decoder.thread_count = 1 if self.is_live else min(max(cv2.getNumThreads(), 1), _MOST_THREADS)
        return decoder

    def _check_size(self, width: int, height: int) -> None:
        if (most := self._address.max_pixels) and width * height > most:
            raise LimitError(
                f"{self._address.label} is {width}x{height}, over the limit of {most:,} pixels. Scale it down."
            )

    def _open(self) -> Any:
        address = self._address
        is_upload = not isinstance(address.target, str)
        is_remote, deadline = address.is_live is not False, time.monotonic() + WAIT_SECONDS
        try:
            with av.logging.Capture():
                return self._connect(WAIT_SECONDS if is_remote else None)
        except (av.FFmpegError, OSError) as error:
            reason = self._reason(error)
            is_unknown = is_upload or isinstance(error, av.InvalidDataError | EOFError)
            is_refused = (
                isinstance(error, _REFUSALS)
                or (isinstance(error, av.HTTPNotFoundError) and address.names_file)
                or (isinstance(error, av.InvalidDataError) and address.is_live is None and not self._playlist)
                or (error.errno == errno.EIO and address.scheme in ("https", "rtsps", "rtmps"))
            )
            # FFmpeg gives a refused certificate no code of its own. A plain URL can redirect to TLS.
            if error.errno == errno.EIO and not self._playlist and address.scheme.startswith(tls.SCHEMES):
                reason = f"the host was not reached, or its certificate was refused. {tls.HOW_TO_TRUST}"
        if is_unknown and not is_remote:
            kinds = "an MP4, MOV, MKV, WebM, AVI or MPEG-TS file" if is_upload else "a video"
            raise InputError(f"{address.label} is not {kinds}, or is truncated and has lost its index.")
        if time.monotonic() >= deadline and not self._playlist:  # RTSP calls this invalid data
            reason, is_refused = f"no answer in {WAIT_SECONDS:g} seconds", False
        is_refused |= "a certificate was refused" in reason
        raise (RefusedError if is_refused else InputError)(f"Cannot open {address.label}: {reason}.")

    def _connect(self, timeout: float | None) -> Any:
        address, options = self._address, self._address.options
        if address.scheme:
            options = options | tls.ffmpeg_options() | {"format_whitelist": _SELF_CONTAINED}

        def open_as(format: str | None) -> Any:
            return av.open(address.target, "r", format, options, metadata_errors="replace", timeout=timeout)

        try:
            return open_as(address.format)
        except av.ArgumentError:  # the format is not in the list
            if not address.scheme.startswith("http"):
                raise
        if str(address.target).lower().endswith((".jpg", ".jpeg")):  # a snapshot, which passes for `image2`
            return open_as("jpeg_pipe")
        self._playlist = Playlist(str(address.target), WAIT_SECONDS)
        return self._playlist.open()

    def _reason(self, error: Any) -> str:
        if self._playlist and self._playlist.fault:
            return self._playlist.fault
        return f"no answer in {WAIT_SECONDS:g} seconds" if isinstance(error, av.ExitError) else error.strerror
