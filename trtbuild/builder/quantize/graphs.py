"""A `Graph`, as the search for the accuracy budget sees it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtbuild.builder.graph import Graph, Node
from trtbuild.builder.passes.pipeline import as_truth, folded
from trtbuild.builder.passes.qdq import convolutions, quantizable, quantize, scale_groups
from trtbuild.builder.quantize.model import MOST_FOUND, Scales
from trtbuild.builder.reference.executor import ReferenceExecutor, differentiable
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.tasks.task import Task
from trtbuild.runtime.selfcheck.compare import Outputs, Run

_NMS = {"nms": "native", "max_det": MOST_FOUND, "max_candidates": 3840}


class QuantizableGraph:
    def __init__(self, source: Graph, task: Task, options: BuildOptions) -> None:
        self._source, self._task, self._format = source, task, options.precision
        self._nms = _NMS | options.model_dump(include={"iou", "agnostic"})
        self._graph = graph = folded(source)
        self._nodes = quantizable(graph, self._format)
        self._forward = differentiable(graph.with_taps())
        self.layers = {name: node.multiply_adds for name, node in self._nodes.items()}
        self.unsuited = tuple(name for name in convolutions(graph) if name not in self.layers)
        self.multiply_adds = sum(node.multiply_adds for node in graph.nodes)

    def scale_groups(self, layers: Sequence[str]) -> list[list[str]]:
        return scale_groups(self._graph, {name: self._nodes[name] for name in layers})

    def trace(self, inputs: Outputs) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        names, read = {node: name for name, node in self._nodes.items()}, {}

        def see(node: Node, x: Tensor) -> Tensor:
            if node in names:  # a view's gradient is from this reader alone
                x = read[names[node]] = x.view_as(x).requires_grad_()
            return x

        images = torch.from_numpy(inputs["images"]).contiguous(memory_format=torch.channels_last)
        return self._task.sensitive(self._forward(images, see)), read

    def channel_axis(self, layer: str) -> int:
        return 1

    def simulated(self, scales: Scales | None, conf: float) -> Run:
        # FP32's answers are from the source itself, so that a fault in any pass shows as disagreement too.
        graph = self._source if scales is None else quantize(self._graph, self._format, scales)
        options = BuildOptions.parse(self._nms | {"conf": conf})
        return ReferenceExecutor(as_truth(graph, options), fuse=scales is not None).infer
