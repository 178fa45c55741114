"""How far outputs may rightly move when rounding tips a near tie in a comparison, a sort or a cast."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.graph import Graph, Node, Value, prune, rewrite
from trtbuild.builder.graph.types import FLOATS
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.core.errors import InputError
from trtbuild.runtime.selfcheck.compare import Outputs

Array = NDArray[Any]
_DECISION = "\0decision"  # no document can have this name


def tie_slack(graph: Graph, inputs: Outputs, expected: Outputs, share: float) -> dict[str, Array]:
    """For each output element, the change from deciding near ties the other way. `share` says how near."""
    decisions = [node for node in graph.nodes if _can_tip(node)]
    if not decisions:
        return {}
    exposed = copy.copy(graph)
    exposed.outputs = {x.name: x for node in decisions for x in (*node.inputs, node.outputs[-1])}
    seen = ReferenceExecutor(exposed).infer(inputs)
    slack = {name: np.zeros(y.shape) for name, y in expected.items()}
    for node in decisions:
        executor = ReferenceExecutor(_with_decision_as_input(graph, node))
        for other in _other_outcomes(node, [seen[x.name].astype(np.float64) for x in node.inputs], share):
            if np.array_equal(other, seen[node.outputs[-1].name]):
                continue
            with suppress(InputError):  # an outcome that cannot run excuses nothing
                for name, y in executor.infer({**inputs, _DECISION: other}).items():
                    change = np.nan_to_num(np.abs(y.astype(np.float64) - expected[name]), nan=np.inf)
                    # A tied rank can go to any of several entries, so what follows from it has no bound.
                    slack[name] += np.where(change > 0, np.inf, 0) if node.op == "top_k" else change
    return slack


def _can_tip(node: Node) -> bool:
    decides = node.op in ("greater", "equal", "top_k", "cast") and node.outputs[-1].dtype not in FLOATS
    return decides and node.inputs[0].dtype in FLOATS


def _with_decision_as_input(graph: Graph, decision: Node) -> Graph:
    def replace(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node is not decision:
            return None
        *kept, outcome = g.node(node.op, inputs, **node.attrs)
        return [*kept, g.input(_DECISION, outcome.dtype, outcome.profile)]

    return prune(rewrite(graph, replace))


def _margin(x: Array, share: float) -> Array:
    """Rounding follows a value's own size, and that of the terms that were summed to make it."""
    usual = np.abs(x[np.abs(x) <= np.finfo(np.float16).max])  # not the stand-ins for infinity in a mask
    return np.asarray(share * (np.abs(x) + (usual.mean() if usual.size else 0)))


def _other_outcomes(node: Node, operands: list[Array], share: float) -> Iterator[Array]:
    x, margin = operands[0], sum(_margin(operand, share) for operand in operands)
    if node.op == "top_k":
        yield from _other_ranks(x, np.asarray(margin), node.attrs["k"], node.attrs["axis"])
    elif node.op == "equal":
        yield np.asarray(np.abs(x - operands[1]) <= margin)
    elif node.op == "greater":
        yield from (np.asarray(x + sign * margin > operands[1]) for sign in (-1, 1))
    elif (dtype := node.attrs["dtype"]) == "bool":
        yield np.asarray(np.abs(x) > margin)
    else:
        limits = np.iinfo(dtype)
        with np.errstate(invalid="ignore"):
            moved = [np.clip(x + sign * margin, limits.min, limits.max).astype(dtype) for sign in (-1, 1)]
        yield from map(np.asarray, moved)


def _other_ranks(x: Array, margin: Array, k: int, axis: int) -> Iterator[Array]:
    """The indices, with each nearly tied rank given to the entry above it, and then to the one below."""
    order = np.argsort(-x, axis, kind="stable")
    own = order.take(np.arange(k), axis)
    for step in (-1, 1):
        rival = order.take(np.arange(k) + step, axis, mode="clip")
        gap = np.abs(np.take_along_axis(x, own, axis) - np.take_along_axis(x, rival, axis))
        yield np.where(gap <= np.take_along_axis(margin, own, axis), rival, own).astype(np.int32)
