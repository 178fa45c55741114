"""Images in, results out."""

import asyncio
import functools
import time
from collections.abc import Coroutine
from typing import Any, Self
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from trtbuild import InputError, Result
from trtbuild.facade import Client, Manifest, encode_jpeg, read_image, task_for
from trtbuild.facade import Request as ImageRequest
from trtbuild_api.http.context import BODY_LIMIT
from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.http.routes.common import FILE, REF, query_parameters, returns
from trtbuild_api.http.state import engine_for, exchange_of, front_of
from trtbuild_api.service import observe
from trtbuild_api.service.inference.images import (
    Base64Images,
    ImageFile,
    images_in,
    is_bare,
    naming_the_limit,
)
from trtbuild_api.service.schemas import Prediction

router = APIRouter(prefix="/v1", tags=["predict"])
_SMALL_BYTES = 256 * 1024  # taking this much apart takes less than handing it to a thread
_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["image"],
                "properties": {"image": {"type": "array", "items": FILE}},
            }
        },
        "application/octet-stream": {"schema": FILE},
        "application/json": {"schema": Base64Images.model_json_schema()},
    },
}


class PredictQuery(BaseModel, frozen=True):
    """What is left out is as the engine was built."""

    conf: float | None = Field(None, ge=0, le=1, description="Keep what scores above this.")
    iou: float | None = Field(
        None, ge=0, le=1, description="NMS drops a box that overlaps a better one by more."
    )
    max_det: int | None = Field(None, ge=1, description="Most detections in an image.")
    classes: tuple[str, ...] | None = Field(None, description="Names or labels to keep, split by commas.")
    agnostic: bool | None = Field(None, description="Let boxes of different classes suppress each other.")
    size: str | None = Field(None, description="Another input size, for a dynamic engine.")
    tile: str | None = Field(
        None, description="For a large image: also run on tiles of this size, such as 640."
    )
    overlap: float | None = Field(
        None, description="The share of a tile that the next one repeats. Default: 0.2."
    )
    render: bool = Field(False, description="Return the drawn image as a JPEG.")

    @classmethod
    @functools.lru_cache(256)
    def read(cls, query: bytes) -> Self:
        pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
        classes = [value for name, value in pairs if name == "classes"]
        try:
            return cls.model_validate({**dict(pairs), "classes": classes or None})
        except ValidationError as error:
            raise RequestValidationError(
                [f | {"loc": ("query", *f["loc"])} for f in error.errors()]
            ) from None

    def request(self, manifest: Manifest) -> ImageRequest:
        """Each of `classes` is a name, a number, or several of those split by commas."""
        classes = self.classes and dict.fromkeys(
            word
            for x in self.classes
            for word in ([x] if x in manifest.names else map(str.strip, x.split(",")))
        )
        return ImageRequest.of(
            manifest,
            self.size,
            self.tile,
            self.overlap,
            conf=self.conf,
            iou=self.iou,
            max_det=self.max_det,
            classes=classes,
            agnostic=self.agnostic,
        )


@router.post(
    "/engines/{ref}/predict",
    response_model=Prediction,
    responses=returns("image/jpeg"),
    openapi_extra={
        BODY_LIMIT: "max_image_mb",
        "parameters": [REF, *query_parameters(PredictQuery)],
        "requestBody": _BODY,
    },
)
async def predict(request: Request) -> Response:
    """Run the engine on multipart `image` files, on an image sent as the body, or on base64 in JSON."""
    front, query = front_of(request), PredictQuery.read(request.scope["query_string"])
    engine, client = await engine_for(request), Client()
    task = task_for(engine.manifest)
    if not task.gives_results(engine.manifest):
        ref = request.path_params["ref"]
        raise InputError(f"This engine returns raw tensors, not detections. Use /v2/models/{ref}/infer.")
    wanted, tiles = query.request(engine.manifest), list[int]()
    images = await _read_images(request)
    if query.render and len(images) > 1:
        raise InputError(f"render=true returns one image, and the request has {len(images)}.")

    with WhileConnected(request):
        served = await front.engines.acquire(engine.id)
        try:
            results = await _all([served.predict(image, wanted, client, tiles) for image in images])
        finally:
            front.engines.release(served)

    device = ", ".join(sorted({result.device for result in results}))
    if query.render:
        headers = {"X-Engine-Id": engine.id, "X-Device": device}
        if results[0].notes:
            headers["X-Notes"] = " ".join(results[0].notes)
        return await _as_jpeg(request, images[0], results[0], headers)
    encode = functools.partial(_encode, engine.id, device, results)
    is_quick = sum(map(len, results)) <= task.quick_rows
    content = encode() if is_quick else await front.threads.run(encode, is_long=len(results) > 1)
    exchange_of(request).hold(len(content), or_refuse=False)
    return Response(content, media_type="application/json")


@router.post(
    "/images/decode",
    response_class=Response,
    responses=returns("image/jpeg"),
    openapi_extra={BODY_LIMIT: "max_image_mb", "requestBody": _BODY},
)
async def decode(request: Request) -> Response:
    """One image as `predict` sees it: an upright JPEG, in whose pixels the boxes are."""
    images = await _read_images(request)
    if len(images) > 1:
        raise InputError(f"This route returns one image, and the request has {len(images)}.")
    return await _as_jpeg(request, images[0])


async def _read_images(request: Request) -> list[ImageFile]:
    front, exchange = front_of(request), exchange_of(request)
    body, content_type = await exchange.body(), exchange.headers.get(b"content-type", b"")
    if len(body) <= _SMALL_BYTES or is_bare(body, content_type):
        return images_in(body, content_type, front.settings)
    exchange.hold(2 * len(body))
    read = functools.partial(images_in, body, content_type, front.settings)
    return await front.threads.run(read, is_long=len(body) > 16 * _SMALL_BYTES)


def _encode(engine_id: str, device: str, results: list[Result]) -> bytes:
    started = time.perf_counter()
    content = to_json({"engine_id": engine_id, "device": device, "results": [r.to_dict() for r in results]})
    observe.ENCODE.observe(time.perf_counter() - started)
    return content


async def _as_jpeg(
    request: Request, image: ImageFile, drawn: Result | None = None, headers: dict[str, str] | None = None
) -> Response:
    front = front_of(request)

    def encode() -> bytes:
        with observe.ENCODE.time(), naming_the_limit():
            pixels = read_image(*image, front.settings.max_pixels)
            return encode_jpeg(pixels if drawn is None else drawn.draw(pixels))

    with WhileConnected(request):
        async with front.threads.room_for_file(image, Client()):
            content = await front.threads.run(encode)
    exchange_of(request).hold(len(content), or_refuse=False)
    return Response(content, media_type="image/jpeg", headers=headers)


async def _all(predictions: list[Coroutine[Any, Any, Result]]) -> list[Result]:
    """The first failure drops the rest."""
    if len(predictions) == 1:
        return [await predictions[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(prediction) for prediction in predictions]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
