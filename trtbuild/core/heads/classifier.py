"""An image classifier's head: one score for each class."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trtbuild.core.heads.format import IMAGENET, OutputFormat, Tensor, Write

_ACTIVATIONS = ("Softmax", "Sigmoid")


class Classifier(OutputFormat):
    name, task, output = "classifier", "classify", "probabilities"
    layout = "one output of [batch, classes]"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "crop", "zoom": (256 / 224, 256 / 224), **IMAGENET}

    def finish(self, write: Write, raw: Tensor, last_op: str, sigmoid: bool) -> tuple[Tensor, str]:
        scores = write("Flatten", raw, axis=1)
        if last_op in _ACTIVATIONS:
            return scores, "a copy"
        if sigmoid:
            return write("Sigmoid", scores), "the sigmoid"
        return write("Softmax", scores, axis=1), "the softmax"

    def count_classes(
        self, shapes: Mapping[str, tuple[int, ...]], last_op: str, size: tuple[int, int]
    ) -> int | None:
        is_ready = len(shapes) == 1 and last_op in _ACTIVATIONS
        scores = next(iter(shapes.values())) if is_ready else shapes.get(self.output, ())
        is_flat = all(side == 1 for shape in shapes.values() for side in shape[2:])
        return scores[1] if len(scores) == 2 and is_flat else None
