"""The plugin registry, and TensorRT's side of the `IPluginV3` protocol."""

import math
import operator
from dataclasses import dataclass

import numpy as np
import tensorrt_rtx as trt

from tests.simulated import efficient_nms

_OPERATIONS = {
    "SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv,
    "CEIL_DIV": lambda a, b: -(-a // b), "MIN": min, "MAX": max,
}  # fmt: skip


class IPluginRegistry:
    def __init__(self):
        self._creators = {}

    @property
    def all_creators(self):
        return list(self._creators.values())

    def register_creator(self, creator, plugin_namespace=""):
        key = creator.name, creator.plugin_version, plugin_namespace
        return self._creators.setdefault(key, creator) is creator

    def get_creator(self, type, version, plugin_namespace=""):
        return self._creators.get((type, version, plugin_namespace))


REGISTRY = IPluginRegistry()


def get_plugin_registry():
    return REGISTRY


def init_libnvinfer_plugins(logger, namespace):
    REGISTRY.register_creator(efficient_nms.Creator(), namespace)
    return True


class DimsExprs(list):
    def __init__(self, rank=0):
        super().__init__([None] * rank)


class IExprBuilder:
    """An expression is its value, or -1 if that is not known yet."""

    def constant(self, value):
        return int(value)

    def operation(self, op, first, second):
        return -1 if -1 in (first, second) else _OPERATIONS[op.name](first, second)


def output_shapes(plugin, shapes):
    return [tuple(dims) for dims in plugin.get_output_shapes([list(x) for x in shapes], [], IExprBuilder())]


def descriptions(shapes, dtypes):
    made = [trt.PluginTensorDesc() for _ in shapes]
    for each, shape, dtype in zip(made, shapes, dtypes, strict=True):
        each.dims, each.type, each.format = (
            trt.Dims(shape),
            getattr(trt.DataType, dtype),
            trt.TensorFormat.LINEAR,
        )
    return made


def byte_sizes(shapes, dtypes):
    return [
        math.prod(x) * getattr(trt.DataType, dtype).itemsize for x, dtype in zip(shapes, dtypes, strict=True)
    ]


def aligned(size):
    return size + -size % 256


@dataclass
class Stored:
    """All that a plan keeps of a plugin layer."""

    key: tuple
    fields: object
    input_types: list
    output_types: list
    input_shapes: list
    scratch_size: int = 0

    @property
    def is_efficient_nms(self):
        return self.key[0] == efficient_nms.NAME


def serialised_fields(plugin):
    return [(field.name, field.type.name, np.array(field.data)) for field in plugin.get_fields_to_serialize()]


def configure(plugin, stored, smallest, largest):
    """Ask what the builder asks, and return the scratch memory for the layer's tensors and its workspace."""
    count, dtypes = len(smallest), stored.input_types + stored.output_types
    declared, low, high = (
        [*xs, *output_shapes(plugin, xs)] for xs in (stored.input_shapes, smallest, largest)
    )
    tensors = [trt.DynamicPluginTensorDesc() for _ in dtypes]
    for tensor, desc, least, most in zip(tensors, descriptions(declared, dtypes), low, high, strict=True):
        tensor.desc, tensor.min, tensor.opt, tensor.max = (
            desc,
            trt.Dims(least),
            trt.Dims(most),
            trt.Dims(most),
        )
    if not all(plugin.supports_format_combination(place, tensors, count) for place in range(len(tensors))):
        raise ValueError(f"{stored.key[0]} supports no format for {', '.join(dtypes)}")
    plugin.configure_plugin(tensors[:count], tensors[count:])
    workspace = plugin.get_workspace_size(tensors[:count], tensors[count:])
    return sum(map(aligned, [*byte_sizes(high, dtypes), workspace]))


def restore(stored):
    """A new plugin, from its registered creator and its serialised fields alone."""
    if (creator := REGISTRY.get_creator(*stored.key)) is None:
        raise LookupError(f"Cannot find plugin: {stored.key[0]}, version: {stored.key[1]}")
    if stored.is_efficient_nms:
        return stored.fields
    fields = [
        trt.PluginField(name, data, getattr(trt.PluginFieldType, kind)) for name, kind, data in stored.fields
    ]
    return creator.create_plugin(stored.key[0], trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME)
