"""Load an ONNX model, and run it with ONNX Runtime. Call `require_extra` before importing these modules."""

import importlib.util

from trtbuild.core.errors import InputError


def require_extra() -> None:
    if missing := [name for name in ("onnx", "onnx_ir", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(
            f"This is an ONNX model, which needs {' and '.join(missing)}. Run: pip install 'trtbuild[onnx]'"
        )
