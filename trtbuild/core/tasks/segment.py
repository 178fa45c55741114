"""A mask for each box: a weighted sum of the image's prototypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.detect import Detect, lack_outlines
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.task import Array, Columns, Outputs


class Segment(Detect):
    name, extra, field, quick_rows = "segment", "mask_coefficients", "_masks", 0
    metric, overlap = "mask", "segm"

    def placed(self, own: Outputs, at: Placement) -> dict[str, Any]:
        from trtbuild.core.images.masks import Masks

        boxes = at.restore(own["bboxes"])
        return {"boxes": boxes, "_masks": Masks(own[self.extra], own["prototypes"], boxes, at)}

    def columns(self, result: Result) -> Columns:
        assert result._masks is not None
        return super().columns(result) | {"mask": result._masks.encoded()}

    def backdrop(self, result: Result, image: Array) -> Array:
        from trtbuild.core.images.draw import tint

        assert result._masks is not None
        return tint(image, result._masks, result.labels.tolist())

    def extra_size(self, box: Array, extra: Array) -> Any:
        return np.sqrt(np.mean(extra**2))

    def labels_lack(self, annotations: Sequence[Any]) -> str:
        return lack_outlines(annotations)

    def scored(self, result: Result, overlap: str) -> dict[str, Any]:
        masks = result._masks if overlap == self.overlap else None  # `result.masks` would hold every bitmap
        return {"boxes": result.boxes, "masks": masks and masks.encoded()}
