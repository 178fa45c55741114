"""`inference.GRPCInferenceService`: each method, and what every call passes through."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote_from_bytes

import numpy as np
from google.protobuf.json_format import ParseDict

from trtbuild import TrtbuildError
from trtbuild.core.errors import LimitError
from trtbuild.core.files import MIB
from trtbuild_api.grpc.call import Call, CompressedError, Headers
from trtbuild_api.grpc.messages import MESSAGES
from trtbuild_api.grpc.tensors import InferMessage, encode_response, name_and_raw_offset, parse
from trtbuild_api.service import observe
from trtbuild_api.service.access import INFER
from trtbuild_api.service.inference.admission import Admission
from trtbuild_api.service.inference.oip import ALIGNMENT, Bytes, runtime_of
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.inference.triton import ModelConfig, ModelMetadata, ServerMetadata
from trtbuild_api.service.problems import Problem, problem_for
from trtbuild_api.service.schemas import Engine

_PATH = "/inference.GRPCInferenceService/"
_INFER = "ModelInfer"
_SMALL_BYTES, _LARGE_BYTES = 4096, 1 << 16
_MOST_MESSAGE_BYTES = 2047 * MIB  # protobuf's own limit is 2 GiB
_MOST_DETAIL_BYTES = 2000  # escaped, it must fit in the 8 KiB of metadata that clients take
_INTERNAL = 13
# gRPC's code for each of HTTP's statuses. A full queue is UNAVAILABLE, which clients know to try again.
_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 408: 4, 409: 9, 413: 8, 422: 3, 429: 14, 501: 12, 503: 14, 507: 8}
Parts = Sequence[bytes | memoryview]


async def answer(service: InferenceService, call: Call) -> None:
    """Its id, the check of its key, its errors, the metrics and the log, as for an HTTP request."""
    started, admission, problem = time.perf_counter(), service.admit(), None
    path = call.headers.get(b":path", b"").decode("latin-1")
    name = _NAMES.get(path)
    call.answer_headers.append((b"x-request-id", observe.name_request(call.headers.get(b"x-request-id"))))
    try:
        if service.keys.are_required and name not in ("ServerLive", "ServerReady"):
            service.keys.check(call.headers.get(b"authorization", b""), INFER)
        if name is None:
            problem = Problem.of(501, f"There is no such method. There are {', '.join(_NAMES.values())}.")
        elif name == _INFER:
            await call.send(await _infer(service, call, admission))
        else:
            await call.send(await _describe(service, call, admission, _METHODS[name]))
    except asyncio.CancelledError:
        problem = (
            Problem.of(408, "The client left.") if call.is_over else Problem.of(503, "The server stopped.")
        )
    except CompressedError as error:
        problem = Problem.of(501, str(error))
    except Exception as error:
        problem = problem_for(error)
    seconds, status = time.perf_counter() - started, problem.status if problem else 200
    service.finish(admission, status, seconds)
    observe.REQUESTS.labels("GRPC", path if name else "none", status).observe(seconds)
    if service.settings.access_log:
        observe.log_request("GRPC", path, status, seconds)
    call.end(_trailers(problem))


def _trailers(problem: Problem | None) -> Headers:
    if problem is None:
        return [(b"grpc-status", b"0")]
    detail = quote_from_bytes(problem.detail.encode()[:_MOST_DETAIL_BYTES].decode(errors="ignore").encode())
    trailers = [
        (b"grpc-status", b"%d" % _CODES.get(problem.status, _INTERNAL)),
        (b"grpc-message", detail.encode()),
    ]
    if problem.retry_seconds:
        trailers.append((b"grpc-retry-pushback-ms", b"%d" % (1000 * problem.retry_seconds)))
    return trailers


async def _infer(service: InferenceService, call: Call, admission: Admission) -> Parts:
    admission.enter_queue()
    buffer = await _room_for(service, call, admission)
    await call.read_into(buffer.data)
    started, message = time.perf_counter(), InferMessage(buffer)
    engine = await service.resolve(message.name, message.version or "1", admission)
    admission.hold(size := message.bytes_to_decode())
    if size <= _LARGE_BYTES:
        tensors = message.tensors(engine.manifest)
    else:
        decode = functools.partial(message.tensors, engine.manifest)
        tensors = await service.threads.run(decode, is_long=size > MIB)
    observe.DECODE.observe(time.perf_counter() - started)

    outputs, device = await service.infer(engine, tensors, names := message.request.output_names)

    started, outputs = time.perf_counter(), {name: outputs[name] for name in names or outputs}
    if (size := sum(y.nbytes for y in outputs.values())) > _LARGE_BYTES:
        admission.hold(size)
    if size > _MOST_MESSAGE_BYTES:
        raise LimitError("The outputs are over protobuf's limit of 2 GiB. Ask for fewer, or use HTTP.")
    parameters = {"device": {"string_param": device}, "runtime": {"string_param": runtime_of(engine, device)}}
    about = {
        "model_name": message.name,
        "model_version": engine.id,
        "id": message.id,
        "parameters": parameters,
    }
    parts = encode_response(about, outputs)
    observe.ENCODE.observe(time.perf_counter() - started)
    return parts


async def _room_for(service: InferenceService, call: Call, admission: Admission) -> Bytes:
    """Where to receive an inference request. Large raw tensors go where the engine reads them."""
    size = await call.message_size()
    service.settings.check("max_tensor_mb", -(-size // MIB), "The message has {} MiB")
    if size > _MOST_MESSAGE_BYTES:
        raise LimitError("The message is over protobuf's limit of 2 GiB. Use HTTP.")
    admission.hold(size)
    if size > _LARGE_BYTES and (found := name_and_raw_offset(await call.peek(_SMALL_BYTES))):
        name, start = found[0], -found[1] % ALIGNMENT
        return (await service.input_buffer(await service.resolve(name), start + size))[start:]
    return np.empty(size, np.uint8)


class _Method(NamedTuple):
    request: str
    response: str
    run: Callable[[InferenceService, Any], Awaitable[dict[str, Any]]]


async def _describe(service: InferenceService, call: Call, admission: Admission, method: _Method) -> Parts:
    if (size := await call.message_size()) > _SMALL_BYTES:
        raise LimitError(f"The message has {size:,} bytes, over this method's limit of {_SMALL_BYTES:,}.")
    admission.hold(size)
    await call.read_into(memoryview(message := bytearray(size)))
    fields = await method.run(service, parse(method.request, bytes(message)))
    response = ParseDict(fields, MESSAGES[method.response]()).SerializeToString()
    if len(response) > _SMALL_BYTES:
        admission.hold(len(response))
    return [response]


async def _engine(service: InferenceService, asked: Any) -> Engine:
    return await service.resolve(asked.name, asked.version or "1")


async def _live(service: InferenceService, _: Any) -> dict[str, Any]:
    return {"live": True}


async def _ready(service: InferenceService, _: Any) -> dict[str, Any]:
    try:
        await service.check_ready()
    except TrtbuildError:
        return {"ready": False}
    return {"ready": True}


async def _model_ready(service: InferenceService, asked: Any) -> dict[str, Any]:
    """Loads the engine in this process, which is the one that the client's channel reaches."""
    try:
        await service.engines.load((await _engine(service, asked)).id)
    except TrtbuildError:
        return {"ready": False}
    return {"ready": True}


