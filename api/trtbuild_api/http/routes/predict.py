"""Images in, results out."""

import time

from fastapi import APIRouter, Request, Response
from pydantic import Field
from pydantic_core import to_json

from trtbuild import InputError, Result
from trtbuild.core.tasks import task_for
from trtbuild.runtime.request import raw_tensors_error
from trtbuild_api.http.context import BODY_LIMIT, context_of
from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.http.routes.common import Encoded, returns
from trtbuild_api.http.routes.image_files import IMAGES_BODY, read_images
from trtbuild_api.http.routes.queries import ImageQuery
from trtbuild_api.service import observe
from trtbuild_api.service.inference.images import ImageFile
from trtbuild_api.service.schemas import Prediction

router = APIRouter(prefix="/v1", tags=["predict"])
_TAKES_IMAGES = {BODY_LIMIT: "max_image_mb", "requestBody": IMAGES_BODY}


class PredictQuery(ImageQuery, frozen=True):
    render: bool = Field(False, description="Return the drawn image as a JPEG.")


@router.post(
    "/engines/{ref}/predict",
    response_model=Prediction,
    responses=returns("image/jpeg"),
    openapi_extra=_TAKES_IMAGES | {"parameters": PredictQuery.parameters()},
)
async def predict(request: Request) -> Response:
    """Run the engine on multipart `image` files, on an image sent as the body, or on base64 in JSON."""
    context, query = context_of(request), PredictQuery.read(request.scope["query_string"])
    service, ref = context.service, request.path_params["ref"]
    engine = await service.resolve(ref, admission=context.admission)
    task = task_for(engine.manifest)
    if not task.gives_results(engine.manifest):
        raise raw_tensors_error(engine.manifest, f"/v2/models/{ref}/infer")
    async with query.request(service, engine) as (wanted, secondary_id):
        images = await read_images(context)
        if query.render and len(images) > 1:
            raise InputError(f"render=true returns one image, and the request has {len(images)}.")
        with WhileConnected(request):
            results = await service.predict(engine, images, wanted, context.admission)

    device = ", ".join(sorted({result.device for result in results}))
    if query.render:
        headers = {"X-Engine-Id": engine.id, "X-Device": device}
        if results[0].notes:
            headers["X-Notes"] = " ".join(results[0].notes)
        return await _as_jpeg(request, images[0], results[0], headers)

    def encode() -> bytes:
        started = time.perf_counter()
        about = {"engine_id": engine.id, "device": device, "secondary_id": secondary_id}
        content = to_json(about | {"results": [r.to_dict() for r in results]})
        observe.ENCODE.observe(time.perf_counter() - started)
        return content

    is_quick = not secondary_id and sum(map(len, results)) <= task.quick_rows
    content = encode() if is_quick else await service.threads.run(encode, is_long=len(results) > 1)
    context.admission.hold(len(content), or_refuse=False)
    return Encoded(content)


@router.post(
    "/images/decode", response_class=Response, responses=returns("image/jpeg"), openapi_extra=_TAKES_IMAGES
)
async def decode(request: Request) -> Response:
    """One image as `predict` sees it: an upright JPEG, in whose pixels the boxes are."""
    images = await read_images(context_of(request))
    if len(images) > 1:
        raise InputError(f"This route returns one image, and the request has {len(images)}.")
    return await _as_jpeg(request, images[0])


async def _as_jpeg(
    request: Request, image: ImageFile, drawn: Result | None = None, headers: dict[str, str] | None = None
) -> Response:
    with WhileConnected(request):
        content = await context_of(request).service.render(image, drawn)
    context_of(request).admission.hold(len(content), or_refuse=False)
    return Response(content, media_type="image/jpeg", headers=headers)
