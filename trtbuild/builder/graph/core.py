"""Values, nodes, and the graph that checks each node as it is added."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.graph.op import Op, Trait
from trtbuild.builder.graph.types import MAX_ELEMENTS, MAX_RANK, GraphError, Shape, Type, require
from trtbuild.builder.graph.window import Window


class Profile(NamedTuple):
    """A tensor's shape at the smallest, the opt and the largest input.

    Shape rules run on all three, so dynamic shapes need no symbolic arithmetic.
    """

    min: Shape
    opt: Shape
    max: Shape

    @classmethod
    def fixed(cls, shape: Sequence[int]) -> "Profile":
        return cls(*[tuple(shape)] * 3)


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: str
    profile: Profile
    data: NDArray[Any] | None = field(default=None, repr=False)
    """The contents, if this is a constant."""

    @property
    def shape(self) -> Shape:
        """The shape as TensorRT writes it: -1 where it varies."""
        low, opt, high = self.profile
        if low == opt == high:
            return opt
        return tuple(b if a == b == c else -1 for a, b, c in zip(low, opt, high, strict=True))

    @property
    def array(self) -> NDArray[Any]:
        if self.data is None:
            raise GraphError(f"{self.name} must be a weight, not a computed tensor")
        return self.data

    @property
    def rank(self) -> int:
        return len(self.profile.opt)

    @property
    def is_static(self) -> bool:
        return -1 not in self.shape


@dataclass(frozen=True, eq=False)
class Node:
    kind: Op = field(repr=False)
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    """Those that were given. The signature of the op's rule has their types and defaults."""
    scope: str

    @property
    def op(self) -> str:
        return self.kind.name

    def has(self, traits: Trait) -> bool:
        return self.kind.has(traits)

    @property
    def all_attrs(self) -> dict[str, Any]:
        return {**(self.kind.rule.__kwdefaults__ or {}), **self.attrs}

    @property
    def axis(self) -> int:
        return int(self.all_attrs["axis"])

    @property
    def fp32_inputs(self) -> tuple[int, ...]:
        exact = self.kind.fp32_inputs
        return exact(self) if callable(exact) else exact

    @property
    def window(self) -> Window | None:
        return self.kind.window(self) if self.kind.window else None

    @property
    def multiply_adds(self) -> int:
        """At the opt shape. Only convolutions and matrix products count."""
        if not self.has(Trait.PRODUCT):
            return 0
        if (window := self.window) is None:
            return math.prod(self.outputs[0].profile.opt) * self.inputs[0].profile.opt[-1]
        # Each value that a convolution makes, or a deconvolution reads, meets one whole filter.
        values = self.inputs[0] if window.scatters else self.outputs[0]
        return math.prod(values.profile.opt) * math.prod(self.inputs[1].shape[1:])


Operand = Value | float