async def _server_metadata(service: InferenceService, _: Any) -> dict[str, Any]:
    return ServerMetadata().model_dump()


async def _model_metadata(service: InferenceService, asked: Any) -> dict[str, Any]:
    return ModelMetadata.of(asked.name, await _engine(service, asked)).model_dump()


async def _model_config(service: InferenceService, asked: Any) -> dict[str, Any]:
    config = ModelConfig.of(asked.name, (await _engine(service, asked)).manifest)
    return {"config": config.model_dump(exclude_none=True)}


async def _index(service: InferenceService, asked: Any) -> dict[str, Any]:
    return {
        "models": [x.model_dump() for x in await service.index() if x.state == "READY" or not asked.ready]
    }


_METHODS = {
    "ServerLive": _Method("Empty", "Live", _live),
    "ServerReady": _Method("Empty", "Ready", _ready),
    "ServerMetadata": _Method("Empty", "ServerMetadata", _server_metadata),
    "ModelReady": _Method("ModelRequest", "Ready", _model_ready),
    "ModelMetadata": _Method("ModelRequest", "ModelMetadata", _model_metadata),
    "ModelConfig": _Method("ModelRequest", "ConfigResponse", _model_config),
    "RepositoryIndex": _Method("IndexRequest", "Index", _index),
}
_NAMES = {_PATH + name: name for name in (_INFER, *_METHODS)}
