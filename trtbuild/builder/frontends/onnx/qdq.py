"""Where an ONNX model's Q/DQ pairs go. The rules are those of `passes.qdq`, and ONNX Runtime's quantiser adds them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtbuild.builder.frontends.onnx.nodes import attribute, constants, from_input_values, maker, names
from trtbuild.builder.frontends.onnx.precision import products
from trtbuild.builder.passes.filters import round_filters
from trtbuild.builder.passes.qdq import has_kernel, overlapping
from trtbuild.core.errors import InputError
from trtbuild.runtime.onnx.files import brief
from trtbuild.runtime.onnx.session import import_onnxruntime
from trtbuild.runtime.onnx.shapes import forget_inner_shapes
from trtbuild.runtime.onnx.writer import Writer

_OPSET = 19  # the first whose Q/DQ take FP16 and FP8
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_COMMUTE = (
    "Concat", "Flatten", "Identity", "MaxPool", "Relu", "Reshape", "Resize", "Slice", "Split", "Transpose",
)  # fmt: skip
_FUSED = ("BatchNormalization", "Clip", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid")
_END_A_HEAD = ("LayerNormalization", "Shape", "Size")


class Quantizer:
    """Makes 8-bit copies of a model. A layer is a convolution or a matrix product, and has its node's name."""

    def __init__(self, original: ir.Model, format: str) -> None:
        self.model, self._format = _in_newer_opset(original), format
        seen = Counter[str]()
        for node in self.model.graph:
            seen[name := node.name or next(iter(names(node.outputs)), "")] += 1
            node.name = name if seen[name] == 1 else f"{name}#{seen[name]}"
        self.layers = {str(node.name): node for node in products(self.model.graph).values()}
        self._constants = constants(self.model.graph)
        self._rounded: dict[str, tuple[NDArray[Any], NDArray[Any]]] = {}

    def suited(self) -> list[str]:
        """The layers with weights that TensorRT has 8-bit kernels for, less the head's last."""
        graph = self.model.graph
        filters = {node: w for node in self.layers.values() if (w := self._filters(node)) is not None}
        # A layer with one filter may only sum up those before it, as a YOLO's boxes do.
        ends = {node for node, w in filters.items() if len(w) > 1}
        last = self._upstream(graph.outputs, lambda x: x not in ends and x.op_type not in _END_A_HEAD)
        data = from_input_values(graph)
        return [
            str(node.name)
            for node, w in filters.items()
            if node.outputs[0] not in last and names(node.inputs)[0] in data
            if has_kernel(w.shape, attribute(node, "group", 1), self._format)
        ]

    def scale_groups(self, layers: Sequence[str]) -> list[list[str]]:
        return overlapping({name: self._origins(self.layers[name].inputs[:1]) for name in layers})

    def quantized(self, scales: Mapping[str, float], half: ir.Model | None = None) -> ir.Model:
        """`scales` has the scale of each 8-bit layer's input. `half` is `model` in FP16, to copy in its place."""
        if unknown := [x for x in scales if x not in self.layers or self._filters(self.layers[x]) is None]:
            raise InputError(
                f"There is a scale for {unknown[0][:80]!r}, which is not a layer of this model. "
                "Build again with calibration."
            )
        model = (half or self.model).clone()
        nodes, write = {node.name: node for node in model.graph}, Writer(model, "quantized")
        # The quantiser rounds a tensor for all of its readers, so the 8-bit ones get a copy of their own.
        copies: dict[Any, ir.Value] = {}
        inputs: dict[str, float] = {}
        readers = {(name, 0): scale for name, scale in scales.items()} | self._shortcuts(scales)
        for node in list(model.graph):
            for place, x in enumerate(node.inputs):
                if scale := readers.get((str(node.name), place)):
                    write.before = node
                    copies[x] = copies.get(x) or write("Identity", x)
                    node.replace_input_with(place, copies[x])
                    inputs[str(copies[x].name)] = scale
        weights, fixed = {}, constants(model.graph)
        for name in scales:
            node, (rounded, steps) = nodes[name], self._round(name)
            tensor = ir.tensor(rounded.astype(fixed[names(node.inputs)[1]].dtype.numpy()))
            weight = ir.Value(name=f"{name} in {self._format}", const_value=tensor)
            model.graph.register_initializer(weight)
            node.replace_input_with(1, weight)
            weights[str(weight.name)] = _filter_axis(node), steps
        return _with_pairs(RemoveUnusedNodesPass()(model).model, self._format, inputs, weights)

    def _filters(self, node: ir.Node) -> NDArray[Any] | None:
        """Its weights as a 2-D convolution's, if they are constant."""
        tensor = self._constants.get(names(node.inputs)[1])
        if tensor is None or tensor.dtype not in _FLOATS or node.op_type == "ConvTranspose":
            return None
        if not tensor.size or (node.op_type != "Conv" and len(tensor.shape) != 2):
            return None
        weight = tensor.numpy().swapaxes(0, _filter_axis(node))
        return weight.reshape(*weight.shape[:2], 1, -1)

    def _round(self, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        if name not in self._rounded:
            node = self.layers[name]
            filters, shape = self._filters(node), self._constants[names(node.inputs)[1]].shape.numpy()
            assert filters is not None
            rounded, steps = round_filters(filters.astype(np.float32), self._format)
            self._rounded[name] = rounded.swapaxes(0, _filter_axis(node)).reshape(shape), steps
        return self._rounded[name]

    def _shortcuts(self, scales: Mapping[str, float]) -> dict[tuple[str, int], float]:
        """A convolution that absorbs a residual sum can write 8 bits only if the shortcut has 8 too."""
        scale_of = {self.layers[name].inputs[0]: scale for name, scale in scales.items()}
        stored, found = self._origins(scale_of), {}
        for node in (x for x in self.model.graph if x.op_type == "Add" and x.outputs[0] in stored):
            for place, shortcut in enumerate(node.inputs):
                branch = maker(node.inputs[1 - place], through=_FUSED)
                if shortcut in scale_of and branch and branch.op_type == "Conv" and branch.name in scales:
                    found[str(node.name), place] = scale_of[shortcut]
        return found

    def _origins(self, values: Iterable[ir.Value | None]) -> set[ir.Value | None]:
        """`values`, and every tensor that they hold copies from."""
        return self._upstream(values, lambda node: node.op_type in _COMMUTE)

    def _upstream(
        self, values: Iterable[ir.Value | None], through: Callable[[ir.Node], bool]
    ) -> set[ir.Value | None]:
        found = set(values)
        for node in reversed(self.model.graph):
            if through(node) and not found.isdisjoint(node.outputs):
                has_settings = node.op_type in _COMMUTE and node.op_type != "Concat"
                found.update(node.inputs[: 1 if has_settings else None])
        return found


def _filter_axis(node: ir.Node) -> int:
    return 0 if node.op_type == "Conv" or attribute(node, "transB") else 1


def _in_newer_opset(model: ir.Model) -> ir.Model:
    if (opset := Writer(model, "").opset) >= _OPSET:
        return model.clone()
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), _OPSET))
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"Quantising needs opset {_OPSET}, and ONNX cannot convert this model from {opset}. "
            f"Export it with that opset. The cause: {brief(error)}"
        ) from None
    converted.ir_version = max(converted.ir_version, 9)  # the first with FP8
    forget_inner_shapes(converted)
    return converted


