"""Pictures in, results out."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import UploadFile

from trtbuild import InputError, Result
from trtbuild.facade import Manifest, decode_image, encode_jpeg, labels_of, task_for
from trtbuild_api import observe
from trtbuild_api.routes.common import FILE, returns
from trtbuild_api.schemas import Prediction
from trtbuild_api.service import service_of
from trtbuild_api.serving.clients import WhileConnected
from trtbuild_api.settings import Limits

router = APIRouter(prefix="/v1/engines", tags=["predict"])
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
    },
}
_HOW_TO_SEND = "With curl, write -F image=@photo.jpg, or --data-binary @photo.jpg."


async def _read_images(request: Request, limits: Limits) -> list[tuple[bytes, str]]:
    """Each image's bytes, and what to call it in an error."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return [(await request.body(), "The request body")]
    images: list[tuple[bytes, str]] = []
    async with request.form(max_files=limits.max_images + 1000) as form:
        limits.check("max_images", len(form.multi_items()), "The request has {} images")
        for field, value in form.multi_items():
            if field != "image":
                raise InputError(
                    f"{field[:80]!r} is not a field here: images go in `image`, and settings in the query."
                )
            if not isinstance(value, UploadFile):
                raise InputError(f"image must be an uploaded file, not text. {_HOW_TO_SEND}")
            images.append((await value.read(), f"Image {len(images)} ({(value.filename or '')[:80]})"))
    if not images:
        raise InputError(f"The request has no image. {_HOW_TO_SEND}")
    return images


def _labels(classes: list[str], manifest: Manifest) -> list[int]:
    """Each value is a class name, a number, or several of those split by commas. A name wins over a number."""
    names = manifest.names
    words = [word for x in classes for word in ([x] if x in names else map(str.strip, x.split(",")))]
    try:
        return labels_of(dict.fromkeys(words), names)
    except InputError as error:
        raise InputError(f"classes: {error}") from None


@router.post(
    "/{ref}/predict",
    response_model=Prediction,
    responses=returns("image/jpeg"),
    openapi_extra={"requestBody": _BODY},
)
async def predict(
    ref: str,
    request: Request,
    conf: Annotated[float | None, Query(ge=0, le=1, description="Raises the engine's own threshold.")] = None,
    classes: Annotated[
        list[str] | None, Query(description="Names or labels to keep, split by commas.")
    ] = None,
    size: Annotated[str | None, Query(description="Another input size, for a dynamic engine.")] = None,
    render: Annotated[bool, Query(description="Return the drawn picture as a JPEG.")] = False,
) -> Response:
    """Run the engine on multipart `image` files, or on an image sent as the body."""
    service = service_of(request)
    engine = await service.engines.resolve(ref)
    if stray := request.query_params.keys() - {"conf", "classes", "size", "render"}:
        raise InputError(
            f"{min(stray)[:80]!r} is not a query parameter. They are conf, classes, size and render."
        )
    task = task_for(engine.manifest)
    if not task.gives_results(engine.manifest):
        raise InputError(f"This engine returns raw tensors, not detections. Use /v2/models/{ref}/infer.")
    if task.has_boxes and conf is not None and conf < (built := engine.manifest.options.conf):
        raise InputError(
            f"conf={conf} is below {built}, which is built into this engine. Build it with conf={conf}."
        )
    labels = _labels(classes, engine.manifest) if classes else None
    images = await _read_images(request, service.settings)
    if render and len(images) > 1:
        raise InputError(f"render=true returns one picture, and the request has {len(images)}.")

    with WhileConnected(request):
        served = await service.engines.acquire(engine.id)
        try:
            recipe = served.recipe(size)
            found = await _all([served.predict(*image, recipe) for image in images])
        finally:
            service.engines.release(served)

    def encode() -> Response:
        started = time.perf_counter()
        results = [result.filter(conf=conf, labels=labels) for result in found]
        device = ", ".join(sorted({result.device for result in results}))
        if render:
            drawn = results[0].draw(decode_image(*images[0], service.settings.max_pixels))
            headers = {"X-Engine-Id": engine.id, "X-Device": device}
            if results[0].notes:
                headers["X-Notes"] = " ".join(results[0].notes)
            response = Response(encode_jpeg(drawn), media_type="image/jpeg", headers=headers)
        else:
            response = JSONResponse(
                {"engine_id": engine.id, "device": device, "results": [r.to_dict() for r in results]}
            )
        observe.ENCODE.observe(time.perf_counter() - started)
        return response

    quick = not render and sum(map(len, found)) <= task.quick_rows
    return encode() if quick else await service.engines.off_loop(encode)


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
