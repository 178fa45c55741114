"""A result in other tools' formats."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from trtbuild.core.errors import InputError
from trtbuild.core.images.boxes import boxes_around
from trtbuild.core.images.decode import Pixels
from trtbuild.core.images.draw import check_size
from trtbuild.core.images.image import Window
from trtbuild.core.tasks.fields import Array, rounded, rows_of
from trtbuild.core.tasks.pose import is_visible
from trtbuild.core.tasks.results import Result

_LABELLED = 2  # COCO's and YOLO's flag for a keypoint that can be seen


def coco_annotations(
    result: Result, image_id: int | str, category_ids: Sequence[int] | Mapping[int, int] | None
) -> list[dict[str, Any]]:
    boxes, labels = _upright_boxes(result, "COCO JSON"), result.labels.tolist()
    try:
        categories = labels if category_ids is None else [int(category_ids[label]) for label in labels]
    except LookupError:
        raise InputError("category_ids must have an id for each of the model's labels.") from None
    columns: dict[str, Sequence[Any]] = {
        "image_id": [image_id] * len(result),
        "category_id": categories,
        "bbox": rounded(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), 3),
        "score": rounded(result.scores, 5),
        "area": rounded((result.boxes[:, 2:] - result.boxes[:, :2]).prod(axis=1), 3),
        "iscrowd": [0] * len(result),
    }
    if result._masks is not None:
        columns |= {"segmentation": result._masks.encoded(), "area": result._masks.areas()}
    if result.corners is not None:
        columns["segmentation"] = rounded(result.corners.reshape(-1, 1, 8), 3)
    if result.keypoints is not None:
        points = _flagged(result.keypoints)
        columns["keypoints"] = [rounded(own.ravel(), 3) for own in points]
        columns["num_keypoints"] = np.count_nonzero(points[..., 2], axis=1).tolist()
    if result.track_ids is not None:
        columns["track_id"] = result.track_ids.tolist()
    return rows_of(columns)


def yolo_lines(result: Result, scores: bool) -> str:
    boxes, size = _upright_boxes(result, "A YOLO label file"), np.array([result.width, result.height])
    corners, lines = result.corners, []
    points = None if result.keypoints is None else _flagged(result.keypoints) / (*size, 1)
    for row, (low, high) in enumerate(boxes.reshape(-1, 2, 2) / size):
        if result._masks is not None:
            outline = result._masks.outline(row) / size
            values = outline if len(outline) else np.array([low, (high[0], low[1]), high, (low[0], high[1])])
        elif corners is not None:
            values = corners[row] / size
        else:
            values = np.append((low + high) / 2, high - low)
        if result.keypoints is not None and points is not None:
            values = np.append(values, points[row, :, : result.keypoints.shape[2]])
        numbers = [*values.ravel().tolist(), *[float(result.scores[row])] * scores]
        lines.append(" ".join([str(result.labels[row]), *(f"{round(x, 6):g}" for x in numbers)]) + "\n")
    return "".join(lines)


def crops(result: Result, image: Pixels) -> list[Pixels]:
    _upright_boxes(result, "A crop")
    check_size(image, result.height, result.width, "the result is for")
    if result.angles is not None:
        return [_levelled(image, *own) for own in zip(result.boxes, result.angles.tolist(), strict=True)]
    return [np.array(image[x.top : x.bottom, x.left : x.right]) for x in crop_windows(result)]


def crop_windows(result: Result) -> list[Window]:
    """The whole pixels that each upright box touches, and at least one."""
    size = np.array([result.width, result.height])
    lows = np.floor(result.boxes[:, :2]).clip(0, size - 1).astype(int)
    highs = np.ceil(result.boxes[:, 2:]).clip(lows + 1, size).astype(int)
    return [Window(*corners) for corners in np.hstack([lows, highs]).tolist()]


def supervision_detections(result: Result) -> Any:
    boxes = _upright_boxes(result, "supervision's Detections")
    try:
        from supervision import Detections
    except ImportError as error:
        raise InputError(f"supervision does not import ({error}). Run: pip install supervision") from error
    data = {
        "class_name": np.array(result.names, str),
        "xyxyxyxy": result.corners,
        "keypoints": result.keypoints,
    }
    return Detections(
        xyxy=boxes.copy(),
        mask=None if result._masks is None else result._masks.dense(),
        confidence=result.scores.copy(),
        class_id=result.labels.astype(int),
        tracker_id=None if result.track_ids is None else result.track_ids.copy(),
        data={key: column.copy() for key, column in data.items() if column is not None},
    )


def _upright_boxes(result: Result, wanted: str) -> Array:
    if not (task := result._tasks[-1]).has_boxes or len(result.boxes) != len(result):
        kind = "a classifier" if task.ranks_classes else "this model"
        raise InputError(f"{wanted} needs boxes, and {kind} gives none.")
    return result.boxes if (corners := result.corners) is None else boxes_around(corners)


def _flagged(keypoints: Array) -> Array:
    """[n, P, 3], with a flag in place of the probability."""
    return np.dstack([keypoints[..., :2], _LABELLED * is_visible(keypoints)])


def _levelled(image: Pixels, box: Array, angle: float) -> Pixels:
    """What a rotated box holds, turned back. Beyond the image it is black."""
    size = np.maximum(np.round(box[2:] - box[:2]), 1).astype(int)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    origin = (box[:2] + box[2:] - 1) / 2 - turn @ (size - 1) / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(image, np.column_stack([turn, origin]), size.tolist(), flags=flags))
