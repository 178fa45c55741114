"""One class for the whole image."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.task import Columns, Outputs, Task, caption, records, rounded

if TYPE_CHECKING:
    from trtbuild.core.images.draw import Sketch

PROBABILITIES = "probabilities"


class Classify(Task):
    name, outputs, field = "classify", (PROBABILITIES,), "probabilities"
    ranks_classes, quick_rows, shown_rows = True, 100, 5

    def result(self, outputs: Outputs, index: int, at: Placement, **about: Any) -> Result:
        name = (
            PROBABILITIES if PROBABILITIES in outputs else next(iter(outputs))
        )  # an ONNX file's only output
        scores, no_boxes = outputs[name][index].astype(np.float32, copy=False), np.empty((0, 4), np.float32)
        labels = np.argsort(-scores, kind="stable").astype(np.int32)
        return Result(boxes=no_boxes, scores=scores[labels], labels=labels, probabilities=scores, **about)

    def describe(self, result: Result, columns: Columns) -> dict[str, Any]:
        classes = records({key: column[: self.shown_rows] for key, column in columns.items()})
        return {"detections": [], "classes": classes, "probabilities": rounded(result.probabilities, 5)}

    def draw(self, result: Result, sketch: "Sketch") -> None:
        for row in range(len(result))[: self.shown_rows]:
            sketch.legend(row, *caption(result, row))

    def sensitive(self, outputs: Mapping[str, Any]) -> list[Any]:
        return [outputs["class_logits"].log_softmax(1) * outputs["probabilities"].detach().sqrt()]
