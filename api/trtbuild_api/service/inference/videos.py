"""An uploaded video: kept in a temporary file, and decoded ahead of the engine."""

import asyncio
import functools
import tempfile
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import IO, Any

from starlette.datastructures import UploadFile
from starlette.requests import Request

from trtbuild import InputError, Result
from trtbuild.facade import Address, Frame, LimitError, VideoSource
from trtbuild_api.http.state import exchange_of, front_of
from trtbuild_api.service.inference.images import naming_the_limit
from trtbuild_api.service.inference.served import ORDINARY_PIXELS

_HOW_TO_SEND = "With curl, write --data-binary @clip.mp4, or -F video=@clip.mp4. No URL or path is read."
_MOST_PIXELS_AHEAD = 8 * ORDINARY_PIXELS
_DECODERS_FRAMES = 12  # about what a decoder keeps, in RGB frames


@asynccontextmanager
async def uploaded_video(request: Request) -> AsyncIterator[IO[bytes]]:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_files=1, max_fields=1) as form:
            if list(form) != ["video"] or not isinstance(upload := form["video"], UploadFile):
                raise InputError(f"The form must hold only the file `video`. {_HOW_TO_SEND}")
            yield upload.file
        return
    with tempfile.TemporaryFile() as file:
        async for chunk in request.stream():
            await front_of(request).threads.run(functools.partial(file.write, chunk), is_long=False)
        if not file.tell():
            raise InputError(f"The request has no video. {_HOW_TO_SEND}")
        file.seek(0)
        yield file


async def frame_results(
    request: Request, file: IO[bytes], predict: Callable[[Any], Awaitable[Result]], max_batch: int
) -> AsyncGenerator[tuple[Frame, Result], None]:
    """In order. A fault in the video is raised after the results of the frames before it."""
    settings, loop = front_of(request).settings, asyncio.get_running_loop()
    frames = VideoSource(Address.of_upload(file, settings.max_pixels)).frames()
    decoder = ThreadPoolExecutor(1, "video")
    running: deque[tuple[Frame, asyncio.Future[Result]]] = deque()
    fault, held = None, 0

    async def next_frame() -> Frame | None:
        try:
            with naming_the_limit():
                async with asyncio.timeout(settings.max_quiet_seconds):
                    frame = await loop.run_in_executor(decoder, next, frames, None)
        except TimeoutError:
            limit = settings.describe("max_quiet_seconds")
            raise LimitError(f"Decoding a frame took more seconds than {limit}.") from None
        if frame:
            settings.check("max_video_frames", frame.number + 1, "The video has at least {} frames")
        return frame

    try:
        while True:
            try:
                if not (frame := await next_frame()):
                    break
            except InputError as error:
                fault = error
                break
            ahead = max(min(2 * max_batch, 3 * _MOST_PIXELS_AHEAD // frame.image.nbytes), 1)
            if (needed := frame.image.nbytes * (ahead + _DECODERS_FRAMES)) > held:
                exchange_of(request).hold(needed - held)
                held = needed
            running.append((frame, asyncio.ensure_future(predict(frame.image))))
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
