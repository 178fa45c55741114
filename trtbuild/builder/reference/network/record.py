"""Copy an `INetworkDefinition` into plain data, from nothing but what its layers report."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from trtbuild.core.errors import BuildError

_WINDOW = "stride_nd pre_padding post_padding padding_mode"
_CONVOLUTION = f"kernel bias kernel_size_nd num_output_maps num_groups dilation_nd {_WINDOW}"
# Each kind's class, and its settings. `name:2` is a setting that input 2 replaces, and that is then not to be read.
_SETTINGS = {
    "ACTIVATION": ("Activation", "type alpha beta"),
    "CONCATENATION": ("Concatenation", "axis"),
    "CONSTANT": ("Constant", "shape weights"),
    "CONVOLUTION": ("Convolution", _CONVOLUTION),
    "CUMULATIVE": ("Cumulative", "op exclusive reverse"),
    "DECONVOLUTION": ("Deconvolution", _CONVOLUTION),
    "DEQUANTIZE": ("Dequantize", "axis"),
    "EINSUM": ("Einsum", "equation"),
    "ELEMENTWISE": ("ElementWise", "op"),
    "FILL": ("Fill", "operation shape:0 alpha:1 beta:2"),
    "GATHER": ("Gather", "mode axis num_elementwise_dims"),
    "GRID_SAMPLE": ("GridSample", "interpolation_mode sample_mode align_corners"),
    "LRN": ("LRN", "window_size alpha beta k"),
    "MATRIX_MULTIPLY": ("MatrixMultiply", "op0 op1"),
    "NORMALIZATION": ("Normalization", "axes epsilon num_groups"),
    "ONE_HOT": ("OneHot", "axis"),
    "PADDING": ("Padding", "pre_padding_nd post_padding_nd"),
    "POOLING": ("Pooling", f"type window_size_nd average_count_excludes_padding {_WINDOW}"),
    "QUANTIZE": ("Quantize", "axis"),
    "REDUCE": ("Reduce", "op axes keep_dims"),
    "RESIZE": (
        "Resize",
        "shape:1 scales:1 resize_mode coordinate_transformation nearest_rounding selector_for_single_pixel "
        "cubic_coeff exclude_outside",
    ),
    "SCALE": ("Scale", "mode scale shift power channel_axis"),
    "SCATTER": ("Scatter", "mode axis"),
    "SHUFFLE": ("Shuffle", "first_transpose reshape_dims:1 second_transpose zero_is_placeholder"),
    "SLICE": ("Slice", "mode start:1 shape:2 stride:3 axes:5"),
    "SOFTMAX": ("SoftMax", "axes"),
    "TOPK": ("TopK", "op k:1 axes"),
    "UNARY": ("Unary", "op"),
}
_MAX_RANK = 8


class UnknownLayerError(BuildError):
    """The network has a layer, or a form of one, that cannot be evaluated here. The message is its kind."""


class TensorRecord(NamedTuple):
    name: str
    dtype: str
    """TensorRT's name for it, such as `HALF`."""
    shape: tuple[int, ...] | None = None
    """For the network's own inputs and outputs. -1 where it varies."""


class Layer(SimpleNamespace):
    """Its settings are further attributes, under TensorRT's names. An enum is its member's name."""

    kind: str
    name: str
    inputs: tuple[str | None, ...]
    outputs: tuple[TensorRecord, ...]


@dataclass(frozen=True)
class NetworkRecord:
    """Owns its weights, so it outlives the network, and can be pickled."""

    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]
    layers: tuple[Layer, ...]


def read_network(trt: Any, definition: Any) -> NetworkRecord:
    """A layer of an unknown kind, such as a plugin, is recorded with only its name, inputs and outputs."""
    inputs = map(definition.get_input, range(definition.num_inputs))
    outputs = map(definition.get_output, range(definition.num_outputs))
    return NetworkRecord(
        tuple(TensorRecord(x.name, x.dtype.name, _plain(trt, x.shape)) for x in inputs),
        tuple(TensorRecord(y.name, y.dtype.name, _plain(trt, y.shape)) for y in outputs),
        tuple(_record(trt, kind, layer) for kind, layer in layers_of(trt, definition)),
    )


def layers_of(trt: Any, definition: Any) -> Iterator[tuple[str, Any]]:
    """Each live layer with its kind, as its own class if it has settings."""
    for layer in map(definition.get_layer, range(definition.num_layers)):
        # Some subclasses reuse the name `type`.
        kind = (trt.ILayer.type.fget(layer) if isinstance(layer, trt.ILayer) else layer.type).name
        if kind in _SETTINGS:
            layer.__class__ = getattr(trt, f"I{_SETTINGS[kind][0]}Layer")
        yield kind, layer


def _record(trt: Any, kind: str, layer: Any) -> Layer:
    inputs = tuple(x and x.name for x in map(layer.get_input, range(layer.num_inputs)))
    if kind in ("QUANTIZE", "DEQUANTIZE"):
        inputs = inputs[:2]  # TensorRT allows no zero point but 0, and one in FP8 cannot be read
    outputs = tuple(
        TensorRecord(y.name, y.dtype.name) for y in map(layer.get_output, range(layer.num_outputs))
    )
    settings = {}
    for entry in _SETTINGS[kind][1].split() if kind in _SETTINGS else ():
        name, _, place = entry.partition(":")
        replaced = place and int(place) < len(inputs) and inputs[int(place)]
        settings[name] = None if replaced else _plain(trt, getattr(layer, name))
    return Layer(kind=kind, name=layer.name, inputs=inputs, outputs=outputs, **settings)


def _plain(trt: Any, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy() if value.size else None
    if isinstance(value, trt.Weights):  # empty, or of a type that numpy lacks
        return value.dtype.name if value.size else None
    if isinstance(value, trt.Permutation):
        return tuple(value[axis] for axis in range(_MAX_RANK))
    if isinstance(value, trt.Dims):
        return tuple(value) if value.__len__() >= 0 else None  # an unset one has a rank of -1
    return tuple(value) if isinstance(value, list) else getattr(value, "name", value)
