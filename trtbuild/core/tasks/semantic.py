"""A class for each pixel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .maps import Map, MapField, MapTask, planes
from .task import Array, Outputs

if TYPE_CHECKING:
    from ..images.placement import Placement
    from .results import Result

_TIE = 1e-3  # of the largest score: about one of FP16's steps


class Semantic(MapTask):
    """Its rows are the classes in the mask, largest first. A row's score is its share of the pixels."""

    name, outputs = "semantic", ("semantic_scores",)
    fields = (MapField("semantic_mask", Map, "`semantic` only. Each pixel's label."),)
    layout = "a first output of [batch, classes, rows, columns] that covers the input"
    has_classes, metric, agreement_metric = True, "semantic", "pixel agreement"

    def classes(self, names: Sequence[Any] | None, width: int) -> tuple[Sequence[Any] | None, int]:
        """One channel tells its class from the background."""
        if width == 1 and len(own := names or ["foreground"]) == 1:
            names = ["background", *own]
        return names, max(width, 2)

    def read(self, outputs: Outputs, index: int, at: Placement) -> dict[str, Any]:
        import cv2

        mask = super().read(outputs, index, at)["semantic_mask"]
        bins = int(mask.max()) + 1
        counts = cv2.calcHist([mask], [0], None, [bins], [0, bins]).ravel()
        labels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].astype(np.int32)
        return {"semantic_mask": mask, "labels": labels, "scores": counts[labels] / np.float32(mask.size)}

    def backdrop(self, result: Result, image: Array) -> Array:
        tinted = super().backdrop(result, image)
        plain = [
            label for label, name in enumerate(result.class_names) if name.strip("_").lower() == "background"
        ]
        return np.where(np.isin(self.value(result), plain)[..., None], image, tinted)

    def summary(self, result: Result) -> str:
        shares = [f"{name} {share:.0%}" for name, share in zip(result.names, result.scores, strict=True)]
        return ", ".join(shares[:5] + ["..."] * (len(shares) > 5))

    def answer(self, outputs: Outputs) -> tuple[Any, ...]:
        """Which cells are ties, and each one's label."""
        scores = planes(outputs[self.outputs[0]][0]).astype(np.float32)
        scores = scores if len(scores) > 1 else np.concatenate([np.zeros_like(scores), scores])
        second, best = np.partition(scores, -2, axis=0)[-2:]
        return best - second < _TIE * np.abs(scores).max(), [scores.argmax(0).astype(np.uint16)]

    def agreement(self, truth: Sequence[Any], found: Sequence[Any]) -> float:
        pairs = zip(truth, found, strict=True)
        return float(np.mean([np.mean((a == b) | is_tied) for (is_tied, (a,)), (_, (b,)) in pairs]))

    def most_disagreement(self, rms: float, share: float) -> float:
        return share
