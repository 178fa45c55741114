"""Average precision as COCO defines it, computed by faster-coco-eval."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import ArrayLike, NDArray

from trtbuild.core.images.polygons import convex_overlap

Overlap = str
"""`bbox`, `segm`, `keypoints` or `rotated`."""
Rle = dict[str, Any]
RECALLS = np.linspace(0, 1, 101)
_PERSON_KEYPOINTS = 17


@dataclass(frozen=True, eq=False)
class Objects:
    """What is in one image, or what was found in it. Everything is in the image's pixels."""

    boxes: NDArray[Any]
    """[n, 4]: x1, y1, x2, y2."""
    labels: NDArray[Any]
    scores: NDArray[Any] | None = None
    masks: Sequence[Rle] | None = None
    keypoints: NDArray[Any] | None = None
    """[n, P, 3]: x, y, and above 0 where the point is labelled."""
    corners: NDArray[Any] | None = None
    """[n, 4, 2]: rotated boxes, whose corners go round in order."""
    areas: NDArray[Any] | None = None
    """What keypoint distances are measured against. Default: the boxes' areas."""
    crowd: NDArray[np.bool_] | None = None
    """Regions that need not be found, and in which a detection is not a mistake."""


@dataclass(frozen=True, eq=False)
class ClassScores:
    objects: int
    ap50_95: float
    ap50: float
    precision: NDArray[np.float64]
    """At each of `RECALLS`, for an overlap of 0.5."""


@dataclass(frozen=True, eq=False)
class Scores:
    classes: Mapping[int, ClassScores]
    """By label. A class with no true object has no average precision, and is left out."""

    @property
    def objects(self) -> int:
        """How many true objects there were. With none, both means are 0."""
        return sum(scores.objects for scores in self.classes.values())

    @property
    def map50_95(self) -> float:
        return fmean([scores.ap50_95 for scores in self.classes.values()] or [0])

    @property
    def map50(self) -> float:
        return fmean([scores.ap50 for scores in self.classes.values()] or [0])


def box_map(
    truth: Iterable[tuple[ArrayLike, ArrayLike]], found: Iterable[tuple[ArrayLike, ArrayLike, ArrayLike]]
) -> Scores:
    """For each image, `truth` has (boxes, labels) and `found` has (boxes, scores, labels)."""
    return average_precision(
        [Objects(np.reshape(boxes, (-1, 4)), np.asarray(labels)) for boxes, labels in truth],
        [
            Objects(np.reshape(boxes, (-1, 4)), np.asarray(labels), np.asarray(scores))
            for boxes, scores, labels in found
        ],
    )


def average_precision(
    truth: Sequence[Objects], found: Sequence[Objects], overlap: Overlap = "bbox"
) -> Scores:
    """One class at a time: the evaluator wants a dict for each object, and a dataset has millions."""
    images_with: dict[int, list[tuple[Objects, Objects]]] = defaultdict(list)
    for pair in zip(truth, found, strict=True):
        for label in {*pair[0].labels.tolist(), *pair[1].labels.tolist()}:
            images_with[int(label)].append(pair)
    classes = {label: _score_class(pairs, label, overlap) for label, pairs in sorted(images_with.items())}
    return Scores({label: scores for label, scores in classes.items() if scores})


def _score_class(
    pairs: Sequence[tuple[Objects, Objects]], label: int, overlap: Overlap
) -> ClassScores | None:
    truth, found = (_as_coco(side, label, overlap) for side in zip(*pairs, strict=True))
    counted = [x for x in truth.anns.values() if not x["iscrowd"] and x.get("num_keypoints") != 0]
    if not counted:
        return None
    if overlap == "rotated":
        evaluator = _RotatedEvaluator(truth, found, "bbox")
    else:
        evaluator = COCOeval_faster(truth, found, overlap, rle_iou_max_workers=1)
    settings = evaluator.params
    settings.areaRng, settings.areaRngLbl = settings.areaRng[:1], settings.areaRngLbl[:1]
    settings.maxDets = [max(len(found.anns), 1)]  # COCO's own 100 would cap the score of dense scenes
    if overlap == "keypoints" and (points := len(counted[0]["keypoints"]) // 3) != _PERSON_KEYPOINTS:
        settings.kpt_oks_sigmas = np.full(points, 1 / points)
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][:, :, 0, 0, 0]  # overlap threshold, recall
    return ClassScores(len(counted), float(precision.mean()), float(precision[0].mean()), precision[0].copy())


def _as_coco(arrays: Sequence[Objects], label: int, overlap: Overlap) -> COCO:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, objects in enumerate(arrays, 1):
        height, width = objects.masks[0]["size"] if objects.masks else (0, 0)
        images.append({"id": number, "height": height, "width": width})
        for index in np.flatnonzero(objects.labels == label).tolist():
            place = {"id": len(annotations) + 1, "image_id": number, "category_id": 1}
            annotations.append(place | _describe(objects, index, overlap))
    return COCO({"images": images, "annotations": annotations, "categories": [{"id": 1}]})


def _describe(objects: Objects, index: int, overlap: Overlap) -> dict[str, Any]:
    left, top, right, bottom = objects.boxes[index].tolist()
    width, height = max(right - left, 0), max(bottom - top, 0)
    annotation: dict[str, Any] = {
        "bbox": [float(left), float(top), float(width), float(height)],
        "area": float(width * height if objects.areas is None else objects.areas[index]),
        "iscrowd": 0 if objects.crowd is None else int(objects.crowd[index]),
    }
    if objects.scores is not None:
        annotation["score"] = float(objects.scores[index])
    if overlap == "segm" and objects.masks is not None:
        annotation["segmentation"] = objects.masks[index]
    if overlap == "keypoints" and objects.keypoints is not None:
        annotation["keypoints"] = objects.keypoints[index].ravel().tolist()
        annotation["num_keypoints"] = int(np.count_nonzero(objects.keypoints[index, :, 2] > 0))
    if overlap == "rotated" and objects.corners is not None:
        corners = objects.corners[index]
        annotation["corners"] = corners.tolist()
        annotation["bbox"] = [*corners.min(axis=0).tolist(), *np.ptp(corners, axis=0).tolist()]
    return annotation


class _RotatedEvaluator(COCOeval_faster):  # type: ignore[misc]
    """Overlaps by geometry: as masks, the small objects of aerial images would be a few coarse pixels."""

    def computeIoU(self, image: int, category: int) -> Any:
        overlaps = super().computeIoU(image, category)  # of the upright boxes around them, best score first
        truth = self.gt_dataset.get(image, category)
        found = sorted(self.dt_dataset.get(image, category), key=lambda x: -x["score"])
        for row, column in np.argwhere(overlaps):
            ours, theirs = found[row], truth[column]
            overlaps[row, column] = convex_overlap(
                ours["corners"], theirs["corners"], crowd=theirs["iscrowd"]
            )
        return overlaps
