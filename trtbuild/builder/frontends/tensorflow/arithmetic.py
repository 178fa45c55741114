"""Element-wise ops, normalisation, reductions and matrix products."""

import functools
from collections.abc import Sequence

from trtbuild.builder.frontends.tensorflow.graphdef import NodeDef
from trtbuild.builder.frontends.tensorflow.shaping import without_axes
from trtbuild.builder.frontends.tensorflow.tracing import CONVERTERS, Tracer, axis_of, converts
from trtbuild.builder.graph import Value
from trtbuild.builder.graph.types import FLOATS, require

_UNARY = (
    *("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log"),
    *("Relu", "Relu6", "Sigmoid", "Sin", "Sqrt", "Tanh"),
)
_BINARY = {
    "Add": "add", "AddV2": "add", "Sub": "sub", "Div": "div", "RealDiv": "div", "Maximum": "maximum",
    "Minimum": "minimum", "Pow": "pow", "Greater": "greater", "Equal": "equal", "LogicalAnd": "logical_and",
}  # fmt: skip
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_LONGEST_PRODUCT = 64

CONVERTERS.update(
    dict.fromkeys(_UNARY, lambda g, node, x: g.op(node.op.lower(), x)),
    **dict.fromkeys(_BINARY, lambda g, node, a, b: g.op(_BINARY[node.op], a, b)),
    AddN=lambda g, node, first, *others: functools.reduce(g.add, others, first),
    Cast=lambda g, node, x: g.cast(x, node.dtype("DstT")),
    ClipByValue=lambda g, node, x, low, high: g.op("maximum", g.op("minimum", x, high), low),
    Elu=lambda g, node, x: _elu(g, x, 1),
    Erfc=lambda g, node, x: g.sub(1, g.op("erf", x)),
    Less=lambda g, node, a, b: g.op("greater", b, a),
    Neg=lambda g, node, x: g.mul(x, -1),
    Reciprocal=lambda g, node, x: g.binary("div", 1, x),
    Rsqrt=lambda g, node, x: g.binary("div", 1, g.op("sqrt", x)),
    SelectV2=lambda g, node, condition, a, b: g.where(condition, a, b),
    Selu=lambda g, node, x: g.mul(_elu(g, x, _SELU_ALPHA), _SELU_SCALE),
    Softmax=lambda g, node, x: g.op("softmax", x, axis=x.rank - 1),
    Softsign=lambda g, node, x: g.op("div", x, g.add(g.op("abs", x), 1)),
    Square=lambda g, node, x: g.mul(x, x),
    SquaredDifference=lambda g, node, a, b: g.mul(difference := g.sub(a, b), difference),
)


@converts("Mul")
def mul(g: Tracer, node: NodeDef, a: Value, b: Value) -> Value:
    for x, other in ((a, b), (b, a)):
        if other.data is not None and other.rank == 0 and other.data == 1:  # such as swish's beta
            return x
        if (gate := g.producer(other)) and gate.op == "sigmoid" and gate.inputs[0] is x:
            return g.op("silu", x)
    return g.mul(a, b)


@converts("FloorDiv")
def floor_div(g: Tracer, node: NodeDef, a: Value, b: Value) -> Value:
    quotient = g.op("div", a, b)
    if a.dtype in FLOATS:
        return g.op("floor", quotient)
    remainder, sign = g.sub(a, g.mul(quotient, b)), g.binary("maximum", g.binary("minimum", b, 1), -1)
    rounded_up = g.binary("greater", 0, g.mul(remainder, sign))
    return g.sub(quotient, g.cast(rounded_up, a.dtype))


@converts("FloorMod")
def floor_mod(g: Tracer, node: NodeDef, a: Value, b: Value) -> Value:
    return g.sub(a, g.mul(floor_div(g, node, a, b), b))


@converts("LeakyRelu")
def leaky_relu(g: Tracer, node: NodeDef, x: Value) -> Value:
    slope = node.number("alpha", 0.2)
    return g.op("maximum" if slope <= 1 else "minimum", x, g.mul(x, slope))


def _elu(g: Tracer, x: Value, alpha: float) -> Value:
    below = g.sub(g.op("exp", g.binary("minimum", x, 0)), 1)
    return g.add(g.op("relu", x), below if alpha == 1 else g.mul(below, alpha))


