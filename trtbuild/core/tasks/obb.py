"""Rotated boxes: an angle for each box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..images.boxes import boxes_around, gaussian_iou
from .detect import Detect, lack_outlines
from .fields import Array, Column
from .task import Outputs, caption

if TYPE_CHECKING:
    from ..images.draw import Sketch
    from ..images.placement import Placement
    from .results import Result


class Obb(Detect):
    name, extra, quick_rows = "obb", "angles", 30
    fields = (
        Column("angles", float, "`obb` only. Radians, clockwise about the box's centre.", key="angle"),
        Column("corners", list[tuple[float, float]], "`obb` only. Four of x, y.", digits=3, derived=True),
    )
    metric, overlap = "rotated_box", "rotated"

    def placed(self, own: Outputs, at: Placement) -> dict[str, Any]:
        return {"boxes": at.restore(own["bboxes"], clip=False), "angles": own["angles"]}

    def draw_row(self, result: Result, row: int, sketch: Sketch) -> None:
        sketch.turned_box(np.asarray(result.corners)[row], *caption(result, row))

    def overlaps(self, these: Outputs, those: Outputs) -> Array:
        return gaussian_iou(these["bboxes"], these["angles"], those["bboxes"], those["angles"])

    def labels_lack(self, annotations: Sequence[Any]) -> str:
        """Among rotated boxes, a plain one is turned by 0."""
        return "" if any(x.mask or x.polygons for x in annotations) else lack_outlines(annotations)

    def scored(self, result: Result, overlap: str) -> dict[str, Any]:
        if (corners := result.corners) is None:
            return super().scored(result, overlap)
        return {"boxes": boxes_around(corners), "corners": corners}
