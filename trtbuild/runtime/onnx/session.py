"""ONNX Runtime on the CPU: the reference for an ONNX model, and what serves it where there is no GPU."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import InputError
from trtbuild.runtime.onnx.division import with_safe_division
from trtbuild.runtime.onnx.files import brief
from trtbuild.runtime.onnx.shapes import does_not_hold
from trtbuild.runtime.tensors import to_host

_FATAL_ONLY = 4  # its errors reach us as exceptions


def import_onnxruntime() -> Any:
    """With its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxExecutor:
    def __init__(self, model: ir.Model, *, optimize: bool = True) -> None:
        onnxruntime = import_onnxruntime()
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = _FATAL_ONLY
        if not optimize:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        threads = os.environ.get("OMP_NUM_THREADS", "")
        settings.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        settings.add_session_config_entry("session.load_model_format", "ONNX")
        # Its fused 8-bit kernels saturate on some CPUs, and a reference must not.
        settings.add_session_config_entry("session.disable_quant_qdq", "1")
        self._dtypes = {str(x.name): x.dtype.numpy() for x in model.graph.inputs if x.dtype}
        self._names = [str(y.name) for y in model.graph.outputs]
        try:
            self._session = onnxruntime.InferenceSession(
                ir.to_proto(with_safe_division(model)).SerializeToString(),
                settings,
                ["CPUExecutionProvider"],
                enable_fallback=False,
                # These drop the activation before an FP8 QuantizeLinear, as if that had no negative values.
                disabled_optimizers=["ReluQuantRewrite", "ClipQuantRewrite"],
            )
        except Exception as error:  # its exceptions share no narrower base
            raise InputError(
                f"ONNX Runtime {onnxruntime.__version__}, which verifies the model and runs it on the CPU, "
                f"cannot load it: {brief(error)}"
            ) from None

    def infer(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        tensors = {name: to_host(x) for name, x in inputs.items()}
        try:
            return dict(zip(self._names, self._session.run(self._names, tensors), strict=True))
        except Exception as error:
            raise InputError(f"These tensors fail in ONNX Runtime: {brief(error)}") from None

    def probe(self, shapes: Mapping[str, Shape]) -> dict[str, NDArray[Any]]:
        """Run on inputs of these shapes, whose values do not matter."""
        reason = ""
        for value in (1, 0):  # 1 suits a divisor, and 0 an index
            try:
                return self.infer({name: np.full(shapes[name], value, t) for name, t in self._dtypes.items()})
            except InputError as error:
                reason = str(error).partition(": ")[2]
        raise does_not_hold(shapes, reason)
