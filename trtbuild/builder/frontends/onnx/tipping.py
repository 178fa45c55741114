"""The other right answers of a model with QuantizeLinear nodes.

Rounding tips a few values over to the next 8-bit level, and those tip more in each later layer. So no two
machines agree, and only running the model with such errors shows how far they may differ.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import from_input_values, names
from trtbuild.runtime.onnx.session import OnnxExecutor
from trtbuild.runtime.onnx.writer import Writer

_FACTORS = "factors before quantising"
_RUNS, _ERROR = 12, 2**-8  # a few of FP16's steps


class TippedModel:
    def __init__(self, original: ir.Model, dtypes: Mapping[str, ir.DataType]) -> None:
        model = original.clone()
        write, data = Writer(model, "tipped"), from_input_values(model.graph)
        nodes = [x for x in model.graph if x.op_type == "QuantizeLinear" and names(x.inputs)[0] in data]
        model.graph.inputs.append(factors := ir.val(_FACTORS, ir.DataType.FLOAT, ir.Shape([len(nodes)])))
        for index, node in enumerate(nodes):
            write.before, scale = node, node.inputs[1]
            dtype = dtypes.get(names(node.inputs)[0]) or (scale and scale.dtype) or ir.DataType.FLOAT
            factor = write("Cast", write("Gather", factors, index), to=dtype)
            node.replace_input_with(0, write("Mul", node.inputs[0], factor))
        self._executor = OnnxExecutor(model)
        self._runs = np.random.default_rng(0).uniform(1 - _ERROR, 1 + _ERROR, (_RUNS, len(nodes)))

    def answers(self, inputs: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        return [self._executor.infer({**inputs, _FACTORS: x}) for x in self._runs.astype(np.float32)]
