"""The Open Inference Protocol's tensors, as JSON or with Triton's binary extension."""

import functools
import math
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from trtbuild import InputError
from trtbuild.core.bundle.manifest import Manifest, TensorInfo
from trtbuild.core.bundle.tensors import DATATYPES
from trtbuild.core.errors import LimitError
from trtbuild.core.files import MIB
from trtbuild_api.service.inference import arrays
from trtbuild_api.service.schemas import Engine

HEADER_LENGTH = "inference-header-content-length"
MOST_JSON_BYTES = 64 * MIB
MOST_OUTLINE_BYTES, _MOST_REMEMBERED_BYTES = 256 * 1024, 2048
ALIGNMENT = 64
_FIRST_MARK = secrets.randbits(48)  # so that no number in a request is taken for an array that was cut out
_BY_DTYPE = {np.dtype(name): datatype for name, datatype in DATATYPES.items()}
_DTYPES = {name: np.dtype(name) for name in DATATYPES}
ITEM_BYTES = {datatype: dtype.itemsize for dtype, datatype in _BY_DTYPE.items()}
Tensors = dict[str, NDArray[Any]]
Bytes = NDArray[np.uint8]
NO_BYTES = np.empty(0, np.uint8)


class TensorParameters(BaseModel):
    binary_data_size: int | None = Field(None, ge=0)
    binary_data: bool | None = None
    classification: Literal[0] = 0
    shared_memory_region: None = None


class RequestParameters(BaseModel):
    binary_data_output: bool = False


class RequestInput(BaseModel):
    name: str
    shape: list[Annotated[int, Field(ge=0)]] = Field(max_length=8, fail_fast=True)
    datatype: str
    data: Any = None
    parameters: TensorParameters | None = None


class RequestOutput(BaseModel):
    name: str
    parameters: TensorParameters | None = None


class InferRequest(BaseModel):
    id: str | None = None
    inputs: list[RequestInput] = Field(fail_fast=True)
    outputs: list[RequestOutput] | None = Field(None, fail_fast=True)
    parameters: RequestParameters | None = None

    @functools.cached_property
    def output_names(self) -> list[str]:
        return [y.name for y in self.outputs or ()]

    def wanted(self, outputs: Tensors) -> dict[str, bool]:
        """The outputs to send, and whether each is to be binary."""
        default = bool(self.parameters and self.parameters.binary_data_output)
        if not self.outputs:
            return dict.fromkeys(outputs, default)
        choices = {y.name: y.parameters.binary_data if y.parameters else None for y in self.outputs}
        return {name: default if choice is None else choice for name, choice in choices.items()}


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]

    @classmethod
    def of(cls, info: TensorInfo) -> "TensorMetadata":
        return cls(name=info.name, datatype=DATATYPES[info.dtype], shape=list(info.shape))


def json_length(body_bytes: int, header: bytes | None) -> int:
    """How much of the body is JSON. Binary tensors follow it."""
    if header is not None and not (header.isdigit() and len(header) < 12 and int(header) <= body_bytes):
        raise InputError(
            f"Inference-Header-Content-Length must be a number up to the body's {body_bytes} bytes."
        )
    length = body_bytes if header is None else int(header)
    if length > MOST_JSON_BYTES:
        raise LimitError(
            f"The request has over {MOST_JSON_BYTES // MIB} MiB of JSON. Send the tensors as binary data."
        )
    return length


def _validate(outline: bytes) -> InferRequest:
    try:
        return InferRequest.model_validate_json(outline)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        reason = fault["msg"].partition(" at line ")[0]  # the outline's lines are not the request's
        raise InputError(
            f"Not an inference request: {'.'.join(map(str, fault['loc'])) or 'body'}: {reason}."
        ) from None


# With their numbers cut out, a client's requests are mostly the same text.
_validate_once = functools.lru_cache(512)(_validate)


def validated(outline: bytes) -> InferRequest:
    """`outline` is a request's JSON, without its numbers."""
    return (_validate_once if len(outline) <= _MOST_REMEMBERED_BYTES else _validate)(outline)


