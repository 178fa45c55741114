"""One class for the whole image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .fields import Field
from .task import Array, Outputs, Task

if TYPE_CHECKING:
    from ..images.placement import Placement

PROBABILITIES = "probabilities"


class Classify(Task):
    name, outputs = "classify", (PROBABILITIES,)
    fields = (Field("probabilities", list[float], "`classify` only. Every class's, by label."),)
    has_classes, ranks_classes, quick_rows, shown_rows = True, True, 100, 5
    metric, agreement_metric = "accuracy", "top-1"

    def read(self, outputs: Outputs, index: int, at: Placement) -> dict[str, Any]:
        scores = _probabilities(outputs)[index].astype(np.float32, copy=False)
        labels = np.argsort(-scores, kind="stable").astype(np.int32)
        return {"scores": scores[labels], "labels": labels, "probabilities": scores}

    def answer(self, outputs: Outputs) -> tuple[Any, ...]:
        return ([int(_probabilities(outputs).argmax())],)

    def agreement(self, truth: Sequence[Any], found: Sequence[Any]) -> float:
        return sum(ours == theirs for ours, theirs in zip(found, truth, strict=True)) / len(truth)

    def sensitive(self, outputs: Mapping[str, Any]) -> list[Any]:
        return [outputs["class_logits"].log_softmax(1) * outputs["probabilities"].detach().sqrt()]


def _probabilities(outputs: Outputs) -> Array:
    """An ONNX file's only output may have any name."""
    return outputs[PROBABILITIES if PROBABILITIES in outputs else next(iter(outputs))]
