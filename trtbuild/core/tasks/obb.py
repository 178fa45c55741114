"""Rotated boxes: an angle for each box."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.core.images.boxes import gaussian_iou
from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.detect import Detect, lack_outlines
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.task import Array, Columns, Outputs, caption, rounded

if TYPE_CHECKING:
    from trtbuild.core.images.draw import Sketch


class Obb(Detect):
    name, extra, field, quick_rows = "obb", "angles", "angles", 30
    metric, overlap = "rotated_box", "rotated"

    def placed(self, own: Outputs, at: Placement) -> dict[str, Any]:
        return {"boxes": at.restore(own["bboxes"], clip=False), "angles": own["angles"]}

    def columns(self, result: Result) -> Columns:
        turns = {"angle": rounded(result.angles, 5), "corners": rounded(result.corners, 3)}
        return super().columns(result) | turns

    def draw_row(self, result: Result, row: int, sketch: "Sketch") -> None:
        sketch.turned_box(np.asarray(result.corners)[row], *caption(result, row))

    def overlaps(self, these: Outputs, those: Outputs) -> Array:
        return gaussian_iou(these["bboxes"], these["angles"], those["bboxes"], those["angles"])

    def labels_lack(self, annotations: Sequence[Any]) -> str:
        """Among rotated boxes, a plain one is turned by 0."""
        return "" if any(x.mask or x.polygons for x in annotations) else lack_outlines(annotations)

    def scored(self, result: Result, overlap: str) -> dict[str, Any]:
        if (corners := result.corners) is None:
            return super().scored(result, overlap)
        return {"boxes": np.hstack([corners.min(axis=1), corners.max(axis=1)]), "corners": corners}
