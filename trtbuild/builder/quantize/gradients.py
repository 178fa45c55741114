"""How much the model's results depend on each value that a convolution reads.

One backward pass tells that for every layer at once, where trying each layer in 8 bits would take a forward
pass for each.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from trtbuild.builder.graph import Graph, Node
from trtbuild.builder.reference.meanings.primitives import MEANINGS
from trtbuild.core.errors import InputError
from trtbuild.core.tasks import task_of


class Traced(NamedTuple):
    values: Tensor
    gradient: Tensor


class Tracer:
    def __init__(self, graph: Graph, layers: Mapping[str, Node]) -> None:
        """`graph` is in FP32, and has no NMS."""
        self._graph, self._names = graph.with_taps(), {node: name for name, node in layers.items()}
        self._constants = {x: torch.tensor(x.array) for x in self._graph.constants()}
        self._random = torch.Generator().manual_seed(0)

    def trace(self, images: NDArray[Any]) -> dict[str, Traced]:
        """Each layer's input."""
        with torch.inference_mode(False), torch.enable_grad():
            outputs, read = self._forward(images)
            gradients = torch.autograd.grad(self._probe(outputs), [*read.values()], materialize_grads=True)
        return {name: Traced(read[name].detach(), own) for name, own in zip(read, gradients, strict=True)}

    def _forward(self, images: NDArray[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        pixels = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
        live, read = self._constants | {self._graph.inputs["images"]: pixels}, {}
        for node in self._graph.nodes:
            inputs = [live[x] for x in node.inputs]
            if node in self._names:  # a view's gradient is from this reader alone
                inputs[0] = read[self._names[node]] = inputs[0].view_as(inputs[0]).requires_grad_()
            results = MEANINGS[node.op](*inputs, **node.attrs)
            for y, result in zip(
                node.outputs, results if isinstance(results, list) else [results], strict=True
            ):
                live[y] = result.to(getattr(torch, y.dtype))
        outputs = {name: live[y] for name, y in self._graph.outputs.items()}
        if not all(y.isfinite().all() for y in outputs.values()):
            raise InputError(
                "The FP32 model gives NaN or infinity on a calibration image. Check its weights."
            )
        return outputs, read

    def _probe(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """A sum of the results with random signs. Its expected squared change is their total squared change."""
        results = task_of(outputs).sensitive(outputs)
        signs = (torch.randint(2, y.shape, generator=self._random) * 2 - 1 for y in results)
        return torch.stack([(y * sign).sum() for y, sign in zip(results, signs, strict=True)]).sum()
