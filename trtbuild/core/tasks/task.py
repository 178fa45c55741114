"""`Task`, the base class that says what the rest of the library asks of each kind of model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .fields import Array as Array
from .fields import Field

if TYPE_CHECKING:
    from ..bundle.manifest import Manifest
    from ..images.draw import Sketch
    from ..images.placement import Placement
    from .results import Result

Outputs = Mapping[str, Array]
NO_ROWS: dict[str, Any] = {
    "boxes": np.empty((0, 4), np.float32),
    "scores": np.empty(0, np.float32),
    "labels": np.empty(0, np.int32),
}
_MOST_COMPARED = 1 << 16


class Task:
    name: str
    outputs: tuple[str, ...] = ()
    """The names of the outputs by which a model of this task is recognised, before or after NMS."""
    fields: tuple[Field, ...] = ()
    """What it adds to `Result`. A result is of this task if the first of them is set."""
    shown_rows: int | None = None
    """How many are drawn, printed and put in the JSON, if not all."""
    has_boxes = False
    """Each row has a box, so the NMS options apply and it is scored by mAP."""
    has_classes = False
    """It has no boxes, and each row is a class."""
    ranks_classes = False
    """It has one score for each class, and is scored by top-1."""
    agreement_metric = "1 - relative RMS error"
    """What `agreement` measures."""
    quick_rows = -1
    """Making the JSON of this many rows takes less time than handing them to a thread. -1 is never."""
    metric = ""
    """What evaluation calls its figures, if it has any."""
    layout = ""
    """Its only output, in words. With this, `head=NAME` makes any model with such an output one of this task."""
    usual_outputs: tuple[str, ...] = ()
    """What exporters call that output, in a model that has several."""

    def width(self, shape: tuple[int, ...]) -> int | None:
        """How many channels an output of this shape has, or `None` if it does not have the `layout`."""
        return shape[1] if len(shape) == 2 else None

    def classes(self, names: Sequence[Any] | None, width: int) -> tuple[Sequence[Any] | None, int]:
        """The names by label and how many there must be, from those given for an output of this width."""
        return names, width if self.has_boxes or self.has_classes else 0

    def value(self, result: Result) -> Any:
        """That of its first field."""
        return getattr(result, self.fields[0].name)

    def gives_results(self, manifest: Manifest) -> bool:
        """False for an engine whose outputs are raw tensors."""
        return True

    def read(self, outputs: Outputs, index: int, at: Placement) -> dict[str, Any]:
        """The fields of `Result` for one item of a batch, in its image's own pixels. Rows may be left out."""
        raise NotImplementedError

    def pruned(self, result: Result, manifest: Manifest) -> Result:
        """Without the rows that the model's own tool leaves out."""
        return result

    def losses(self, outputs: Outputs, index: int, manifest: Manifest) -> list[str]:
        """Notes on what the plan may have left out of one item's outputs."""
        return []

    def backdrop(self, result: Result, image: Array) -> Array:
        """The image that `draw` draws on."""
        return image

    def draw(self, result: Result, sketch: Sketch) -> None:
        """Add the result's shapes and captions."""
        for row in range(len(result))[: self.shown_rows]:
            sketch.legend(row, *caption(result, row))
        if not self.has_classes and (text := self.summary(result)):
            sketch.legend(0, text, 0)

    def summary(self, result: Result) -> str:
        """A result in a few words: here, its best row."""
        return f"{result.names[0]} {result.scores[0]:.3f}" if len(result) else ""

    def answer(self, outputs: Outputs) -> tuple[Any, ...]:
        """The part of one image's outputs on which a quantised model must agree. The labels come last."""
        flat = [outputs[name].reshape(-1) for name in self.outputs or outputs]
        picked = np.random.default_rng(0).random(_MOST_COMPARED)
        return tuple(y if y.size <= len(picked) else y[(picked * y.size).astype(int)] for y in flat)

    def agreement(self, truth: Sequence[Any], found: Sequence[Any]) -> float:
        """From each sample's `answer` in FP32 and in 8 bits. 1 is the best. The worst output counts."""
        errors = [0.0]
        for theirs, ours in zip(zip(*truth, strict=True), zip(*found, strict=True), strict=True):
            expected, actual = np.concatenate(theirs), np.concatenate(ours)
            if expected.size and expected.dtype.kind == "f":
                error = np.sqrt(np.mean((actual.astype(float) - expected) ** 2))
                errors.append(error / max(expected.std(dtype=float), 1e-12))
            elif expected.size:
                errors.append(np.mean(actual != expected))
        return float(1 - np.nan_to_num(errors, nan=1).clip(max=1).max())

    def most_disagreement(self, rms: float, share: float) -> float | None:
        """Verification's limit for 1 - `agreement`, from those for a tensor's error and for answers that differ."""
        return None

    def sensitive(self, outputs: Mapping[str, Any]) -> list[Any]:
        """Torch tensors, from the outputs before NMS, whose squared change measures a layer's quantisation error."""
        return [outputs[name] for name in self.outputs]


class Tensors(Task):
    """A model that takes and gives raw tensors."""

    name = "tensors"

    def gives_results(self, manifest: Manifest) -> bool:
        return False


def caption(result: Result, row: int) -> tuple[str, int]:
    """A row's text, and the label that colours it."""
    label = int(result.labels[row])
    ids = result.track_ids
    track = f"#{ids[row]} " if ids is not None and ids[row] >= 0 else ""
    second = result.secondary[row] if result.secondary else None
    kind = f", {caption(second, 0)[0]}" if second and second.probabilities is not None else ""
    return f"{track}{result.class_names[label]} {result.scores[row]:.2f}{kind}", label
