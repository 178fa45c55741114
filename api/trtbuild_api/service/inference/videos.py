"""One client's frames, of an uploaded video or live: through one engine, or back as images."""

import asyncio
import base64
import dataclasses
import functools
import math
from collections import deque
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import IO

import numpy as np
import PIL.Image
from pydantic_core import to_json

from trtbuild import InputError, Result
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import LimitError
from trtbuild.core.images.draw import encode_jpeg
from trtbuild.core.images.image import HostImage, Image
from trtbuild.core.tasks import gives_maps, task_for
from trtbuild.runtime.batching import Client
from trtbuild.runtime.request import Request
from trtbuild.runtime.tracking import Tracker
from trtbuild.runtime.video.addresses import Address
from trtbuild.runtime.video.sources import Frame, VideoSource
from trtbuild_api.service.inference.admission import Admission
from trtbuild_api.service.inference.images import ImageFile, naming_the_limit
from trtbuild_api.service.inference.served import ORDINARY_PIXELS, Served
from trtbuild_api.service.inference.threads import ThreadPools
from trtbuild_api.service.settings import Limits

MAP_BYTES_PER_PIXEL = 4
_MOST_PIXELS_AHEAD = 8 * ORDINARY_PIXELS
_LONGEST_JPEG_SIDE = 1280
_DECODERS_FRAMES = 12  # about what a decoder keeps, in RGB frames


@dataclasses.dataclass
class FrameStream:
    """Made by `InferenceService.stream`."""

    served: Served
    threads: ThreadPools
    limits: Limits
    admission: Admission
    manifest: Manifest
    request: Request
    tracker: Tracker | None
    client: Client = dataclasses.field(default_factory=Client)

    async def predict(self, image: ImageFile) -> Result:
        if gives_maps(self.manifest):  # a small file can have a huge map
            pixels = math.prod(await self.threads.run(image.sides, is_long=False))
            self.admission.hold(MAP_BYTES_PER_PIXEL * pixels if pixels <= self.limits.max_pixels else 0)
        return await self.served.predict(image, self.request, self.client)

    async def as_json(self, result: Result, number: int, seconds: float | None) -> bytes:
        """A frame's answer, with its objects tracked. Call it in the frames' order."""

        def encode() -> bytes:
            timed = dataclasses.replace(result, frame=number, time=seconds, dropped=0)
            return to_json((self.tracker.update(timed) if self.tracker else timed).to_dict())

        is_quick = not result.secondary and len(result) <= task_for(self.manifest).quick_rows
        return encode() if is_quick else await self.threads.run(encode, is_long=False)

    async def predict_video(self, file: IO[bytes]) -> AsyncGenerator[tuple[Frame, Result], None]:
        """Each frame with its result, in order. A fault in the video is raised after the frames before it."""
        source = VideoSource(Address.of_upload(file, self.limits.max_pixels))
        frames = _decoded(
            source.frames(self.served.runner_for_video()), self.threads, self.limits, self.client
        )
        running: deque[tuple[Frame, asyncio.Future[Result]]] = deque()
        fault, held = None, 0
        try:
            while True:
                try:
                    if not (frame := await anext(frames, None)):
                        break
                except InputError as error:
                    fault = error
                    break
                image = frame.image if isinstance(frame.image, Image) else HostImage(frame.image)
                size = 3 * image.height * image.width
                ahead = max(min(2 * self.manifest.options.max_batch, 3 * _MOST_PIXELS_AHEAD // size), 1)
                maps = MAP_BYTES_PER_PIXEL * image.height * image.width * ahead * gives_maps(self.manifest)
                if (needed := size * (ahead + _DECODERS_FRAMES) + maps) > held:
                    self.admission.hold(needed - held)
                    held = needed
                predicting = self.served.predict(image, self.request, self.client)
                running.append((frame, asyncio.ensure_future(predicting)))
                while running and (len(running) >= ahead or running[0][1].done()):
                    yield running[0][0], await running.popleft()[1]
            while running:
                yield running[0][0], await running.popleft()[1]
            if fault:
                raise fault
        finally:
            for _, task in running:
                task.cancel()
            await frames.aclose()


async def jpeg_lines(
    file: IO[bytes], threads: ThreadPools, limits: Limits, admission: Admission
) -> AsyncGenerator[bytes, None]:
    """A line of JSON for each frame, with its image at the shape that a player gives it."""
    source, held = VideoSource(Address.of_upload(file, limits.max_pixels)), 0

    def encode(frame: Frame) -> bytes:
        image = PIL.Image.fromarray(frame.image)
        sides = (image.width * float(source.pixel_aspect), image.height)
        width, height = (max(round(side * min(_LONGEST_JPEG_SIDE / max(sides), 1)), 1) for side in sides)
        jpeg = encode_jpeg(np.asarray(image.resize((width, height), PIL.Image.Resampling.BILINEAR)))
        return to_json({"frame": frame.number, "time": frame.time, "jpeg": base64.b64encode(jpeg).decode()})

    async with aclosing(_decoded(source.frames(), threads, limits, Client())) as frames:
        async for frame in frames:
            if (needed := frame.image.nbytes * _DECODERS_FRAMES) > held:
                admission.hold(needed - held)
                held = needed
            yield await threads.run(functools.partial(encode, frame))


async def _decoded(
    frames: Generator[Frame, None, None], threads: ThreadPools, limits: Limits, client: Client
) -> AsyncGenerator[Frame, None]:
    """`frames`, from a thread of their own and within the limits."""
    decoder = ThreadPoolExecutor(1, "video")

    async def next_frame() -> Frame | None:
        try:
            with naming_the_limit():
                async with asyncio.timeout(limits.max_quiet_seconds):
                    return await asyncio.get_running_loop().run_in_executor(decoder, next, frames, None)
        except TimeoutError:
            limit = limits.describe("max_quiet_seconds")
            raise LimitError(f"Decoding a frame took more seconds than {limit}.") from None

    try:
        # Until a frame has shown its size, the decoder may be taking the most that is allowed.
        async with threads.room_for(limits.max_pixels, client):
            frame = await next_frame()
        while frame:
            limits.check("max_video_frames", frame.number + 1, "The video has at least {} frames")
            yield frame
            frame = await next_frame()
    finally:
        decoder.submit(frames.close)  # after the frame that it may be decoding
        decoder.shutdown(wait=False)
