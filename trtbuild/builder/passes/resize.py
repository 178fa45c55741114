"""Give a graph's inputs new shapes. Most ops follow by their rules; here are those with a size written in."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtbuild.builder.graph import Graph, GraphError, Node, Profile, Shape, Trait, Value, rewrite
from trtbuild.builder.graph.window import Window
from trtbuild.builder.ops.tensorflow import CONVOLUTIONS, adjoint_shape
from trtbuild.builder.passes.reshapes import Reshapes

_REDUCTIONS = {"avg_pool": "reduce_mean", "max_pool": "reduce_max"}
_LARGEST_USUAL_MAX_POOL = 3


def resize(graph: Graph, profiles: Mapping[str, Profile]) -> Graph:
    """`profiles` holds the new shapes, by input name. Raises `GraphError` at the first node that cannot follow."""
    convolved: dict[Shape, Shape] = {}
    reshapes = Reshapes()

    def follow(g: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if all(old.profile == new.profile for old, new in zip(node.inputs, inputs, strict=True)):
            return None
        attrs = dict(node.attrs)
        if node.has(Trait.STATIC):
            raise GraphError(f"{g.scope} ({node.op}): its addresses hold for one input shape only")
        if is_global_pool(node):
            columns = g.op(_REDUCTIONS[node.op], inputs[0], axis=3, keep=True)
            return [g.op(_REDUCTIONS[node.op], columns, axis=2, keep=True)]
        if node.op in _REDUCTIONS and _covers(attrs, inputs[0]):
            attrs["fixed"] = True  # so that a later resize does not take it for global
        elif node.op == "reshape":
            attrs["shape"] = reshapes.follow(node, inputs[0])
        elif node.op == "PriorBox":
            stated = zip(("image_h", "image_w"), node.inputs[1].profile.opt[2:], strict=True)
            attrs |= {name: 0 for name, side in stated if attrs.get(name) == side}
        elif node.op in CONVOLUTIONS and (window := node.window):
            if attrs.get("input_sizes") is not None:
                attrs["input_sizes"] = _input_sizes(node, inputs[0], window, convolved)
            elif not window.scatters:
                old, new = (window.to_nchw(x.profile.opt)[2:] for x in (node.inputs[0], inputs[0]))
                convolved[old] = new
        return g.node(node.op, inputs, **attrs)

    def new_input(g: Graph, old: Value) -> Value:
        return g.input(old.name, old.dtype, profiles.get(old.name, old.profile))

    return rewrite(graph, follow, new_input)


def is_global_pool(node: Node) -> bool:
    """A small maximum that covers its map is more likely the last of a row of ordinary ones."""
    if node.op not in _REDUCTIONS or node.attrs.get("fixed") or not _covers(node.attrs, node.inputs[0]):
        return False
    return bool(max(node.attrs["kernel"]) > (_LARGEST_USUAL_MAX_POOL if node.op == "max_pool" else 1))


def _covers(pool: Mapping[str, Any], x: Value) -> bool:
    kernel, pads = tuple(pool["kernel"]), pool.get("pads", ())
    unpadded = tuple(pool.get("strides", (1, 1))) == kernel if pads == "same" else not any(pads)
    return unpadded and kernel == x.shape[2:]


def _input_sizes(node: Node, x: Value, window: Window, convolved: Mapping[Shape, Shape]) -> list[int] | None:
    """A BackpropInput goes back to the size that a convolution came from, or else keeps its own remainder."""
    data, result = (window.to_nchw(v.profile.opt) for v in (node.inputs[0], node.outputs[0]))
    new_data = window.to_nchw(x.shape)
    if -1 in new_data[2:]:
        usual = adjoint_shape(window, node.inputs[0].profile.opt, node.inputs[1].shape[2], None)
        return None if usual == result else list(node.attrs["input_sizes"])
    sides = convolved.get(result[2:])
    if sides is None or window.output_size(sides) != new_data[2:]:
        sides = tuple(result[i] + (new_data[i] - data[i]) * window.strides[i - 2] for i in (2, 3))
    return list(window.from_nchw((-1, result[1], *sides)))
