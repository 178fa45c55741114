"""The tensors in an inference request and in its response.

They are cut out of a message before protobuf reads the rest. It would copy them twice, and a message of many small
fields would take it forty times the message's memory.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from pydantic_core import to_json

from trtbuild import InputError
from trtbuild.core.bundle.manifest import Manifest
from trtbuild_api.grpc.messages import MESSAGES
from trtbuild_api.service.inference import oip
from trtbuild_api.service.inference.oip import Bytes, RequestInput, Tensors
from trtbuild_api.service.problems import MalformedError

_NAME, _INPUTS, _RAW_INPUTS, _CONTENTS = 1, 5, 7, 5
_RAW_OUTPUT_TAG = bytes([6 << 3 | 2])
_TYPED = {
    "BOOL": (1, "bool_contents"),
    "INT32": (2, "int_contents"),
    "INT64": (3, "int64_contents"),
    "UINT8": (4, "uint_contents"),
    "FP32": (6, "fp32_contents"),
}
_FIELD_COST = 32  # bytes of the outline's allowance, so that it also bounds the time
_PIECE_BYTES, _LONGEST_VARINT = 1 << 16, 10
_NOT_PROTOBUF = "The message is not valid protobuf, or not this method's request."


def parse(kind: str, message: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(message)
    except DecodeError:
        raise MalformedError(_NOT_PROTOBUF) from None


def name_and_raw_offset(start: bytes) -> tuple[str, int] | None:
    """The model's name and where the first raw tensor begins, if a request's first bytes tell both."""
    name = None
    with suppress(MalformedError, UnicodeDecodeError):
        for number, _, payload, end in _fields(memoryview(start)):
            if number == _NAME:
                name = start[payload:end].decode()
            elif number == _RAW_INPUTS and name:
                return name, payload
    return None


class InferMessage:
    """A `ModelInferRequest`. Its raw tensors stay where they are in `message`."""

    def __init__(self, message: Bytes) -> None:
        self._allowance = oip.MOST_OUTLINE_BYTES
        rest, cut = self._cut_out(message, _INPUTS, _RAW_INPUTS)
        outline, self._raw = parse("InferRequest", rest), cut[_RAW_INPUTS]
        self.name: str = outline.model_name
        self.version: str = outline.model_version
        self._typed: dict[str, dict[int, list[Bytes]]] = {}
        inputs = []
        for entry in cut[_INPUTS]:
            rest, cut = self._cut_out(entry, _CONTENTS)
            x = parse("Tensor", rest)
            inputs.append(_described(x) | {"datatype": x.datatype, "shape": list(x.shape)})
            for contents in cut[_CONTENTS]:
                for number, parts in self._cut_out(contents, *range(1, 9))[1].items():
                    self._typed.setdefault(x.name, {}).setdefault(number, []).extend(parts)
        self.id: str = outline.id
        outputs = list(map(_described, outline.outputs))
        self.request = oip.validated(to_json({"inputs": inputs, "outputs": outputs}))
        if self._raw and (self._typed or len(self._raw) != len(inputs)):
            raise InputError(
                f"The request has {len(inputs)} inputs and {len(self._raw)} raw_input_contents. "
                "Give each input raw contents, or each one typed contents."
            )

    def bytes_to_decode(self) -> int:
        """The most memory that `tensors` takes."""
        size = 0
        for x, raw in zip(self.request.inputs, self._raw, strict=False):
            size += len(raw) * bool(raw.ctypes.data % oip.ITEM_BYTES.get(x.datatype, 1))
        for x in self.request.inputs:
            growth = 1 if x.datatype == "FP32" else 1 + oip.ITEM_BYTES.get(x.datatype, 0)
            size += growth * sum(len(y) for parts in self._typed.get(x.name, {}).values() for y in parts)
        return size

    def tensors(self, manifest: Manifest) -> Tensors:
        raw = iter(self._raw)

        def values(entry: RequestInput, dtype: np.dtype[Any]) -> NDArray[Any]:
            if self._raw:
                return _from_raw(entry, dtype, next(raw))
            return _from_typed(entry, dtype, self._typed.get(entry.name, {}))

        return oip.read_inputs(self.request, manifest, values)

    def _cut_out(self, message: Bytes, *numbers: int) -> tuple[bytes, dict[int, list[Bytes]]]:
        """`message` without those fields, and their payloads."""
        kept, cut, view = [], defaultdict(list), message.data
        for number, start, payload, end in _fields(view):
            if end > len(view):
                raise MalformedError(_NOT_PROTOBUF)
            if number in numbers:
                cut[number].append(message[payload:end])
            else:
                kept.append(view[start:end])
                self._allowance -= end - start
            self._allowance -= _FIELD_COST
            if self._allowance < 0:
                raise InputError(
                    f"Not an inference request: over {oip.MOST_OUTLINE_BYTES // 1024} KiB of it is not tensor data. "
                    "Send tensors as raw_input_contents, or as packed contents."
                )
        return b"".join(kept), cut


def encode_response(about: dict[str, Any], outputs: Tensors) -> list[bytes | memoryview]:
    """The pieces of a `ModelInferResponse`. The tensors are not copied."""
    described = [
        {"name": name, "datatype": oip.datatype_of(y), "shape": y.shape} for name, y in outputs.items()
    ]
    parts = [MESSAGES["InferResponse"](**about, outputs=described).SerializeToString()]
    for y in outputs.values():
        parts += [_RAW_OUTPUT_TAG + _as_varint(y.nbytes), y.ravel().view(np.uint8).data]
    return parts


def _described(tensor: Any) -> dict[str, Any]:
    parameters = {key: value for key, x in tensor.parameters.items() for _, value in x.ListFields()}
    return {"name": tensor.name, "parameters": parameters}


def _from_raw(entry: RequestInput, dtype: np.dtype[Any], raw: Bytes) -> NDArray[Any]:
    if len(raw) % dtype.itemsize:
        raise InputError(f"{entry.name} has {len(raw)} bytes, which are no whole number of {entry.datatype}.")
    return flat if (flat := raw.view(dtype)).flags.aligned else np.array(flat)


def _from_typed(entry: RequestInput, dtype: np.dtype[Any], fields: dict[int, list[Bytes]]) -> NDArray[Any]:
    number, field = _TYPED.get(entry.datatype, (0, "raw_input_contents"))
    if fields.keys() - {number}:
        raise InputError(f"{entry.name} is {entry.datatype}, so its values go in {field}.")
    packed = np.concatenate(fields.get(number, [oip.NO_BYTES]))  # single values, end to end, are packed ones
    if dtype.kind == "f":
        return _from_raw(entry, dtype, packed)
    flat, filled = np.empty(len(packed), dtype), 0
    for values in _varints(packed):
        flat[filled : filled + len(values)] = values
        if (flat[filled : filled + len(values)] != values).any():
            raise InputError(f"{entry.name} has a value that {entry.datatype} cannot hold.")
        filled += len(values)
    return flat[:filled]


def _varints(packed: Bytes) -> Iterator[NDArray[np.int64]]:
    """A piece at a time. Each byte has seven bits, the lowest first, and its top bit says that more follow."""
    while len(packed):
        ends = np.flatnonzero(packed[:_PIECE_BYTES] < 0x80) + 1
        lengths = np.diff(ends, prepend=0)
        if not len(ends) or lengths.max() > _LONGEST_VARINT:
            raise MalformedError(_NOT_PROTOBUF)
        piece, packed, starts = packed[: ends[-1]], packed[ends[-1] :], ends - lengths
        shifts = 7 * (np.arange(len(piece)) - np.repeat(starts, lengths))
        yield np.bitwise_or.reduceat((piece & 0x7F).astype(np.int64) << shifts, starts)


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, its start, its payload's start, and its end, which may be past the message's."""
    end = 0
    while (start := end) < len(message):
        tag, payload = _varint(message, start)
        match tag & 7:
            case 0:
                end = _varint(message, payload)[1]
            case 1:
                end = payload + 8
            case 2:
                length, payload = _varint(message, payload)
                end = payload + length
            case 5:
                end = payload + 4
            case _:
                raise MalformedError(_NOT_PROTOBUF)
        yield tag >> 3, start, payload, end


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for index, byte in enumerate(message[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise MalformedError(_NOT_PROTOBUF)


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _as_varint(value >> 7)
