"""The Open Inference Protocol (KServe v2). A model's name is an engine's id or name, and its version the id."""

import asyncio
import functools
import time
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from trtbuild import InputError, __version__
from trtbuild.core.files import MIB
from trtbuild_api.http.context import BODY_LIMIT, Inference, RequestContext, context_of
from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.http.routes.common import FILE, REF, Encoded
from trtbuild_api.http.routes.probes import Store
from trtbuild_api.service import observe
from trtbuild_api.service.inference.oip import (
    ALIGNMENT,
    HEADER_LENGTH,
    NO_BYTES,
    Bytes,
    describe_model,
    encode_response,
    json_length,
    parse_request,
    runtime_of,
)
from trtbuild_api.service.inference.triton import (
    IndexEntry,
    IndexRequest,
    ModelConfig,
    ModelMetadata,
    ServerMetadata,
)
from trtbuild_api.service.schemas import Engine, Health

router = APIRouter(prefix="/v2", tags=["open inference protocol"])
_SMALL_BYTES = 8192  # coding this much takes less than handing it to a thread
_LARGE_BYTES = 12 * _SMALL_BYTES
_HEADER_LENGTH = HEADER_LENGTH.encode()
_BYTES_PER_NUMBER = 48  # up to 24 characters, in pieces and then joined
_CONTENT = {"application/json": {"schema": {"type": "object"}}, "application/octet-stream": {"schema": FILE}}
_INFER: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": _CONTENT}},
    "openapi_extra": {
        BODY_LIMIT: "max_tensor_mb",
        "parameters": [REF],
        "requestBody": {"required": True, "content": _CONTENT},
    },
}


class ModelReady(BaseModel):
    name: str
    ready: bool = True


class Live(Health):
    live: bool = True


class Ready(Health):
    ready: bool = True


@router.post("/models/{ref}/versions/{version}/infer", include_in_schema=False)
@router.post("/models/{ref}/infer", **_INFER)  # the lower one is matched first
async def infer(request: Request) -> Response:
    """Run any engine on tensors, sent as JSON or with the binary tensor extension."""
    context, path = context_of(request), request.path_params
    service = context.service
    engine = await service.resolve(path["ref"], path.get("version", "1"), context.admission)
    if context.headers.get(b"content-encoding", b"identity") != b"identity":
        raise InputError("Compressed requests are not supported. Send the body as it is.")
    if (header := context.headers.get(_HEADER_LENGTH)) is None:
        text, binary = await context.body(), NO_BYTES
        json_length(len(text), None)
    else:
        text, binary = await _read_binary(context, engine, header)
    started = time.perf_counter()
    if len(text) <= _SMALL_BYTES:
        parsed, tensors = parse_request(text, binary, engine.manifest)
    else:
        context.admission.hold(4 * len(text))  # two characters can become eight bytes
        parse = functools.partial(parse_request, text, binary, engine.manifest)
        parsed, tensors = await service.threads.run(parse, is_long=len(text) > MIB)
    observe.DECODE.observe(time.perf_counter() - started)

    with WhileConnected(request):
        outputs, device = await service.infer(engine, tensors, parsed.output_names)

    started, wanted = time.perf_counter(), parsed.wanted(outputs)
    about = describe_model(path["ref"], engine.id, device, runtime_of(engine, device))
    size = binary_size = 0
    for name, is_binary in wanted.items():
        if is_binary:
            binary_size += outputs[name].nbytes
        else:
            size += _BYTES_PER_NUMBER * outputs[name].size
    if size + binary_size > _LARGE_BYTES:
        context.admission.hold(size + binary_size)
    if size <= _LARGE_BYTES:
        text, parts = encode_response(about, parsed.id, wanted, outputs)
    else:
        encode = functools.partial(encode_response, about, parsed.id, wanted, outputs)
        text, parts = await service.threads.run(encode, is_long=size > 4 * MIB)
    observe.ENCODE.observe(time.perf_counter() - started)
    if not parts:
        return Encoded(text)
    headers = [(b"content-type", b"application/octet-stream"), (_HEADER_LENGTH, b"%d" % len(text))]
    return Encoded(text, *parts, headers=headers)


async def _read_binary(context: RequestContext, engine: Engine, header: bytes) -> tuple[bytes, Bytes]:
    """The body's JSON, and its binary tensors. Large ones go from the socket to where the engine reads them."""
    size = int(context.headers.get(b"content-length", 0))
    if size > _LARGE_BYTES and (length := json_length(size, header)) <= _SMALL_BYTES:
        start = -length % ALIGNMENT
        whole = (await context.service.input_buffer(engine, start + size))[start:]
        await context.body_into(whole.data)
        return whole[:length].tobytes(), whole[length:]
    body = await context.body()
    length = json_length(len(body), header)
    return body[:length], np.frombuffer(body, np.uint8)[length:]


@router.get("")
async def server_metadata() -> ServerMetadata:
    return ServerMetadata()


@router.get("/models/{ref}")
@router.get("/models/{ref}/versions/{version}", include_in_schema=False)
async def model_metadata(ref: str, request: Request) -> ModelMetadata:
    return ModelMetadata.of(ref, await _engine(request))


@router.get("/models/{ref}/ready")
@router.get("/models/{ref}/versions/{version}/ready", include_in_schema=False)
async def model_ready(ref: str, request: Request, service: Inference) -> ModelReady:
    """Loads the engine, if it is not loaded."""
    engine = await _engine(request)
    await asyncio.gather(
        service.engines.load(engine.id), request.app.state.followers.ask_all("load", engine.id)
    )
    return ModelReady(name=ref)


@router.get("/models/{ref}/config", response_model_exclude_none=True)
@router.get(
    "/models/{ref}/versions/{version}/config", response_model_exclude_none=True, include_in_schema=False
)
async def model_config(ref: str, request: Request) -> ModelConfig:
    """As Triton gives it."""
    return ModelConfig.of(ref, (await _engine(request)).manifest)


@router.post(
    "/repository/index",
    openapi_extra={
        "requestBody": {"content": {"application/json": {"schema": IndexRequest.model_json_schema()}}}
    },
)
async def repository_index(request: Request, service: Inference) -> list[IndexEntry]:
    """Every name, and the id of each engine that has none. A model is loaded when it is first used."""
    try:  # whatever the content type, which Triton's clients leave out
        asked = IndexRequest.model_validate_json(await request.body() or b"{}")
    except ValidationError:
        raise InputError('The body must be empty, or like {"ready": true}.') from None
    return [entry for entry in await service.index() if entry.state == "READY" or not asked.ready]


@router.get("/health/live", operation_id="v2_live")
async def alive(service: Inference) -> Live:
    return Live(device=service.device, version=__version__)


@router.get("/health/ready", operation_id="v2_ready")
async def ready(service: Inference, store: Store = True) -> Ready:
    """As `/readyz`."""
    await service.check_ready(with_catalog=store)
    return Ready(device=service.device, version=__version__)


async def _engine(request: Request) -> Engine:
    path = request.path_params
    return await context_of(request).service.resolve(path["ref"], path.get("version", "1"))
