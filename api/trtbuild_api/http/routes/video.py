"""Videos and live frames in, tracked results out."""

import asyncio
import functools
import itertools
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import IO

from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect
from pydantic import Field
from pydantic_core import to_json
from starlette.datastructures import UploadFile
from starlette.types import Receive, Scope, Send

from trtbuild import InputError
from trtbuild.core.errors import LimitError
from trtbuild.core.files import MIB
from trtbuild_api.http import sockets
from trtbuild_api.http.context import BODY_LIMIT, check_query, context_of
from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.http.errors import error_message
from trtbuild_api.http.routes.common import FILE, returns
from trtbuild_api.http.routes.queries import ImageQuery
from trtbuild_api.service.inference.images import ImageFile
from trtbuild_api.service.inference.videos import FrameStream, jpeg_lines
from trtbuild_api.service.problems import OverloadError, StalledError, StoppingError

router = APIRouter(prefix="/v1", tags=["predict"])
_JSON_LINES = "application/x-ndjson"
_HEADERS = {"content-type": _JSON_LINES, "x-accel-buffering": "no"}  # or nginx would hold the lines back
_FORM = {"type": "object", "required": ["video"], "properties": {"video": FILE}}
_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": FILE}, "multipart/form-data": {"schema": _FORM}},
}
_HOW_TO_SEND = "With curl, write --data-binary @clip.mp4, or -F video=@clip.mp4. No URL or path is read."
_TOO_BIG = 1009
_BYTES_FOR_A_PIECE = 64  # or a message in tiny fragments would take far more than was counted


class VideoQuery(ImageQuery, frozen=True):
    track: bool | None = Field(None, description="Give each object an id that it keeps from frame to frame.")


@router.post(
    "/engines/{ref}/video",
    response_class=Response,
    responses=returns(_JSON_LINES),
    openapi_extra={BODY_LIMIT: "max_video_mb", "parameters": VideoQuery.parameters(), "requestBody": _BODY},
)
async def video() -> Response:
    """Run the engine on every frame of a video: a line of JSON for each, and then one with `done` or `error`."""
    return _FrameLines(_results)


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
    return _FrameLines(_images)


_Write = Callable[[bytes, dict[str, str]], Awaitable[None]]
"""Sends a frame's line. The first line's headers are the answer's."""


