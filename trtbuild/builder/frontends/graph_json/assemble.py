"""A checked document and its weights, as a graph."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtbuild.builder.architectures.module import Module, unwrappings
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.blocks import BLOCKS as YOLO_BLOCKS
from trtbuild.builder.frontends.checkpoints.tensors import Array
from trtbuild.builder.frontends.graph_json.blocks import BLOCKS, Blocks
from trtbuild.builder.frontends.graph_json.document import INVALID, Document, InputEntry, NodeEntry
from trtbuild.builder.frontends.graph_json.dtypes import Halves, matched_integers
from trtbuild.builder.frontends.graph_json.ops import checked_attrs, suggestion
from trtbuild.builder.graph import Graph, GraphError, Value, prune
from trtbuild.builder.graph.core import Profile, check_size
from trtbuild.core.errors import InputError, listed

_MOST_SUGGESTED = 20  # each costs a pass over the weights' keys


def assemble_document(document: Document, weights: Mapping[str, Array] | None, *, half: bool) -> Graph:
    """Each batch axis has the size 1."""
    nodes, g = document.ordered_nodes(), Assembly(half=half, blocks=YOLO_BLOCKS)
    attrs = [checked_attrs(node, g.problems) for node in nodes]
    halves, batched, spellings = Halves(g), document.batched_inputs(), list(unwrappings(weights or {}))
    values = {x.name: halves.widened(_add_input(g, x, x.name in batched)) for x in document.inputs}
    _add_weights(g, document, None if weights is None else ChainMap(*map(dict, spellings)), values)
    g.raise_problems(INVALID)

    has_blocks = any(node.op in BLOCKS for node in nodes)
    blocks = Blocks(g, [Module.from_state_dict(tensors) for tensors in spellings if has_blocks])
    for node, own_attrs in zip(nodes, attrs, strict=True):
        g.scope = node.label
        inputs = [values[name] for name in node.inputs]
        try:
            if node.op in BLOCKS:
                made = _add_block(g, blocks, node, inputs, own_attrs)
            else:
                made = _add_op(g, node, inputs, own_attrs)
        except GraphError as error:
            g.problems.append(str(error) if g.scope == node.label else f"{node.label} ({node.op}): {error}")
            break
        values.update(zip(node.outputs, halves.follow(node.op, inputs, made), strict=False))
    g.raise_problems(INVALID)
    if g.outputs:
        _check_detector(g, document)
    else:
        g.outputs = {name: halves.restored(values[name]) for name in document.outputs}
    return prune(g)


def _add_input(g: Assembly, entry: InputEntry, batched: bool) -> Value:
    given = [entry.min_shape or entry.shape, entry.shape, entry.max_shape or entry.shape]
    corners = [[-1 if side is None else side for side in shape] for shape in given]
    problem = None
    if len(set(map(len, corners))) > 1:
        problem = "shape, min_shape and max_shape differ in length"
    elif any(-1 in shape[1:] for shape in corners) or len({shape[:1] == [-1] for shape in corners}) > 1:
        problem = "only the batch, on the first axis, can be -1. For another range give shape, min_shape and max_shape"
    elif any(list(sides) != sorted(sides) for sides in zip(*corners, strict=True)):
        problem = "min_shape, shape and max_shape must not decrease"
    if problem:
        raise InputError(f"{INVALID}: input {entry.name!r}: {problem}.")
    if batched:
        corners = [[1, *shape[1:]] for shape in corners]
    profile = Profile(*map(tuple, corners))
    try:
        check_size(profile.max)
    except GraphError as error:
        g.problems.append(f"input {entry.name!r}: {error}")
        g.raise_problems(INVALID)
    return g.input(entry.name, entry.dtype, profile)


def _add_weights(
    g: Assembly, document: Document, weights: Mapping[str, Array] | None, values: dict[str, Value]
) -> None:
    computed = {name for node in document.nodes for name in node.outputs}
    for node in document.nodes:
        for name in (name for name in node.inputs if name not in values and name not in computed):
            if weights is None or name not in weights:
                known = [*values, *computed, *(weights or ())] if len(g.problems) < _MOST_SUGGESTED else []
                hint = ", and no weights were given" if weights is None else suggestion(name, known)
                g.problems.append(
                    f"{node.label} ({node.op}): {name!r} is not an input, a node's output or a weight{hint}"
                )
            else:
                values[name] = _weight(g, name, weights[name])
    for name in document.outputs:
        if name not in computed:
            g.problems.append(f"no node makes the output {name!r}")


def _weight(g: Assembly, name: str, array: Array) -> Value:
    kind = array.dtype.kind
    if kind not in "fiub":
        g.problems.append(f"the weight {name!r} is {array.dtype}, not real numbers")
        return g.constant(0, name=name)
    integer = "int32" if np.can_cast(array.dtype, np.int32) else "int64"
    with np.errstate(all="ignore"):
        converted = array.astype({"f": "float32", "b": "bool"}.get(kind, integer))
    if not np.isfinite(converted).all():
        g.problems.append(f"the weight {name!r} contains NaN or infinity")
    elif kind == "u" and (converted < 0).any():
        g.problems.append(f"the weight {name!r} has integers beyond int64")
    return g.constant(converted, name=name)


def _add_op(g: Assembly, node: NodeEntry, inputs: list[Value], attrs: dict[str, Any]) -> list[Value]:
    sizes = attrs.get("input_sizes") or []
    if len(sizes) == 4 and sizes[0] in (inputs[0].profile.min or (0,))[:1]:
        attrs = attrs | {"input_sizes": [-1, *sizes[1:]]}  # so that max_batch can change it
    outputs = g.node(node.op, matched_integers(g, node.op, inputs), **attrs)
    if len(node.outputs) > len(outputs):
        raise GraphError(f"{node.label} ({node.op}): makes {len(outputs)} output(s), not {len(node.outputs)}")
    if any(inputs[i].data is not None and inputs[i].array.min() < 0 for i in g.ops[node.op].counts):
        raise GraphError(f"{node.label} ({node.op}): the count is negative")
    return list(outputs)


def _add_block(
    g: Assembly, blocks: Blocks, node: NodeEntry, inputs: list[Value], attrs: dict[str, Any]
) -> list[Value]:
    where, earlier = f"{node.label} ({node.op})", len(g.problems)
    image = [*g.inputs.values()][:1] if node.op == "Detect" else []
    try:
        if any(x.rank != 4 or x.shape[1] < 1 for x in [*inputs, *image]):
            raise ValueError("needs NCHW inputs with a fixed number of channels")
        if g.outputs and node.op == "Detect":
            raise ValueError("a graph can have only one Detect")
        made = BLOCKS[node.op](blocks, *inputs, **attrs)
    except GraphError:
        raise
    except (ValueError, ArithmeticError) as error:
        g.scope = ""
        raise GraphError(str(error)) from None
    g.note_unused(blocks.used[-1])
    g.problems[earlier:] = [f"{where}: {problem}" for problem in g.problems[earlier:]]
    if isinstance(made, dict):
        g.outputs = made
        return [made["bboxes"]] * len(node.outputs)
    if len(node.outputs) > 1:
        g.problems.append(f"{where}: makes 1 output, not {len(node.outputs)}")
    return [made] * len(node.outputs)


def _check_detector(g: Graph, document: Document) -> None:
    head = next(node for node in document.nodes if node.op == "Detect")
    image, *others = g.inputs.values()
    problems = []
    if others or image.dtype != "float32" or image.shape[1] != 3:
        problems.append("a detector has one input, a float32 RGB image in NCHW")
    if (batch := image.profile.max[0]) > 1:
        problems.append(
            f"a detector's batch is an option: write 1 as its input's first size, and set max_batch={batch}"
        )
    made = set(head.outputs)
    if not made.issuperset(document.outputs) or any(made & set(node.inputs) for node in document.nodes):
        problems.append("its outputs must be the graph's only outputs, and no node can read them")
    if problems:
        raise InputError(listed(INVALID, [f"{head.label} (Detect): {problem}" for problem in problems]))
