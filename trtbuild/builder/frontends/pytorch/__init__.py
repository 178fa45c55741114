"""PyTorch models, through torch's exporter. Call `require_extra` before importing any module here but `files`."""

import importlib.util

from trtbuild.core.errors import InputError


def require_extra(what: str, *libraries: str) -> None:
    needed = (*libraries, "onnx", "onnx_ir", "onnxruntime", "onnxscript")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise InputError(f"{what} needs {', '.join(missing)}. Run: pip install 'trtbuild[models]'")
