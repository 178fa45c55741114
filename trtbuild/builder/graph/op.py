"""The record that says everything about one op, except what it means in torch."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from trtbuild.builder.graph.types import Type
from trtbuild.builder.graph.window import Window

if TYPE_CHECKING:
    from trtbuild.builder.graph.core import Node, Value


class Trait(enum.Flag):
    """What passes ask about an op, in place of its name."""

    NONE = 0
    ELEMENTWISE = enum.auto()
    """Each result depends only on the operands at its own place, after broadcasting."""
    ACTIVATION = enum.auto()
    """Element-wise, from one float tensor to another."""
    AXIS = enum.auto()
    """Works along the attribute `axis`, and treats the other axes alike."""
    EDGES = enum.auto()
    """Adds or drops entries at the ends of each axis, by the attributes `before` and `after`."""
    REDUCES = enum.auto()
    MOVES = enum.auto()
    """Copies values, and changes none."""
    VIEW = enum.auto()
    """The result shares its operand's memory."""
    CHOOSES = enum.auto()
    """Picks or compares values, so rounding them to FP16 first would gain nothing."""
    PRODUCT = enum.auto()
    """Sums of products: what FP16 is for."""
    COMMUTES = enum.auto()
    """TensorRT moves a quantisation back through it."""
    PINNED = enum.auto()
    """Must stay right before its reader."""
    SHAPE_ONLY = enum.auto()
    """Reads no value of its operand."""
    SIZED_BY_OTHERS = enum.auto()
    """Reads only the shapes of the operands after the first."""
    NCHW = enum.auto()
    """Takes NCHW feature maps, though it has no window."""
    STATIC = enum.auto()
    """Its attributes are addresses, which mean nothing at another shape."""
    INTERNAL = enum.auto()
    """Not offered in graph JSON."""


def always(*_: object) -> bool:
    return True


def never(*_: object) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    rule: Callable[..., list[Type]]
    """Its signature lists the operands and the typed attributes. Its body gives the results' types."""
    lower: Callable[..., Any] | None
    """`lower(net, node, **attributes)` adds TensorRT layers. `None` if the op is always replaced first."""
    keeps_rows: "Callable[[Node, Sequence[bool]], bool]"
    """Given which operands have the batch first: does each row of the result come from its own rows alone?"""
    traits: Trait = Trait.NONE
    expand: Callable[..., Sequence["Value"]] | None = None
    """`expand(g, node, inputs)` writes the op in other ops."""
    window: "Callable[[Node], Window] | None" = None
    check: "Callable[[Sequence[Value], Mapping[str, Any]], None] | None" = None
    """For what the rule cannot see in shapes and dtypes, such as whether an operand is a constant."""
    compute: Callable[..., NDArray[Any]] | None = None
    """The op in numpy, for constant operands."""
    folds: "Callable[[Node], bool]" = never
    """Whether a build stores the result for constant operands, instead of leaving the layer to TensorRT."""
    fp32_inputs: "tuple[int, ...] | Callable[[Node], tuple[int, ...]]" = ()
    fp32_outputs: tuple[int, ...] = ()
    """Positions that stay in FP32 when the rest is FP16."""
    counts: tuple[int, ...] = ()
    """Operands that cannot be negative."""
    plugin: str | None = None
    """The TensorRT plugin that `lower` adds."""

    def has(self, traits: Trait) -> bool:
        """Any of `traits`."""
        return bool(self.traits._value_ & traits._value_)  # Flag's own `&` is slow, and passes ask often
