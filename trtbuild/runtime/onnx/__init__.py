"""Load an ONNX model, and run it with ONNX Runtime. Call `require_onnx` before importing these modules."""

from trtbuild.core.install import require_extra

LIBRARIES = ("onnx", "onnx_ir", "onnxruntime")


def require_onnx() -> None:
    require_extra("onnx", "An ONNX model", *LIBRARIES)
