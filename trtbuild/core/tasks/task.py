"""What the rest of the library asks of a task."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.results import Result

if TYPE_CHECKING:
    from trtbuild.core.images.draw import Sketch

Array = NDArray[Any]
Outputs = Mapping[str, Array]
Columns = dict[str, Sequence[Any]]


class Task:
    name: str
    outputs: tuple[str, ...] = ()
    """Those that tell a model of this task, before or after NMS."""
    field = ""
    """The field of `Result` that only this task sets."""
    per_row: tuple[str, ...] = ("scores", "labels")
    """The fields of `Result` that `filter` cuts."""
    shown_rows: int | None = None
    """How many are drawn and printed, if not all."""
    has_boxes = False
    """So the NMS options apply, and it is scored by mAP."""
    ranks_classes = False
    """It has one score for each class, and is scored by top-1."""
    quick_rows = 0
    """Making the JSON of this many rows takes less time than handing them to a thread."""

    def gives_results(self, manifest: Manifest) -> bool:
        """False for an engine whose outputs are raw tensors."""
        return True

    def result(self, outputs: Outputs, index: int, at: Placement, **about: Any) -> Result:
        """One item of an engine's batch, in its image's own pixels. `about` has the fields that all share."""
        raise NotImplementedError

    def losses(self, outputs: Outputs, index: int, manifest: Manifest) -> list[str]:
        """Notes on what the plan may have left out of one item's outputs."""
        return []

    def columns(self, result: Result) -> Columns:
        """The JSON of each row, by key."""
        return {"score": rounded(result.scores, 5), "label": result.labels.tolist(), "name": result.names}

    def describe(self, result: Result, columns: Columns) -> dict[str, Any]:
        """Its part of the result's JSON."""
        return {"detections": records(columns)}

    def backdrop(self, result: Result, image: Array) -> Array:
        return image

    def draw(self, result: Result, sketch: "Sketch") -> None:
        """On top of `backdrop`."""

    def answer(self, outputs: Outputs) -> tuple[Any, ...]:
        """What an 8-bit model must agree on for one image. It ends in the labels."""
        return ([int(outputs[self.outputs[0]].argmax())],)

    def sensitive(self, outputs: Mapping[str, Any]) -> list[Any]:
        """Torch tensors, from the outputs before NMS, whose squared change is the harm that 8 bits do."""
        return [outputs[name] for name in self.outputs]


def rounded(values: Any, digits: int) -> Any:
    return values.astype(float).round(digits).tolist()


def records(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def caption(result: Result, row: int) -> tuple[str, int]:
    """Its text, and the label that colours it."""
    label = int(result.labels[row])
    ids = result.track_ids
    track = f"#{ids[row]} " if ids is not None and ids[row] >= 0 else ""
    return f"{track}{result.class_names[label]} {result.scores[row]:.2f}", label
