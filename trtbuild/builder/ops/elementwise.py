"""Ops that work element by element."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.compiler.network import Network, Tensor
from trtbuild.builder.graph import Node, Op, Trait
from trtbuild.builder.graph.op import always, never
from trtbuild.builder.graph.types import (
    DTYPES,
    FLOATS,
    Type,
    broadcast,
    float_dtype,
    number_dtype,
    require,
    same_dtype,
)
from trtbuild.builder.ops import rows


def _same_floats(x: Type) -> list[Type]:
    return [Type(x.shape, float_dtype(x))]


def activation(
    name: str,
    layers: Callable[..., Tensor],
    compute: Callable[..., Any] | None = None,
    rule: Callable[..., list[Type]] = _same_floats,
) -> Op:
    """`layers(net, x, **attributes)` makes the result. Only an op with attributes needs its own `rule`."""

    def lower(net: Network, node: Node, **attrs: Any) -> Tensor:
        return layers(net, net[node.inputs[0]], **attrs)

    return Op(name, rule, lower, always, Trait.ELEMENTWISE | Trait.ACTIVATION, compute=compute)


def _unary(name: str) -> Op:
    def layers(net: Network, x: Tensor) -> Tensor:
        return net.add("unary", x, getattr(net.trt.UnaryOperation, name.upper()))

    return activation(name, layers, getattr(np, name, None))


def elu(x: Type, *, alpha: float = 1) -> list[Type]:
    return _same_floats(x)


def gelu(x: Type, *, approximate: Literal["none", "tanh"] = "none") -> list[Type]:
    return _same_floats(x)


def _gelu(net: Network, x: Tensor, *, approximate: str) -> Tensor:
    return net.activation("GELU_TANH" if approximate == "tanh" else "GELU_ERF", x)


def leaky_relu(x: Type, *, slope: float = 0.01) -> list[Type]:
    return _same_floats(x)


def _hardsigmoid(net: Network, x: Tensor) -> Tensor:
    return net.activation("HARD_SIGMOID", x, alpha=1 / 6, beta=0.5)


def _mish(net: Network, x: Tensor) -> Tensor:
    return net.elementwise("PROD", x, net.activation("TANH", net.activation("SOFTPLUS", x, alpha=1, beta=1)))


def arithmetic(a: Type, b: Type) -> list[Type]:
    """On integers, `div` rounds towards zero."""
    return [Type(broadcast(a.shape, b.shape), number_dtype(a, b))]


def power(a: Type, b: Type) -> list[Type]:
    return [Type(broadcast(a.shape, b.shape), float_dtype(a, b))]


def compare(a: Type, b: Type) -> list[Type]:
    return [Type(arithmetic(a, b)[0].shape, "bool")]


def logical_and(a: Type, b: Type) -> list[Type]:
    require(same_dtype(a, b) == "bool", f"needs bool, not {a.dtype}")
    return [Type(broadcast(a.shape, b.shape), "bool")]


def _binary(
    name: str,
    operation: str,
    rule: Callable[..., list[Type]],
    compute: Callable[..., Any],
    traits: Trait = Trait.NONE,
    folds: Callable[[Node], bool] = never,
) -> Op:
    def lower(net: Network, node: Node) -> Tensor:
        return net.elementwise(operation, *net.aligned(*node.inputs))

    return Op(name, rule, lower, rows.aligned, Trait.ELEMENTWISE | traits, compute=compute, folds=folds)


def _divide(a: NDArray[Any], b: NDArray[Any]) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def where(condition: Type, chosen: Type, other: Type) -> list[Type]:
    require(condition.dtype == "bool", f"the condition is {condition.dtype}, not bool")
    return [Type(broadcast(condition.shape, chosen.shape, other.shape), same_dtype(chosen, other))]


def _lower_where(net: Network, node: Node) -> Tensor:
    return net.add("select", *net.aligned(*node.inputs))


def cast(x: Type, *, dtype: str) -> list[Type]:
    require(dtype in DTYPES, f"dtype {dtype!r} is not one of {', '.join(DTYPES)}")
    return [Type(x.shape, dtype)]


def _lower_cast(net: Network, node: Node, *, dtype: str) -> Tensor:
    return net.add("cast", net[node.inputs[0]], net.dtype(dtype))


RECORDS = (
    *map(_unary, ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sin", "sqrt")),
    activation("elu", lambda net, x, *, alpha: net.activation("ELU", x, alpha=alpha), rule=elu),
    activation("gelu", _gelu, rule=gelu),
    activation("hardsigmoid", _hardsigmoid),
    activation("hardswish", lambda net, x: net.elementwise("PROD", x, _hardsigmoid(net, x))),
    activation(
        "leaky_relu", lambda net, x, *, slope: net.activation("LEAKY_RELU", x, alpha=slope), rule=leaky_relu
    ),
    activation("mish", _mish),
    activation("relu", lambda net, x: net.activation("RELU", x), lambda x: np.maximum(x, 0)),
    activation("relu6", lambda net, x: net.activation("CLIP", x, alpha=0, beta=6), lambda x: x.clip(0, 6)),
    activation("sigmoid", lambda net, x: net.activation("SIGMOID", x), lambda x: 1 / (1 + np.exp(-x))),
    activation("silu", lambda net, x: net.elementwise("PROD", x, net.activation("SIGMOID", x))),
    activation("tanh", lambda net, x: net.activation("TANH", x), np.tanh),
    _binary("add", "SUM", arithmetic, np.add, folds=always),
    _binary("sub", "SUB", arithmetic, np.subtract, folds=always),
    _binary("mul", "PROD", arithmetic, np.multiply, folds=always),
    _binary("div", "DIV", arithmetic, _divide, folds=lambda node: node.inputs[0].dtype in FLOATS),
    _binary("pow", "POW", power, np.power),
    _binary("minimum", "MIN", arithmetic, np.minimum, Trait.CHOOSES, folds=always),
    _binary("maximum", "MAX", arithmetic, np.maximum, Trait.CHOOSES, folds=always),
    _binary("greater", "GREATER", compare, np.greater, Trait.CHOOSES),
    _binary("equal", "EQUAL", compare, np.equal, Trait.CHOOSES),
    _binary("logical_and", "AND", logical_and, np.logical_and),
    Op("where", where, _lower_where, rows.aligned, Trait.ELEMENTWISE | Trait.CHOOSES, compute=np.where),
    Op(
        "cast",
        cast,
        _lower_cast,
        always,
        Trait.ELEMENTWISE,
        compute=lambda x, *, dtype: x.astype(dtype),
        folds=always,
    ),
)
