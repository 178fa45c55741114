"""How much the model's results depend on each value that a convolution reads.

One backward pass tells that for every layer at once, where trying each layer in 8 bits would take a forward
pass for each.
"""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from trtbuild.builder.graph import Graph, Node
from trtbuild.builder.reference.executor import differentiable
from trtbuild.core.errors import InputError
from trtbuild.core.tasks.task import Task


class Tracer:
    def __init__(self, graph: Graph, task: Task, layers: Mapping[str, Node]) -> None:
        """`graph` is in FP32, and has no NMS."""
        self._forward, self._task = differentiable(graph.with_taps()), task
        self._names = {node: name for name, node in layers.items()}
        self._random = torch.Generator().manual_seed(0)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def trace(self, images: NDArray[Any]) -> dict[str, tuple[Tensor, Tensor]]:
        """Each layer's input, with its gradient."""
        read: dict[str, Tensor] = {}

        def see(node: Node, x: Tensor) -> Tensor:
            if node in self._names:  # a view's gradient is from this reader alone
                x = read[self._names[node]] = x.view_as(x).requires_grad_()
            return x

        outputs = self._forward(torch.from_numpy(images).contiguous(memory_format=torch.channels_last), see)
        if not all(y.isfinite().all() for y in outputs.values()):
            raise InputError(
                "The FP32 model gives NaN or infinity on a calibration image. Check its weights."
            )
        # A sum of the results with random signs. Its expected squared change is their total squared change.
        results = self._task.sensitive(outputs)
        signs = (torch.randint(2, y.shape, generator=self._random) * 2 - 1 for y in results)
        total = torch.stack([(y * sign).sum() for y, sign in zip(results, signs, strict=True)]).sum()
        gradients = torch.autograd.grad(total, [*read.values()], materialize_grads=True)
        return {name: (read[name].detach(), own) for name, own in zip(read, gradients, strict=True)}
