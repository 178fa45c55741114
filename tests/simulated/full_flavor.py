"""The `tensorrt` module, whose libraries do not install from PyPI. Its layer API is TensorRT-RTX's."""

import tensorrt_rtx

from tests.simulated.builder import Builder, BuilderFlags, OnnxParser
from tests.simulated.engines import Runtime, version_of
from tests.simulated.plugins import DimsExprs, get_plugin_registry, init_libnvinfer_plugins

__all__ = ["Builder", "DimsExprs", "OnnxParser", "Runtime", "get_plugin_registry", "init_libnvinfer_plugins"]
_ONLY_IN_RTX = (
    "ComputeCapability", "CudaGraphStrategy", "DynamicShapesKernelSpecializationStrategy",
    "EngineInvalidityDiagnostics", "EngineValidity", "IRuntimeCache", "IWeightsManager",
)  # fmt: skip
BuilderFlag = BuilderFlags(tensorrt_rtx.BuilderFlag)


def __getattr__(name):
    if name == "__version__":
        return version_of("tensorrt")
    if name in _ONLY_IN_RTX or name.startswith("__"):
        raise AttributeError(f"module 'tensorrt' has no attribute {name!r}")
    return getattr(tensorrt_rtx, name)
