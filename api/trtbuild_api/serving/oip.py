"""The Open Inference Protocol's tensors, as JSON or with Triton's binary extension."""

import math
import struct
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from trtbuild import InputError
from trtbuild.facade import DATATYPES, MIB, LimitError, Manifest, TensorInfo

HEADER_LENGTH = "inference-header-content-length"
_MOST_JSON_BYTES = 64 * MIB  # parsed, it takes about ten times as much
_BY_DTYPE = {np.dtype(name): datatype for name, datatype in DATATYPES.items()}
_STRUCT_CODES = dict(zip(_BY_DTYPE, "feiqB?", strict=True))
Tensors = dict[str, NDArray[Any]]


class TensorParameters(
    BaseModel, frozen=True
):  # frozen, so that pydantic shares a default and does not copy it
    binary_data_size: int | None = Field(None, ge=0)
    binary_data: bool | None = None
    classification: Literal[0] = 0
    shared_memory_region: None = None


class RequestParameters(BaseModel, frozen=True):
    binary_data_output: bool = False


class RequestInput(BaseModel):
    name: str
    shape: list[Annotated[int, Field(ge=0)]] = Field(max_length=8)
    datatype: str
    data: list[Any] | None = None
    parameters: TensorParameters = TensorParameters()


class RequestOutput(BaseModel):
    name: str
    parameters: TensorParameters = TensorParameters()


class InferRequest(BaseModel):
    id: str | None = None
    inputs: list[RequestInput]
    outputs: list[RequestOutput] | None = None
    parameters: RequestParameters = RequestParameters()


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]

    @classmethod
    def of(cls, info: TensorInfo) -> "TensorMetadata":
        return cls(name=info.name, datatype=DATATYPES[info.dtype], shape=list(info.shape))


def json_length(body: bytes, header: bytes | None) -> int:
    """How much of the body is JSON. Binary tensors follow it."""
    if header is not None and not (header.isdigit() and len(header) < 12 and int(header) <= len(body)):
        raise InputError(
            f"Inference-Header-Content-Length must be a number up to the body's {len(body)} bytes."
        )
    length = len(body) if header is None else int(header)
    if length > _MOST_JSON_BYTES:
        raise LimitError(
            f"The request has over {_MOST_JSON_BYTES // MIB} MiB of JSON. Send the tensors as binary data."
        )
    return length


def parse_request(body: bytes, offset: int, manifest: Manifest) -> tuple[InferRequest, Tensors]:
    try:
        request = InferRequest.model_validate_json(body[:offset])
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise InputError(
            f"Not an inference request: {'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}."
        ) from None
    outputs = [info.name for info in manifest.outputs]
    dtypes = {info.name: info.dtype for info in manifest.inputs}
    if unknown := [wanted.name for wanted in request.outputs or () if wanted.name not in outputs]:
        raise InputError(f"{unknown[0][:80]!r} is not an output. The outputs are {', '.join(outputs)}.")

    tensors: Tensors = {}
    for entry in request.inputs:
        if entry.name not in dtypes or entry.name in tensors:
            raise InputError(
                f"{entry.name[:80]!r} is not an input, or is given twice. The inputs are {', '.join(dtypes)}."
            )
        dtype, size = np.dtype(dtypes[entry.name]), entry.parameters.binary_data_size
        if entry.datatype != _BY_DTYPE[dtype]:
            raise InputError(
                f"{entry.name} is {entry.datatype[:20]}, and the engine takes {_BY_DTYPE[dtype]}."
            )
        if size is None:
            flat = _from_json(entry, dtype)
        elif size % dtype.itemsize or offset + size > len(body):
            raise InputError(f"{entry.name}: binary_data_size {size} does not fit its datatype or the body.")
        else:
            flat, offset = np.frombuffer(body, dtype, size // dtype.itemsize, offset), offset + size
        if flat.size != math.prod(entry.shape) or not flat.size:
            raise InputError(
                f"{entry.name} has {flat.size} values, which do not fill the shape {entry.shape}."
            )
        tensors[entry.name] = flat.reshape(entry.shape)
    if offset < len(body):
        raise InputError(f"The body has {len(body) - offset} bytes that no input's binary_data_size claims.")
    return request, tensors


def _from_json(entry: RequestInput, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`struct` refuses text, fractions for integers and values out of range, which numpy would convert."""
    values, code = entry.data or [], _STRUCT_CODES[dtype]
    try:
        if values and isinstance(values[0], list):
            values = np.array(values, object).ravel().tolist()
        if code == "?" and not set(values) <= {0, 1}:
            raise ValueError
        return np.frombuffer(struct.pack(f"<{len(values)}{code}", *values), dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError, struct.error):
        raise InputError(
            f"{entry.name}: data must be a flat or evenly nested list of {entry.datatype} values."
        ) from None


def encode_response(
    request: InferRequest, outputs: Tensors, about: Mapping[str, Any]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow it."""
    entries: list[dict[str, Any]] = []
    binary = []
    choices = {wanted.name: wanted.parameters.binary_data for wanted in request.outputs or ()}
    for name, choice in (choices or dict.fromkeys(outputs)).items():
        array = outputs[name]
        entry: dict[str, Any] = {
            "name": name,
            "datatype": _BY_DTYPE[array.dtype],
            "shape": array.shape,
        }
        if request.parameters.binary_data_output if choice is None else choice:
            binary.append(array.tobytes())
            entries.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            values = array.ravel().tolist()
            if not math.isfinite(sum(values)):
                raise InputError(
                    f"{name} holds NaN or infinity, which JSON cannot carry. Ask for binary_data."
                )
            entries.append(entry | {"data": values})
    header = to_json({**about, **({} if request.id is None else {"id": request.id}), "outputs": entries})
    return b"".join([header, *binary]), len(header) if binary else None