@converts("Softplus")
def softplus(g: Tracer, node: NodeDef, x: Value) -> Value:
    small = g.op("exp", g.mul(g.op("abs", x), -1))  # exp(x) itself would overflow
    return g.add(g.op("relu", x), g.op("log", g.add(small, 1)))


def _per_channel(g: Tracer, node: NodeDef, x: Value, vector: Value) -> Value:
    require(x.rank >= 2, f"needs an input with a channel axis, not shape {list(x.shape)}")
    axis = 1 if node.data_format == "NCHW" else x.rank - 1
    require(
        vector.shape == (x.shape[axis],),
        f"has weights of shape {list(vector.shape)} for {x.shape[axis]} channels",
    )
    return vector if axis == x.rank - 1 else g.reshape(vector, -1, *[1] * (x.rank - 2))


@converts("BiasAdd", "BiasAddV1")
def bias_add(g: Tracer, node: NodeDef, x: Value, bias: Value) -> Value:
    return g.add(x, _per_channel(g, node, x, bias))


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    g: Tracer, node: NodeDef, x: Value, scale: Value, shift: Value, mean: Value, variance: Value
) -> Value:
    wide = g.cast(x, scale.dtype)
    if node.flag("is_training", True):
        axes = [node.data_format.index(letter) for letter in "NHW"]
        mean = _reduced(g, "reduce_mean", wide, axes)
        variance = _reduced(g, "reduce_mean", g.mul(centred := g.sub(wide, mean), centred), axes)
    else:
        mean, variance = (_per_channel(g, node, x, vector) for vector in (mean, variance))
        require(variance.data is None or not (variance.data < 0).any(), "its variance has a negative value")
    spread = g.op("sqrt", g.add(variance, node.number("epsilon", 1e-4)))
    gain = g.op("div", _per_channel(g, node, x, scale), spread)
    offset = g.sub(_per_channel(g, node, x, shift), g.mul(mean, gain))
    return g.add(g.mul(x, g.cast(gain, x.dtype)), g.cast(offset, x.dtype))


def _reduced(g: Tracer, op: str, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = g.op(op, x, axis=axis, keep=True)
    return x


@converts("Max", "Mean", "Min", "Prod", "Sum")
def reduce(g: Tracer, node: NodeDef, x: Value, indices: Value) -> Value:
    axes = sorted({axis_of(axis, x.rank) for axis in g.integers(indices, "the axes")})
    if node.op == "Prod":
        g.rely_on((x, axis) for axis in axes)
        for axis in axes:
            require(x.shape[axis] <= _LONGEST_PRODUCT, f"it multiplies at most {_LONGEST_PRODUCT} entries")
            first, *others = g.split(x, x.shape[axis], axis) if x.shape[axis] else [g.pad_end(x, axis, 1, 1)]
            x = functools.reduce(g.mul, others, first)
    elif node.op == "Min":
        x = g.mul(_reduced(g, "reduce_max", g.mul(x, -1), axes), -1)
    else:
        x = _reduced(g, f"reduce_{node.op.lower()}", x, axes)
    return x if node.flag("keep_dims") else without_axes(g, x, axes)


@converts("ArgMax")
def arg_max(g: Tracer, node: NodeDef, x: Value, dimension: Value) -> Value:
    axis = g.axis(dimension, x.rank)
    # A sort may pick any of equal values, and TensorFlow picks the first.
    places = g.reshape(g.op("positions", x, axis=axis), -1, *[1] * (x.rank - 1 - axis))
    is_largest = g.op("equal", x, _reduced(g, "reduce_max", x, [axis]))
    first = _reduced(g, "reduce_max", g.where(is_largest, g.mul(places, -1), -(2.0**30)), [axis])
    return g.cast(without_axes(g, g.mul(first, -1), [axis]), node.dtype("output_type", "int64"))


@converts("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(g: Tracer, node: NodeDef, a: Value, b: Value) -> Value:
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    a, b = (
        g.transpose(x, *range(x.rank - 2), x.rank - 1, x.rank - 2) if node.flag(flag) else x
        for x, flag in zip((a, b), flags, strict=True)
    )
    return g.op("matmul", a, b)