def parse_request(text: bytes, binary: Bytes, manifest: Manifest) -> tuple[InferRequest, Tensors]:
    """The binary tensors are views of `binary`."""
    if not (parts := arrays.cut_out(text, _FIRST_MARK, MOST_OUTLINE_BYTES)):
        raise InputError(
            f"Not an inference request: over {MOST_OUTLINE_BYTES // 1024} KiB of its JSON is not tensor data. "
            'Each of "inputs" is an object with "name", "shape", "datatype", and its numbers in "data".'
        )
    outline, spans = parts
    request = validated(outline)

    def values(entry: RequestInput, dtype: np.dtype[Any]) -> NDArray[Any]:
        nonlocal binary
        if (size := entry.parameters.binary_data_size if entry.parameters else None) is None:
            return _from_json(entry, dtype, text, spans)
        if size % dtype.itemsize or size > len(binary):
            raise InputError(f"{entry.name}: binary_data_size {size} does not fit its datatype or the body.")
        flat, binary = binary[:size].view(dtype), binary[size:]
        return flat

    tensors = read_inputs(request, manifest, values)
    if len(binary):
        raise InputError(f"The body has {len(binary)} bytes that no input's binary_data_size claims.")
    return request, tensors


def read_inputs(
    request: InferRequest, manifest: Manifest, values: Callable[[RequestInput, np.dtype[Any]], NDArray[Any]]
) -> Tensors:
    """`values` gives each input's numbers in turn, flat, from wherever the transport has them."""
    dtypes = {info.name: _DTYPES[info.dtype] for info in manifest.inputs}
    tensors: Tensors = {}
    for entry in request.inputs:
        if entry.name not in dtypes or entry.name in tensors:
            raise InputError(
                f"{entry.name[:80]!r} is not an input, or is given twice. The inputs are {', '.join(dtypes)}."
            )
        dtype = dtypes[entry.name]
        if entry.datatype != _BY_DTYPE[dtype]:
            raise InputError(
                f"{entry.name} is {entry.datatype[:20]}, and the engine takes {_BY_DTYPE[dtype]}."
            )
        flat = values(entry, dtype)
        if flat.size != math.prod(entry.shape) or not flat.size:
            raise InputError(
                f"{entry.name} has {flat.size} values, which do not fill the shape {entry.shape}."
            )
        tensors[entry.name] = flat.reshape(entry.shape)
    return tensors


def _from_json(
    entry: RequestInput, dtype: np.dtype[Any], body: bytes, spans: list[arrays.Span]
) -> NDArray[Any]:
    if entry.data is None:
        return np.empty(0, dtype)
    try:
        return arrays.read(body, spans[entry.data - _FIRST_MARK], dtype)
    except (ValueError, TypeError, IndexError):
        raise InputError(
            f"{entry.name}: data must be a flat or evenly nested list of {entry.datatype} values."
        ) from None


def datatype_of(array: NDArray[Any]) -> str:
    return _BY_DTYPE[array.dtype]


def runtime_of(engine: Engine, device: str) -> str:
    return "tensorrt" if device != "cpu" else "onnxruntime" if engine.manifest.is_onnx else "reference"


@functools.lru_cache(1024)
def describe_model(name: str, version: str, device: str, runtime: str) -> bytes:
    """The start of a response."""
    about = {"model_name": name, "model_version": version}
    return to_json(about | {"parameters": {"device": device, "runtime": runtime}})[:-1]


@functools.lru_cache(1024)
def _describe_output(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return to_json({"name": name, "datatype": _BY_DTYPE[dtype], "shape": shape})[:-1]


def encode_response(
    start: bytes, request_id: str | None, wanted: dict[str, bool], outputs: Tensors
) -> tuple[bytes, list[memoryview]]:
    """The JSON, and the binary tensors that follow it, which are not copied."""
    text = [start, b"" if request_id is None else b',"id":' + to_json(request_id), b',"outputs":[']
    binary = []
    for name, is_binary in wanted.items():
        array = outputs[name]
        text.append(_describe_output(name, array.dtype, array.shape))
        if is_binary:
            binary.append(array.ravel().view(np.uint8).data)
            text += [b',"parameters":{"binary_data_size":%d}' % array.nbytes, b"},"]
            continue
        try:
            text += [b',"data":', *arrays.write(array), b"},"]
        except ValueError:
            raise InputError(
                f"{name} holds NaN or infinity, which JSON cannot carry. Ask for binary_data."
            ) from None
    text[-1] = b"}]}"
    return b"".join(text), binary
