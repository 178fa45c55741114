"""ONNX models: TensorRT's own parser builds them, and ONNX Runtime is their reference.

This module imports without the `onnx` extra. Call `require_extra` before importing the others.
"""

import importlib.util
import os
from pathlib import Path

from trtbuild.bundle.files import Bundle, is_bundle, read_manifest
from trtbuild.errors import InputError

_IR_VERSION_TAG = 0x08
# The fields that can follow it: the producer, domain, version, description, graph, opsets or metadata.
_NEXT_TAGS = b"\x12\x1a\x22\x28\x32\x3a\x42\x72"


def is_onnx(model: object) -> bool:
    """Whether `model` is an ONNX file, by its content, or a bundle that was built from one."""
    if isinstance(model, Bundle):
        return model.manifest.is_onnx
    if not isinstance(model, str | os.PathLike):
        return False
    path = Path(model)
    return is_onnx_file(path) or (is_bundle(path) and read_manifest(path).is_onnx)


def is_onnx_file(path: Path) -> bool:
    """A GraphDef starts with another field, a SavedModel with version 1, and safetensors with a 64-bit length."""
    try:
        with path.open("rb") as file:
            head = file.read(8)
    except OSError:
        return False
    return (
        len(head) == 8
        and head[0] == _IR_VERSION_TAG
        and 2 <= head[1] < 0x80
        and head[2] in _NEXT_TAGS
        and any(head[4:])
    )


def require_extra() -> None:
    if missing := [name for name in ("onnx", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(
            f"This is an ONNX model, which needs {' and '.join(missing)}. Run: pip install 'trtbuild[onnx]'"
        )
