"""A value for each pixel: its distance, or the inverse, in the model's own unit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .maps import Map, MapField, MapTask, finite_range
from .task import Outputs

if TYPE_CHECKING:
    from .results import Result


class Depth(MapTask):
    name, outputs = "depth", ("depth",)
    fields = (MapField("depth", Map, "`depth` only. Each pixel's value, in the model's own unit."),)
    layout = "a first output of [batch, rows, columns] or [batch, 1, rows, columns] that covers the input"
    usual_outputs = ("predicted_depth",)
    agreement_metric = "depth agreement"

    def summary(self, result: Result) -> str:
        return "depth from {:.3g} to {:.3g}".format(*finite_range(self.value(result)))

    def answer(self, outputs: Outputs) -> tuple[Any, ...]:
        return ([outputs["depth"][0].astype(np.float32)],)

    def agreement(self, truth: Sequence[Any], found: Sequence[Any]) -> float:
        """1 less the mean error, as a share of the mean depth. An inverse depth is 0 in the sky."""
        pairs = zip(truth, found, strict=True)
        errors = [np.abs(b - a).mean() / (np.abs(a).mean() or 1) for ((a,),), ((b,),) in pairs]
        return max(1 - float(np.mean(errors)), 0)

    def most_disagreement(self, rms: float, share: float) -> float:
        return rms