class _FrameLines(Response):
    """Does the work as it is sent. It begins with the first frame's line, so an earlier error has its own status."""

    def __init__(self, work: Callable[[Request, _Write], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        count = 0

        async def write(line: bytes, headers: dict[str, str]) -> None:
            nonlocal count
            if not count:
                encoded = [(name.encode(), value.encode()) for name, value in (_HEADERS | headers).items()]
                await send({"type": "http.response.start", "status": 200, "headers": encoded})
            count += 1
            await send({"type": "http.response.body", "body": line + b"\n", "more_body": True})

        try:
            await self._work(Request(scope, receive), write)
            last = {"done": True, "frames": count}
        except Exception as error:
            if not count:
                raise
            last = error_message(error)
        await send({"type": "http.response.body", "body": to_json(last) + b"\n"})


async def _results(request: Request, write: _Write) -> None:
    query = VideoQuery.read(request.scope["query_string"])
    service, admission = context_of(request).service, context_of(request).admission
    engine = await service.resolve(request.path_params["ref"], admission=admission)
    async with (
        query.request(service, engine, bool(query.track)) as (wanted, secondary_id),
        service.stream(engine, wanted, admission) as stream,
        _uploaded(request) as file,
        aclosing(stream.predict_video(file)) as results,
    ):
        headers = {"x-engine-id": engine.id} | ({"x-secondary-id": secondary_id} if secondary_id else {})
        with WhileConnected(request):
            async for frame, result in results:
                line = await stream.as_json(result, frame.number, frame.time)
                await write(line, headers | {"x-device": result.device})


async def _images(request: Request, write: _Write) -> None:
    service, admission = context_of(request).service, context_of(request).admission
    async with (
        service.streaming(admission),
        _uploaded(request) as file,
        aclosing(jpeg_lines(file, service.threads, service.settings, admission)) as lines,
    ):
        with WhileConnected(request):
            async for line in lines:
                await write(line, {})


@asynccontextmanager
async def _uploaded(request: Request) -> AsyncIterator[IO[bytes]]:
    """The request's video, in a temporary file."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_files=1, max_fields=1) as form:
            if list(form) != ["video"] or not isinstance(upload := form["video"], UploadFile):
                raise InputError(f"The form must hold only the file `video`. {_HOW_TO_SEND}")
            yield upload.file
        return
    with tempfile.TemporaryFile() as file:
        async for chunk in request.stream():
            await context_of(request).service.threads.run(functools.partial(file.write, chunk), is_long=False)
        if not file.tell():
            raise InputError(f"The request has no video. {_HOW_TO_SEND}")
        file.seek(0)
        yield file


@router.websocket("/engines/{ref}/stream")
async def frames(socket: WebSocket) -> None:
    """Each binary message is an image, and is answered with its result."""
    service, admission = context_of(socket).service, context_of(socket).admission
    await sockets.accept(socket)
    try:
        check_query(socket.scope["query_string"], list(VideoQuery.model_fields))
        query = VideoQuery.read(socket.scope["query_string"])
        engine = await service.resolve(socket.path_params["ref"])
        async with (
            query.request(service, engine, query.track is not False) as (wanted, secondary_id),
            service.stream(engine, wanted, admission) as stream,
        ):
            with suppress(WebSocketDisconnect):
                second = {"secondary_id": secondary_id} if secondary_id else {}
                await socket.send_json({"engine_id": engine.id, "device": service.device} | second)
                await _answer_frames(socket, stream)
    except Exception as error:
        await sockets.end_with(socket, error, _TOO_BIG if isinstance(error, LimitError) else None)


async def _answer_frames(socket: WebSocket, stream: FrameStream) -> None:
    began = None
    for number in itertools.count():
        frame = await _receive_frame(socket, stream, f"Frame {number}")
        began = began or time.monotonic()
        seconds = round(time.monotonic() - began, 4)
        try:
            if isinstance(frame, Exception):
                raise frame
            answer = await stream.as_json(await stream.predict(frame), number, seconds)
        except (InputError, OverloadError) as error:
            answer = to_json(error_message(error) | {"frame": number})
        del frame
        stream.admission.release_memory()
        stream.admission.hold(len(answer), or_refuse=False)
        await socket.send_text(answer.decode())
        del answer
        stream.admission.release_memory()


async def _receive_frame(socket: WebSocket, stream: FrameStream, label: str) -> ImageFile | Exception:
    """The next message, or why it cannot be used. What is raised ends the stream."""
    limits, size, has_more = stream.limits, 0, True
    pieces: list[bytes] | Exception = []
    while has_more:
        try:
            async with asyncio.timeout(limits.max_quiet_seconds):
                message = await socket.receive()
        except TimeoutError:
            limit = limits.describe("max_quiet_seconds")
            raise StalledError(f"No frame came for more seconds than {limit}.") from None
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        if "stopping" in message:
            raise StoppingError
        piece, has_more = message.get("bytes") or message.get("text") or b"", message.get("more_body", False)
        size += len(piece)
        limits.check("max_frame_mb", -(-size // MIB), "The message has at least {} MiB")
        if message.get("text") is not None:
            pieces = InputError(f"{label} is text. Send an image file's bytes: no URL or path is read.")
        elif piece and isinstance(pieces, list):
            try:
                stream.admission.hold(2 * len(piece) + _BYTES_FOR_A_PIECE)  # joining needs it again
                pieces.append(piece)
            except OverloadError as error:  # the rest is read and dropped
                pieces = error.with_traceback(None)
                stream.admission.release_memory()
    return ImageFile(b"".join(pieces), label) if isinstance(pieces, list) else pieces
