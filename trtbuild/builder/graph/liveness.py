"""A graph as numbered layers, and the activation memory that is live while each one runs."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.builder.graph.core import Graph, Node, Value
from trtbuild.builder.graph.op import Trait
from trtbuild.builder.graph.rewrite import prune

Step = list[Node]
"""A node, and the pointwise nodes fused into it. Only the last one's outputs are stored."""


@dataclass(frozen=True)
class Layer:
    steps: list[Step]
    """The last is the layer itself. The others convert, transpose or slice its inputs."""

    @property
    def nodes(self) -> list[Node]:
        return [node for step in self.steps for node in step]

    @property
    def lead(self) -> Node:
        return self.steps[-1][0]

    @property
    def output(self) -> Value:
        return self.steps[-1][-1].outputs[0]

    @property
    def name(self) -> str:
        return re.sub(r"^node '(.*)'$", r"\1", self.lead.scope) or self.lead.op


def layers_of(graph: Graph) -> list[Layer]:
    """In running order. Conversions join other layers, so precision and input format change no number."""
    steps = _fused(graph)
    home, first_reader = list(range(len(steps))), dict[Value, int]()
    for index, step in reversed(list(enumerate(steps))):
        if _is_pointwise(step[0]) or step[0].op in ("transpose", "slice"):
            home[index] = first_reader.get(step[-1].outputs[0], index)
        for x in step[0].inputs:
            first_reader[x] = min(first_reader.get(x, home[index]), home[index])
    in_order = sorted(range(len(steps)), key=home.__getitem__)
    return [Layer([steps[i] for i in own]) for _, own in itertools.groupby(in_order, home.__getitem__)]


def _is_pointwise(node: Node) -> bool:
    computed = [x for x in node.inputs if x.data is None]
    return node.has(Trait.ELEMENTWISE) and [x.profile for x in computed] == [node.outputs[0].profile]


def _fused(graph: Graph) -> list[Step]:
    engine = copy.copy(graph)
    engine.taps = {}  # what only verification reads is not in the engine
    uses = prune(engine).uses()
    steps, step_of = list[Step](), dict[Value, Step]()
    for node in engine.nodes:
        before = [step_of[x] for x in node.inputs if x in step_of and uses[x] == 1]
        if not (before and _is_pointwise(node)):
            steps.append([])
            before = steps[-1:]
        before[0].append(node)
        if len(node.outputs) == 1:
            step_of[node.outputs[0]] = before[0]
    return steps


def tensor_bytes(graph: Graph, x: Value) -> int:
    """At the tuned-for shape."""
    maker = graph.producer(x)
    return math.prod(x.profile.opt) * (1 if maker and maker.op == "quantize" else np.dtype(x.dtype).itemsize)


def live_bytes(
    layers: Sequence[Layer], outputs: Collection[Value], size: Callable[[Value], int]
) -> list[int]:
    """For each layer, the most that is held at once. A tensor lives from its maker to its last reader.

    As in TensorRT's own figure, the caller's buffers do not count: the inputs, and `outputs`.
    """
    steps = [step for layer in layers for step in layer.steps]
    born, dies, viewed = dict[Value, int](), dict[Value, int](), dict[Value, Value]()
    for time, step in enumerate(steps):
        if len(step) == 1 and step[0].has(Trait.VIEW):
            viewed[step[0].outputs[0]] = viewed.get(step[0].inputs[0], step[0].inputs[0])
        else:
            born.update(dict.fromkeys(step[-1].outputs, time))
        dies.update({viewed.get(x, x): time for x in step[0].inputs})
    changes = [0] * (len(steps) + 1)
    for x in born.keys() - {viewed.get(y, y) for y in outputs}:
        changes[born[x]] += size(x)
        changes[dies.get(x, born[x]) + 1] -= size(x)
    held = itertools.accumulate(changes)
    return [max(itertools.islice(held, len(layer.steps))) for layer in layers]


def memory_profile(graph: Graph, layers: Sequence[Layer]) -> list[int]:
    return live_bytes(layers, graph.outputs.values(), lambda x: tensor_bytes(graph, x))
