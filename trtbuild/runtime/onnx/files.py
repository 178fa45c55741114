"""Read an untrusted ONNX file. What leaves here names no other file, so no library has one to open."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from trtbuild.core.errors import InputError, LimitError
from trtbuild.core.files import read_bytes
from trtbuild.runtime.onnx.shapes import forget_inner_shapes

STANDARD_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7
_MOST_BYTES = (1 << 31) - 1  # of one protobuf message
_TOO_LARGE = "With its weights the model is over 2 GiB, which one ONNX file cannot hold. Export it in FP16."
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())  # what it warns of is refused, with the cause


def read_file(path: Path) -> tuple[bytes, ir.Model]:
    """The file's bytes, with any external data from its own folder moved inside, and its model."""
    content = read_bytes(path)
    model, external = _decode(content)
    room = _MOST_BYTES - len(content)
    for tensor in external:
        tensor.raw_data = data = _read_beside(path, tensor, room)
        room -= len(data)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model.SerializeToString() if external else content, _tidied(model)


def load_model(content: bytes) -> ir.Model:
    model, external = _decode(content)
    if external:
        raise InputError(
            f"The ONNX tensor {external[0].name[:80]!r} is in an external file, which an upload or a bundle cannot "
            "refer to. Save the model as one file: onnx.save(onnx.load('model.onnx'), 'whole.onnx')."
        )
    return _tidied(model)


def _tidied(proto: onnx.ModelProto) -> ir.Model:
    """With its functions inlined, its nodes in order, and only its true inputs listed as inputs."""
    _check_versions(proto)
    for part in list(_parts(proto)):
        # A description need not be UTF-8, and a stated inner shape may be stale.
        for name in {"doc_string", "value_info"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(name)
        weights = part.initializer if isinstance(part, onnx.GraphProto) else ()
        if len({x.name for x in weights}) < len(weights):
            raise InputError("The ONNX model is not valid: two initializers have the same name.")
    try:
        model = ir.from_proto(onnx.inliner.inline_local_functions(proto) if proto.functions else proto)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise not_valid(error) from None
    with suppress(ValueError):  # a cycle, which ONNX's checker names
        model.graph.sort()  # ONNX requires it, and some FP16 converters do not keep to that
    for x in [x for x in model.graph.inputs if x.is_initializer()]:
        model.graph.inputs.remove(x)
    model.ir_version = max(model.ir_version, 4)  # before it, every weight had to be an input too
    forget_inner_shapes(model)
    return model


def not_valid(error: BaseException) -> InputError:
    """onnx-ir wraps the cause once for each level of the model."""
    cause = error.__cause__
    return not_valid(cause) if cause else InputError(f"The ONNX model is not valid: {brief(error)}")


def brief(error: BaseException) -> str:
    """A library's message on one line."""
    return " ".join(str(error).split())[:600]


def _decode(content: bytes) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """The model, and those of its tensors that are in other files."""
    if len(content) > _MOST_BYTES:
        raise LimitError(_TOO_LARGE)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(content)
    except DecodeError:
        raise InputError("The ONNX file is truncated or damaged. Copy or export it again.") from None
    model.DiscardUnknownFields()  # another library's copy of the schema might know them
    tensors = (part for part in _parts(model) if isinstance(part, onnx.TensorProto))
    return model, [x for x in tensors if x.external_data or x.data_location != onnx.TensorProto.DEFAULT]


def _check_versions(model: onnx.ModelProto) -> None:
    opsets = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not model.HasField("graph") or not model.opset_import:
        raise InputError("The ONNX file has no graph or no opset, so it may be truncated. Export it again.")
    newest = onnx.defs.onnx_opset_version()
    for opset in opsets:
        if not _OLDEST_OPSET <= opset <= newest:
            raise InputError(
                f"The ONNX model has opset {opset}, and {_OLDEST_OPSET} to {newest} can be read. "
                "Export it with opset 17, or convert it with onnx.version_converter."
            )
    if model.ir_version > onnx.IR_VERSION:
        raise InputError(
            f"The ONNX model has IR version {model.ir_version}, and onnx {onnx.__version__} reads up to "
            f"{onnx.IR_VERSION}. Upgrade onnx and onnxruntime."
        )


def _parts(message: Any) -> Iterator[Any]:
    """Visits every field, so it reaches attributes, sparse tensors, subgraphs and functions alike."""
    yield message
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _parts(child)
        elif field.type == field.TYPE_STRING and field.name != "doc_string":
            texts = [value] if isinstance(value, str | bytes) else value
            if not all(isinstance(text, str) for text in texts):
                raise InputError(
                    f"The ONNX file is damaged: a {field.full_name} is not UTF-8. Export it again."
                )


def _read_beside(model: Path, tensor: onnx.TensorProto, room: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, folder = entries.get("location", ""), model.parent.resolve()
    about = f"The ONNX tensor {tensor.name[:80]!r} is in {location[:200]!r}"
    try:
        path = (folder / location).resolve()
        if not path.is_relative_to(folder):
            raise InputError(f"{about}, outside the model's folder. Put the data beside the model.")
        if not path.is_file():
            raise InputError(f"{about}, which is missing. Put the data beside the model.")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise InputError(f"{about}, which is truncated at {size} bytes. Copy it again.")
        if length > room:
            raise LimitError(_TOO_LARGE)
        with path.open("rb") as file:
            file.seek(offset)
            return bytes(file.read(length))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{about}, which cannot be read: {brief(error)}") from None