def _with_pairs(
    model: ir.Model,
    format: str,
    inputs: Mapping[str, float],
    weights: Mapping[str, tuple[int, Collection[float]]],
) -> ir.Model:
    """The weights stay floats behind their pairs, which is the form that TensorRT folds."""
    import_onnxruntime()
    from onnxruntime.quantization import QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData

    kind = QuantType.QInt8 if format == "int8" else QuantType.QFLOAT8E4M3FN
    zero = np.zeros((), ir.DataType(kind.tensor_type).numpy())
    typed = onnx.shape_inference.infer_shapes(ir.to_proto(model))
    dtypes = {x.name: ir.DataType(x.type.tensor_type.elem_type) for x in typed.graph.value_info}
    steps = {name: np.array(scale, dtypes[name].numpy()) for name, scale in inputs.items()}
    overrides: dict[str, Any] = {name: [{"scale": x, "zero_point": zero}] for name, x in steps.items()}
    for name, (axis, own) in weights.items():
        overrides[name] = [{"axis": axis, "scale": np.array(x), "zero_point": zero} for x in own]
    ranges = TensorsData(CalibrationMethod.MinMax, {name: (x, x) for name, x in steps.items()})  # overridden
    settings = {"TensorQuantOverrides": overrides, "AddQDQPairToWeight": True}
    quantizer = QDQQuantizer(typed, True, False, kind, kind, ranges, [], [], [], settings)
    for name in overrides:
        quantizer.quantize_activation_tensor(name)
    quantized = ir.serde.deserialize_model(quantizer.quantize_model())
    quantized.graph.sort()
    forget_inner_shapes(quantized)
    return quantized
