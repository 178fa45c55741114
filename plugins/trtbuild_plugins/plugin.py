"""The `IPluginV3` and the creator that every operator shares."""

import dataclasses
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild_plugins.cuda import Program, current_context_id
from trtbuild_plugins.fields import from_fields, to_fields
from trtbuild_plugins.launch import workspace_size
from trtbuild_plugins.ops import OPERATORS, Operator, OperatorError
from trtbuild_plugins.ops.base import Shape, require

NAMESPACE, VERSION = "trtbuild", "1"
_DTYPES = {"FLOAT": "float32", "HALF": "float16"}


class _Symbol:
    """A dimension expression with Python's operators, so that one shape rule serves numbers and TensorRT."""

    def __init__(self, expression: Any, builder: Any, operations: Any) -> None:
        self.expression, self._builder, self._operations = expression, builder, operations

    def _apply(self, name: str, other: "_Symbol | int") -> "_Symbol":
        operand = other.expression if isinstance(other, _Symbol) else self._builder.constant(other)
        result = self._builder.operation(getattr(self._operations, name), self.expression, operand)
        return _Symbol(result, self._builder, self._operations)

    __add__ = functools.partialmethod(_apply, "SUM")
    __sub__ = functools.partialmethod(_apply, "SUB")
    __mul__ = functools.partialmethod(_apply, "PROD")
    __floordiv__ = functools.partialmethod(_apply, "FLOOR_DIV")


@functools.lru_cache(maxsize=1024)
def _program(operator: Operator, shapes: tuple[Shape, ...], dtype: str, context_id: int) -> Program:
    operator.validate(shapes)
    return Program(operator.steps(shapes, dtype))


@functools.cache
def _classes(trt: Any) -> tuple[Any, Any]:
    """Defined late: the base classes belong to whichever TensorRT module the caller uses."""
    interfaces = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*interfaces):  # type: ignore[misc]
        def __init__(self, operator: Operator) -> None:
            for interface in interfaces:
                interface.__init__(self)
            self.operator, self.program = operator, Program([])
            self.plugin_name, self.plugin_version = type(operator).__name__, VERSION
            self.plugin_namespace, self.num_outputs = NAMESPACE, operator.output_count
            self.serialized, self._borrowed = to_fields(trt, operator)

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.operator)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self.serialized

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            exact = self.operator.fp32_outputs
            return [trt.DataType.FLOAT if i in exact else input_types[0] for i in range(self.num_outputs)]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
            symbols = [
                [_Symbol(dims[i], builder, trt.DimensionOperation) for i in range(len(dims))]
                for dims in inputs
            ]
            outputs = []
            for shape in self.operator.output_shapes(symbols):
                outputs.append(dims := trt.DimsExprs(len(shape)))
                for axis, size in enumerate(shape):
                    dims[axis] = size.expression if isinstance(size, _Symbol) else builder.constant(size)
            return outputs

        def supports_format_combination(
            self, position: int, tensors: Sequence[Any], input_count: int
        ) -> bool:
            own, first = tensors[position].desc, tensors[0].desc
            exact = (
                position in self.operator.fp32_inputs or position - input_count in self.operator.fp32_outputs
            )
            wanted = trt.DataType.FLOAT if exact else first.type
            return own.format == trt.TensorFormat.LINEAR and own.type == wanted and own.type.name in _DTYPES

        def configure_plugin(self, inputs: Sequence[Any], outputs: Any) -> None:
            for corner in ("min", "max"):
                self.operator.validate([tuple(getattr(x, corner)) for x in inputs])

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Any) -> int:
            largest = [tuple(x.max) for x in inputs]
            return workspace_size(self.operator.steps(largest, _DTYPES[inputs[0].desc.type.name]))

        def set_tactic(self, tactic: int) -> None:
            """There is one."""

        def on_shape_change(self, inputs: Sequence[Any], outputs: Any) -> None:
            """TensorRT calls this before `enqueue`, which is then left with nothing but launches."""
            shapes = tuple(tuple(x.dims) for x in inputs)
            self.program = _program(self.operator, shapes, _DTYPES[inputs[0].type.name], current_context_id())

        def enqueue(
            self, input_descs: Any, output_descs: Any, inputs: Any, outputs: Any, workspace: int, stream: int
        ) -> None:
            self.program.enqueue([*inputs, *outputs, workspace], stream)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, kind: Any) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.kind, self.name = kind, kind.__name__
            self.plugin_version, self.plugin_namespace = VERSION, NAMESPACE
            empty = np.array([], np.int64)
            self._fields = [
                trt.PluginField(f.name, empty, trt.PluginFieldType.INT64) for f in dataclasses.fields(kind)
            ]
            self.field_names = trt.PluginFieldCollection(self._fields)

        def create_plugin(self, name: str, collection: Any, phase: Any) -> Any:
            return Plugin(from_fields(trt, self.kind, collection))

    return Plugin, Creator


_registered_creators: list[Any] = []  # the registry does not own them
_plugins_in_networks: list[Any] = []  # nor does a network, which has no place to hang them


def register(trt: Any = None) -> None:
    """Add the plugins to TensorRT's registry. Call it before loading a plan that uses them.

    `trt` is the TensorRT module, if it is not `tensorrt`. Calling this again does nothing.
    """
    trt = trt or importlib.import_module("tensorrt")
    registry = trt.get_plugin_registry()
    present = {(creator.name, creator.plugin_namespace) for creator in registry.all_creators}
    for name, kind in OPERATORS.items():
        if (name, NAMESPACE) not in present:
            _registered_creators.append(creator := _classes(trt)[1](kind))
            if not registry.register_creator(creator, NAMESPACE):
                raise RuntimeError(f"TensorRT refused to register the plugin {name}")


def add_operator(network: Any, operator: Operator, inputs: Sequence[Any]) -> Any:
    """Add `operator` to `network` as a plugin layer, and return the layer."""
    if not hasattr(network, "add_plugin_v3"):
        raise OperatorError(
            "This network has no add_plugin_v3. Plugins need tensorrt 10 or later, not TensorRT-RTX."
        )
    shapes = [tuple(x.shape) for x in inputs]
    if all(-1 not in shape for shape in shapes):  # dynamic shapes are checked when the profile is known
        operator.validate(shapes)
    else:
        require(not operator.static, f"{type(operator).__name__} needs inputs of fixed shape")
    register(trt := importlib.import_module("tensorrt"))
    _plugins_in_networks.append(plugin := _classes(trt)[0](operator))
    layer = network.add_plugin_v3(list(inputs), [], plugin)
    require(
        layer is not None, f"TensorRT refused the {type(operator).__name__} layer. Its logger has the reason."
    )
    return layer
