"""Keypoints for each box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .detect import Detect
from .fields import Array, Column, floats
from .task import Outputs

if TYPE_CHECKING:
    from ..images.draw import Sketch
    from ..images.placement import Placement
    from .matching import Pieces
    from .results import Result

VISIBLE = 0.5
_Point: Any = floats(2, 3)
_ABOUT = "`pose` only. x, y and, if the model gives it, the probability that it is visible."


def is_visible(keypoints: Array) -> Array:
    """For each point. One without a probability is visible."""
    return np.asarray((keypoints[..., 2:] >= VISIBLE).all(axis=-1))


class Keypoints(Column):
    def merged(self, tiles: Sequence[Any], pieces: Pieces, objects: Sequence[Sequence[int]]) -> Any:
        """A tile guesses at points beyond its border, so take each from the piece that has it furthest inside."""
        every = np.concatenate(tiles)[pieces.rows]
        every[..., :2] += np.array(pieces.windows, np.float32)[pieces.owners, None, :2]
        found = every[[own[0] for own in objects]]
        for row, own in enumerate(objects):
            if len(own) > 1:
                points, boxes = every[own], pieces.boxes[own][:, None]
                depths = np.dstack([points[..., :2] - boxes[..., :2], boxes[..., 2:] - points[..., :2]])
                depths = np.where(pieces.cut_sides[own][:, None], depths, np.inf).min(axis=2)
                chosen = np.lexsort((depths, is_visible(points) & (depths > 0)), axis=0)[-1]
                found[row] = points[chosen, np.arange(points.shape[1])]
        return found


class Pose(Detect):
    name, extra, quick_rows = "pose", "keypoints", 10
    fields = (Keypoints("keypoints", list[_Point], _ABOUT, digits=3),)
    metric, overlap = "keypoint", "keypoints"

    def placed(self, own: Outputs, at: Placement) -> dict[str, Any]:
        points = own["keypoints"]
        restored = np.concatenate([at.restore(points[..., :2]), points[..., 2:]], axis=2)
        return super().placed(own, at) | {"keypoints": restored}

    def draw_row(self, result: Result, row: int, sketch: Sketch) -> None:
        points = np.asarray(result.keypoints)[row]
        sketch.pose(points[:, :2], is_visible(points))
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
        flags = np.ones(points.shape[:2], np.float32)
        return {"boxes": result.boxes, "keypoints": np.dstack([points, flags])}