class Graph:
    """Nodes in dependency order, with shorthands that let a block read like its diagram."""

    def __init__(self, ops: Mapping[str, Op]) -> None:
        self.ops = ops
        self.inputs: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.outputs: dict[str, Value] = {}
        self.taps: dict[str, Value] = {}
        """Inner tensors that verification compares beside the outputs."""
        self.scope = ""
        """Prefix for new names, so that errors and TensorRT's profiler point at the source layer."""
        self._producers: dict[Value, Node] = {}
        self._name_counts: dict[str, int] = {"__metadata__": 1}  # safetensors keeps this name for itself

    def input(self, name: str, dtype: str, shape: Sequence[int] | Profile) -> Value:
        self._name_counts[name] = 1
        self.inputs[name] = Value(name, dtype, shape if isinstance(shape, Profile) else Profile.fixed(shape))
        return self.inputs[name]

    def constant(self, data: Any, dtype: str | None = None, name: str = "") -> Value:
        array = np.asarray(data, dtype=dtype, order="C")
        name = self._unique(name or f"{self.scope}/constant")
        return Value(name, array.dtype.name, Profile.fixed(array.shape), array)

    def node(self, op: str, inputs: Sequence[Value], **attrs: Any) -> tuple[Value, ...]:
        kind = self.ops[op]
        try:
            _check_operands(kind, inputs, attrs)
            corners = [tuple(Type(x.profile[corner], x.dtype) for x in inputs) for corner in range(3)]
            results = {types: kind.rule(*types, **attrs) for types in dict.fromkeys(corners)}
            for shape, _ in results[corners[2]]:
                check_size(shape)
        except GraphError as error:
            raise GraphError(f"{self.scope or 'node'} ({op}): {error}") from None
        types = zip(*map(results.__getitem__, corners), strict=True)
        return self._append(
            kind, inputs, attrs, [(a.dtype, Profile(a.shape, b.shape, c.shape)) for a, b, c in types]
        )

    def copy_node(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Add another graph's node. Its rule runs again only if an operand is of another kind."""
        for old, new in zip(node.inputs, inputs, strict=True):
            if old.profile != new.profile or old.dtype != new.dtype or old.data is not new.data:
                return self.node(node.op, inputs, **node.attrs)
        return self._append(node.kind, inputs, node.attrs, [(y.dtype, y.profile) for y in node.outputs])

    def copy_constant(self, x: Value) -> Value:
        return Value(self._unique(x.name), x.dtype, x.profile, x.array)

    def op(self, op: str, /, *inputs: Value, **attrs: Any) -> Value:
        """Add a node that has one output."""
        (output,) = self.node(op, inputs, **attrs)
        return output

    def producer(self, value: Value) -> Node | None:
        return self._producers.get(value)

    def uses(self) -> Counter[Value]:
        """How many times each value is read by a node, or returned."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *self.outputs.values()])

    def constants(self) -> list[Value]:
        return [x for x in self.uses() if x.data is not None]

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        """A plain number takes the other operand's dtype."""
        return self.op(op, *self._values(a, b))

    def add(self, a: Operand, b: Operand) -> Value:
        return self.binary("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.binary("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.binary("mul", a, b)

    def where(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        return self.op("where", condition, *self._values(chosen, other))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("reshape", x, shape=shape)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("transpose", x, order=order)

    def concat(self, parts: Sequence[Value], axis: int = 1) -> Value:
        return parts[0] if len(parts) == 1 else self.op("concat", *parts, axis=axis)

    def slice(self, x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
        return self.op("slice", x, axis=axis, start=start, size=size, step=step)

    def split(self, x: Value, parts: int, axis: int = 1) -> list[Value]:
        """Like `torch.chunk`: when the size does not divide, the last part is the short one."""
        total = x.shape[axis]
        size = -(-total // parts)
        return [self.slice(x, axis, i * size, min(size, total - i * size)) for i in range(parts)]

    def pad_end(self, x: Value, axis: int, count: int, value: float = 0) -> Value:
        return self.pad_axis(x, axis, 0, max(count, 0), value)

    def pad_axis(self, x: Value, axis: int, before: int, after: int, value: float = 0) -> Value:
        if not before and not after:
            return x
        ends = [[count if index == axis else 0 for index in range(x.rank)] for count in (before, after)]
        return self.op("pad", x, before=ends[0], after=ends[1], value=value)

    def fit(self, x: Value, axis: int, size: int) -> Value:
        """Cut a fixed axis down to `size`, or pad its end with zeros up to it."""
        extra = size - x.shape[axis]
        return self.slice(x, axis, 0, size) if extra < 0 else self.pad_end(x, axis, extra)

    def take(self, x: Value, indices: Value) -> Value:
        """For each item of the batch, its own rows of `x`."""
        return self.op("gather", x, indices, axis=1, batched=True)

    def with_taps(self) -> Self:
        """The same nodes, with the taps as further outputs."""
        tapped = copy.copy(self)
        tapped.outputs = self.outputs | self.taps
        return tapped

    def _values(self, *operands: Operand) -> list[Value]:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        return [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]

    def _append(
        self, kind: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], types: list[tuple[str, Profile]]
    ) -> tuple[Value, ...]:
        name = self._unique(f"{self.scope}/{kind.name}")
        outputs = tuple(Value(f"{name}:{index}" if index else name, *own) for index, own in enumerate(types))
        self.nodes.append(Node(kind, tuple(inputs), outputs, attrs, self.scope))
        self._producers.update(dict.fromkeys(outputs, self.nodes[-1]))
        return outputs

    def _unique(self, stem: str) -> str:
        name = stem
        while name in self._name_counts:
            self._name_counts[stem] += 1
            name = f"{stem}#{self._name_counts[stem]}"
        self._name_counts[name] = 1
        return name


def check_size(shape: Shape) -> None:
    require(len(shape) <= MAX_RANK, f"a tensor has {len(shape)} axes, and TensorRT allows {MAX_RANK}")
    require(
        math.prod(shape) <= MAX_ELEMENTS, f"a tensor of shape {list(shape)} is over TensorRT's 2^31 elements"
    )


def _check_operands(kind: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
    if kind.has(Trait.STATIC):
        require(all(x.is_static for x in inputs), "its addresses need inputs of fixed shape")
    require(kind.name == "cast" or all(x.dtype != "uint8" for x in inputs), "cast uint8 to a float first")
    if kind.check:
        kind.check(inputs, attrs)
