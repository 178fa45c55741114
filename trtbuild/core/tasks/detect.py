"""Upright boxes. The tasks that give more for each box build on this one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..images.boxes import pairwise_iou
from .task import Array, Outputs, Task, caption

if TYPE_CHECKING:
    from ..bundle.manifest import Manifest
    from ..images.draw import Sketch
    from ..images.placement import Placement
    from .results import Result

_EDGE_WEIGHT = 6  # an edge that moves by 1% of its box counts about as a score that moves by 0.02


class Detect(Task):
    """A box, a score and a label for each object."""

    name, has_boxes, quick_rows = "detect", True, 100
    agreement_metric = "mAP50-95"
    extra = ""
    """The output that each box has beside its score and label."""
    metric, overlap = "box", "bbox"
    """What evaluation calls its mAP, and which of the evaluator's overlaps that uses."""

    def __init__(self) -> None:
        self.outputs = ("bboxes", "scores", self.extra) if self.extra else ("bboxes", "scores")

    def gives_results(self, manifest: Manifest) -> bool:
        return manifest.options.nms != "none"

    def read(self, outputs: Outputs, index: int, at: Placement) -> dict[str, Any]:
        own = self.kept(outputs, index)
        whole = {name: y[index] for name, y in outputs.items() if name not in own}
        return {"scores": own["scores"], "labels": own["labels"], **self.placed(own | whole, at)}

    def losses(self, outputs: Outputs, index: int, manifest: Manifest) -> list[str]:
        """Warn if the plan's NMS may have run out of candidates. It gives no count, so go by the detections."""
        covered = manifest.objects_covered
        if covered is None or not covered <= outputs["num_dets"][index, 0] < manifest.options.max_det:
            return []
        return [
            f"Some objects may be missing: the NMS in this plan sees the best {manifest.options.max_candidates:,} "
            f"candidates, enough for about {covered} objects. Rebuild with nms=auto, or a higher max_candidates."
        ]

    def kept(self, outputs: Outputs, index: int) -> dict[str, Array]:
        """One item's detections, without their padding."""
        count = int(outputs["num_dets"][index, 0])
        return {name: outputs[name][index, :count] for name in (*self.outputs, "labels")}

    def placed(self, own: Outputs, at: Placement) -> dict[str, Any]:
        """The fields of `Result` that are in the image's pixels, from one item's outputs."""
        return {"boxes": at.restore(own["bboxes"])}

    def draw(self, result: Result, sketch: Sketch) -> None:
        for row in reversed(range(len(result))):  # the best ends up on top
            self.draw_row(result, row, sketch)

    def draw_row(self, result: Result, row: int, sketch: Sketch) -> None:
        sketch.box(result.boxes[row], *caption(result, row))

    def overlaps(self, these: Outputs, those: Outputs) -> Array:
        """The IoU of each pair of detections, as NMS measures it."""
        return pairwise_iou(these["bboxes"], those["bboxes"])

    def extra_size(self, box: Array, extra: Array) -> Any:
        """What verification measures the error of one detection's extra against."""
        return 1

    def answer(self, outputs: Outputs) -> tuple[Any, ...]:
        own = self.kept(outputs, 0)
        return own["bboxes"], own["scores"], own["labels"]

    def agreement(self, truth: Sequence[Any], found: Sequence[Any]) -> float:
        from ..average_precision import box_map  # the client lacks it

        return box_map([(boxes, labels) for boxes, _, labels in truth], found).map50_95

    def sensitive(self, outputs: Mapping[str, Any]) -> list[Any]:
        boxes, scores = outputs["bboxes"], outputs["scores"].detach()
        sizes = (boxes[..., 2:] - boxes[..., :2]).detach().abs().clamp(min=1).repeat(1, 1, 2)
        return [  # the roots make this a divergence, in which weak detections count too
            outputs["class_logits"] * (scores * (1 - scores)).sqrt(),
            boxes / sizes * _EDGE_WEIGHT * scores.amax(2, keepdim=True).sqrt(),
        ]

    def labels_lack(self, annotations: Sequence[Any]) -> str:
        """Why a dataset's labels do not allow `metric`, if they do not."""
        return ""

    def scored(self, result: Result, overlap: str) -> dict[str, Any]:
        """What the evaluator needs beside the scores and labels."""
        return {"boxes": result.boxes}


def lack_outlines(annotations: Sequence[Any]) -> str:
    count = sum(not (x.mask or x.polygons) for x in annotations)
    return f"{count} of the {len(annotations)} labels have no outline" if count else ""
