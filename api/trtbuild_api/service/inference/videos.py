"""One client's frames through one engine: those of an uploaded video, or live ones."""

import asyncio
import dataclasses
import math
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import IO

from pydantic_core import to_json

from trtbuild import InputError, Result
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import LimitError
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
        frames = VideoSource(Address.of_upload(file, self.limits.max_pixels)).frames(
            self.served.runner_for_video()
        )
        decoder = ThreadPoolExecutor(1, "video")
        running: deque[tuple[Frame, asyncio.Future[Result]]] = deque()
        fault, held = None, 0
        try:
            while True:
                # Until a frame has shown its size, the decoder may be taking the most that is allowed.
                room = nullcontext() if held else self.threads.room_for(self.limits.max_pixels, self.client)
                try:
                    async with room:
                        if not (frame := await self._next_frame(frames, decoder)):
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
            decoder.submit(frames.close)  # after the frame that it may be decoding
            decoder.shutdown(wait=False)

    async def _next_frame(self, frames: Iterator[Frame], decoder: ThreadPoolExecutor) -> Frame | None:
        try:
            with naming_the_limit():
                async with asyncio.timeout(self.limits.max_quiet_seconds):
                    frame = await asyncio.get_running_loop().run_in_executor(decoder, next, frames, None)
        except TimeoutError:
            limit = self.limits.describe("max_quiet_seconds")
            raise LimitError(f"Decoding a frame took more seconds than {limit}.") from None
        if frame:
            self.limits.check("max_video_frames", frame.number + 1, "The video has at least {} frames")
        return frame
