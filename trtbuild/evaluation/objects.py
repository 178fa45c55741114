"""Labels and results as the evaluator takes them: in pixels, and with masks run-length encoded."""

from typing import Any

import cv2
import numpy as np
from faster_coco_eval import mask as rle
from numpy.typing import NDArray

from trtbuild.core.average_precision import Objects, Overlap, Rle
from trtbuild.core.errors import InputError
from trtbuild.evaluation.dataset import Annotation, Example

_BODY_SHARE_OF_BOX = 0.53  # the usual stand-in for a person's area, where there is no mask
_ANY_SIDE = 64
NOTHING = Objects(np.empty((0, 4)), np.empty(0, int), np.empty(0))


def true_objects(example: Example, height: int, width: int, overlap: Overlap) -> Objects:
    annotations = example.annotations
    for size in (example.size, *(tuple(x.mask["size"]) for x in annotations if x.mask)):
        if size and size != (height, width):
            raise InputError(
                f"{example.image} is {width}x{height} when upright, and its labels are for {size[1]}x{size[0]}."
            )
    scale = np.array([1, 1] if example.in_pixels else [width, height])
    boxes = np.reshape([x.box for x in annotations], (-1, 4)) * np.tile(scale, 2)
    extras: dict[str, Any] = {}
    if overlap == "segm":
        extras["masks"] = [x.mask or _filled(x, scale, height, width) for x in annotations]
    elif overlap == "rotated":
        extras["corners"] = np.reshape([_rectangle(x, scale) for x in annotations], (-1, 4, 2))
    elif overlap == "keypoints" and annotations:
        unlabelled = np.zeros((1, 3))
        points = [unlabelled if x.keypoints is None else x.keypoints * [*scale, 1] for x in annotations]
        guesses = _BODY_SHARE_OF_BOX * np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
        extras["keypoints"] = np.array(np.broadcast_arrays(*points))
        extras["areas"] = np.array([x.area or guess for x, guess in zip(annotations, guesses, strict=True)])
    labels, crowd = np.array([x.label for x in annotations]), np.array([x.crowd for x in annotations])
    return Objects(boxes, labels, crowd=crowd, **extras)


def missed_objects(example: Example, overlap: Overlap) -> Objects:
    """The labels of an image that was not scored. Nothing is matched with them, so their shapes do not matter."""
    shapeless = [Annotation(x.label, keypoints=x.keypoints, crowd=x.crowd) for x in example.annotations]
    return true_objects(Example(example.image, shapeless), _ANY_SIDE, _ANY_SIDE, overlap)


def _outlines(annotation: Annotation, scale: NDArray[Any]) -> list[NDArray[Any]]:
    """A crowd region may have only a box, which then stands for its outline."""
    left, top, right, bottom = annotation.box
    box = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    return [polygon * scale for polygon in [x for x in annotation.polygons if len(x) >= 3] or [box]]


def _filled(annotation: Annotation, scale: NDArray[Any], height: int, width: int) -> Rle:
    polygons = [polygon.astype(float).ravel().tolist() for polygon in _outlines(annotation, scale)]
    return dict(rle.merge(rle.frPyObjects(polygons, height, width)))


def _rectangle(annotation: Annotation, scale: NDArray[Any]) -> NDArray[Any]:
    """The smallest rectangle around the outline, which is what a model is trained to find."""
    return cv2.boxPoints(cv2.minAreaRect(np.vstack(_outlines(annotation, scale)).astype(np.float32)))
