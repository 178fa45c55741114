"""`Quantizable`: what the search for the accuracy budget asks of a model, whatever it was read from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from trtbuild.core.errors import InputError
from trtbuild.runtime.selfcheck.compare import Outputs, Run

Scales = Mapping[str, float]
MOST_FOUND = 300
"""How many of one image's detections agreement counts."""


class Quantizable(Protocol):
    layers: dict[str, int]
    """Those that can be 8-bit, with their multiply-adds."""
    unsuited: tuple[str, ...]
    multiply_adds: int
    """Of the whole model."""

    def scale_groups(self, layers: Sequence[str]) -> list[list[str]]:
        """Grouped so that those which read any of the same values can have one scale."""

    def trace(self, inputs: Outputs) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        """Run in FP32, with gradients. Returns the task's `sensitive` results, and each layer's input."""

    def channel_axis(self, layer: str) -> int:
        """Of its input."""

    def simulated(self, scales: Scales | None, conf: float) -> Run:
        """In FP32 if there are no `scales`. A detector gives its detections above `conf`."""


@torch.inference_mode(False)
@torch.enable_grad()
def gradients(
    model: Quantizable, inputs: Outputs, random: torch.Generator
) -> Iterable[tuple[str, Tensor, Tensor]]:
    """Each layer's input, and how much the results depend on each of its values.

    One backward pass tells that for every layer at once, where trying each layer in 8 bits would take a forward
    pass for each.
    """
    results, read = model.trace(inputs)
    if not all(y.isfinite().all() for y in results):
        raise InputError("The FP32 model gives NaN or infinity on a calibration sample. Check its weights.")
    # A sum of the results with random signs. Its expected squared change is their total squared change.
    total = torch.zeros((), requires_grad=True) + sum(
        (y * (torch.randint(2, y.shape, generator=random) * 2 - 1)).sum() for y in results
    )
    found = torch.autograd.grad(total, [*read.values()], materialize_grads=True)
    return [(name, read[name].detach(), own) for name, own in zip(read, found, strict=True)]
