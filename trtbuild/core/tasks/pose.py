"""Keypoints for each box."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.detect import Detect
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.task import Array, Columns, Outputs, rounded

if TYPE_CHECKING:
    from trtbuild.core.images.draw import Sketch


class Pose(Detect):
    name, extra, field, quick_rows = "pose", "keypoints", "keypoints", 10
    metric, overlap = "keypoint", "keypoints"

    def placed(self, own: Outputs, at: Placement) -> dict[str, Any]:
        points = own["keypoints"]
        restored = np.concatenate([at.restore(points[..., :2]), points[..., 2:]], axis=2)
        return super().placed(own, at) | {"keypoints": restored}

    def columns(self, result: Result) -> Columns:
        return super().columns(result) | {"keypoints": rounded(result.keypoints, 3)}

    def draw_row(self, result: Result, row: int, sketch: "Sketch") -> None:
        sketch.pose(np.asarray(result.keypoints)[row])
        super().draw_row(result, row, sketch)

    def extra_size(self, box: Array, extra: Array) -> Any:
        return np.hypot(*(box[2:] - box[:2]))

    def labels_lack(self, annotations: Sequence[Any]) -> str:
        labelled = any(x.keypoints is not None and x.keypoints[:, 2].any() for x in annotations)
        return "" if labelled else "No label has keypoints"

    def scored(self, result: Result, overlap: str) -> dict[str, Any]:
        if result.keypoints is None:
            return super().scored(result, overlap)
        points = result.keypoints[..., :2]
        return {
            "boxes": result.boxes,
            "keypoints": np.dstack([points, np.ones(points.shape[:2], np.float32)]),
        }
