"""Videos and live frames in, tracked results out."""

import asyncio
import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import Any

from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect
from pydantic import Field
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from trtbuild import InputError, Result
from trtbuild.facade import MIB, Client, HostImage, LimitError, Tracker, task_for
from trtbuild_api.http import sockets
from trtbuild_api.http.context import BODY_LIMIT, check_query, context_of
from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.http.errors import error_message
from trtbuild_api.http.routes.common import FILE, REF, query_parameters, returns
from trtbuild_api.http.routes.predict import PredictQuery
from trtbuild_api.http.state import engine_for, front_of
from trtbuild_api.service.inference.images import ImageFile
from trtbuild_api.service.inference.served import Served
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.inference.videos import frame_results, uploaded_video
from trtbuild_api.service.problems import OverloadError
from trtbuild_api.service.schemas import Engine

router = APIRouter(prefix="/v1", tags=["predict"])
_JSON_LINES = "application/x-ndjson"
_QUERIES = ("track", "conf", "iou", "max_det", "classes", "agnostic", "size", "tile", "overlap")
_FORM = {"type": "object", "required": ["video"], "properties": {"video": FILE}}
_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": FILE}, "multipart/form-data": {"schema": _FORM}},
}
_TOO_BIG = 1009
_open_streams: Counter[InferenceService] = Counter()


class VideoQuery(PredictQuery, frozen=True):
    track: bool | None = Field(None, description="Give each object an id that it keeps from frame to frame.")


class _Stream:
    """One client's frames through one engine."""

    def __init__(
        self, front: InferenceService, engine: Engine, served: Served, query: VideoQuery, track: bool
    ) -> None:
        self._front, self._served, self._client = front, served, Client()
        self._wanted = query.request(engine.manifest)
        self._tracker = Tracker(engine.manifest) if track else None
        self._quick_rows = task_for(engine.manifest).quick_rows

    async def predict_file(self, content: bytes, number: int) -> Result:
        return await self._served.predict(ImageFile(content, f"Frame {number}"), self._wanted, self._client)

    async def predict_pixels(self, pixels: Any) -> Result:
        return await self._served.predict(HostImage(pixels), self._wanted, self._client)

    async def encoded(self, result: Result, number: int, seconds: float | None) -> bytes:
        def encode() -> bytes:
            timed = dataclasses.replace(result, frame=number, time=seconds, dropped=0)
            return to_json((self._tracker.update(timed) if self._tracker else timed).to_dict())

        is_quick = len(result) <= self._quick_rows
        return encode() if is_quick else await self._front.threads.run(encode, is_long=False)


@asynccontextmanager
async def _stream(
    front: InferenceService, engine: Engine, query: VideoQuery, track: bool
) -> AsyncIterator[_Stream]:
    if _open_streams[front] >= front.settings.max_streams:
        raise OverloadError(f"The streams in progress have reached {front.settings.describe('max_streams')}.")
    _open_streams[front] += 1
    try:
        served = await front.engines.acquire(engine.id)
        try:
            yield _Stream(front, engine, served, query, track)
        finally:
            front.engines.release(served)
    finally:
        _open_streams[front] -= 1


class _Lines(Response):
    """It does the work as it is sent, so that nothing is left open if it never is."""

    def __init__(self, request: Request, engine: Engine, query: VideoQuery) -> None:
        super().__init__()
        self._request, self._engine, self._query = request, engine, query

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, engine, count = self._request, self._engine, 0
        try:
            async with AsyncExitStack() as stack:
                opening = _stream(front_of(request), engine, self._query, bool(self._query.track))
                stream = await stack.enter_async_context(opening)
                file = await stack.enter_async_context(uploaded_video(request))
                results = frame_results(
                    request, file, stream.predict_pixels, engine.manifest.options.max_batch
                )
                await stack.enter_async_context(aclosing(results))
                with WhileConnected(request):
                    async for frame, result in results:
                        line = await stream.encoded(result, frame.number, frame.time)
                        if not count:
                            await self._begin(send, result.device)
                        count += 1
                        await send({"type": "http.response.body", "body": line + b"\n", "more_body": True})
            last = {"done": True, "frames": count}
        except Exception as error:
            if not count:
                raise
            last = {} if isinstance(error, ClientDisconnect) else error_message(error)
        await send({"type": "http.response.body", "body": to_json(last) + b"\n"})

    async def _begin(self, send: Send, device: str) -> None:
        headers = {"content-type": _JSON_LINES, "x-engine-id": self._engine.id, "x-device": device}
        headers |= {"x-accel-buffering": "no"}  # or nginx would hold the lines back
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})


@router.post(
    "/engines/{ref}/video",
    response_class=Response,
    responses=returns(_JSON_LINES),
    openapi_extra={
        BODY_LIMIT: "max_video_mb",
        "parameters": [REF, *(x for x in query_parameters(VideoQuery) if x["name"] in _QUERIES)],
        "requestBody": _BODY,
    },
)
async def video(request: Request) -> Response:
    """Run the engine on every frame of a video: a line of JSON for each, and then one with `done` or `error`."""
    query = VideoQuery.read(request.scope["query_string"])
    return _Lines(request, await engine_for(request), query)


@router.websocket("/engines/{ref}/stream")
async def frames(socket: WebSocket) -> None:
    """Each binary message is an image, and is answered with its result."""
    front = context_of(socket).service
    await sockets.accept(socket)
    try:
        check_query(socket.scope["query_string"], _QUERIES)
        query = VideoQuery.read(socket.scope["query_string"])
        engine = await front.engines.resolve(socket.path_params["ref"])
        async with _stream(front, engine, query, query.track is not False) as stream:
            with suppress(WebSocketDisconnect):
                await socket.send_json({"engine_id": engine.id, "device": front.device})
                await _answer_frames(socket, front, stream)
    except Exception as error:
        await sockets.end_with(socket, error, _TOO_BIG if isinstance(error, LimitError) else None)


async def _answer_frames(socket: WebSocket, front: InferenceService, stream: _Stream) -> None:
    settings, began, answer = front.settings, None, None
    for number in itertools.count():
        try:
            async with asyncio.timeout(settings.max_quiet_seconds):
                if answer:
                    await socket.send_text(answer.decode())
                message = await socket.receive()
        except TimeoutError:
            limit = settings.describe("max_quiet_seconds")
            raise HTTPException(
                408, f"No frame came, or no answer was read, for more seconds than {limit}."
            ) from None
        if message["type"] == "websocket.disconnect":
            return
        began = began or time.monotonic()
        seconds, content = round(time.monotonic() - began, 4), message.get("bytes")
        settings.check("max_frame_mb", -(-len(content or b"") // MIB), "The message has {} MiB")
        try:
            if content is None:
                raise InputError(
                    f"Frame {number} is text. Send an image file's bytes: no URL or path is read."
                )
            answer = await stream.encoded(await stream.predict_file(content, number), number, seconds)
        except InputError as error:
            answer = to_json(error_message(error) | {"frame": number})
