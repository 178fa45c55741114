"""A video's frames as images, for a viewer that must show exactly what the engine saw."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext
from typing import IO

import numpy as np
from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from trtbuild.core.errors import LimitError
from trtbuild.core.images.draw import encode_jpeg
from trtbuild.runtime.batching import Client
from trtbuild.runtime.video.addresses import Address
from trtbuild.runtime.video.sources import VideoSource
from trtbuild_api.http.context import BODY_LIMIT, context_of
from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.http.errors import error_message
from trtbuild_api.http.routes.common import returns
from trtbuild_api.http.routes.video import _BODY, _JSON_LINES, _uploaded
from trtbuild_api.service.inference.admission import Admission
from trtbuild_api.service.inference.images import naming_the_limit
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.settings import Limits

router = APIRouter(prefix="/v1", tags=["predict"])
_LONGEST_SIDE = 1280
_DECODERS_FRAMES = 12
_HEADERS = [(b"content-type", _JSON_LINES.encode()), (b"x-accel-buffering", b"no")]


@router.post(
    "/videos/decode",
    response_class=Response,
    responses=returns(_JSON_LINES),
    openapi_extra={BODY_LIMIT: "max_video_mb", "requestBody": _BODY},
)
async def decode_video() -> Response:
    """A video as `video` sees it: a line of JSON for each frame, and then one with `done` or `error`.

    A frame has its number `frame`, its `time`, and `jpeg`: an upright image in base64, up to 1280 pixels across.
    """
    return _FramesResponse()


class _FramesResponse(Response):
    """It begins with the first frame's line, so an earlier error has its own status."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, count = Request(scope, receive), 0
        service, admission = context_of(request).service, context_of(request).admission
        try:
            async with (
                service.streaming(admission),
                _uploaded(request) as file,
                aclosing(_admitted_lines(file, service, admission)) as lines,
            ):
                with WhileConnected(request):
                    async for line in lines:
                        if not count:
                            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                        count += 1
                        await send({"type": "http.response.body", "body": line, "more_body": True})
            last = {"done": True, "frames": count}
        except Exception as error:
            if not count:
                raise
            last = error_message(error)
        await send({"type": "http.response.body", "body": to_json(last) + b"\n"})


async def _admitted_lines(
    file: IO[bytes], service: InferenceService, admission: Admission
) -> AsyncGenerator[bytes, None]:
    limits, held = service.settings, 0
    lines, decoder = _lines(file, limits), ThreadPoolExecutor(1, "video")
    try:
        while True:
            # Until a frame has shown its size, the decoder may be taking the most that is allowed.
            async with nullcontext() if held else service.threads.room_for(limits.max_pixels, Client()):
                with naming_the_limit():
                    async with asyncio.timeout(limits.max_quiet_seconds):
                        found = await asyncio.get_running_loop().run_in_executor(decoder, next, lines, None)
            if not found:
                return
            line, size = found
            admission.hold(more := max(size * _DECODERS_FRAMES - held, 0))
            held += more
            yield line
    except TimeoutError:
        limit = limits.describe("max_quiet_seconds")
        raise LimitError(f"Decoding a frame took more seconds than {limit}.") from None
    finally:
        decoder.submit(lines.close)  # after the frame that it may be decoding
        decoder.shutdown(wait=False)


def _lines(file: IO[bytes], limits: Limits) -> Generator[tuple[bytes, int], None, None]:
    """Each frame's line, and the bytes of its decoded pixels."""
    source = VideoSource(Address.of_upload(file, limits.max_pixels))
    for frame in source.frames():
        limits.check("max_video_frames", frame.number + 1, "The video has at least {} frames")
        image = Image.fromarray(frame.image)
        sides = (image.width * float(source.pixel_aspect), image.height)
        width, height = (max(round(side * min(_LONGEST_SIDE / max(sides), 1)), 1) for side in sides)
        jpeg = encode_jpeg(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
        line = {"frame": frame.number, "time": frame.time, "jpeg": base64.b64encode(jpeg).decode()}
        yield to_json(line) + b"\n", frame.image.nbytes
