"""What a model found in one picture."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.bundle.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.vision.decode import ImageInput, Picture, read_image
from trtbuild.vision.draw import Sketch, tint
from trtbuild.vision.letterbox import Placement
from trtbuild.vision.masks import Masks

TOP_CLASSES = 5
_FIRST_FRAME = "The file has several frames or pages, and only the first was used."
_CORNER_SIGNS = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)], np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """Detections, or a classifier's classes, best first. What belongs to another task is `None`."""

    boxes: NDArray[np.float32]
    """[n, 4]: x1, y1, x2, y2 in the upright picture's own pixels, before any turn. A classifier has no rows."""
    scores: NDArray[np.float32]
    labels: NDArray[np.int32]
    class_names: Sequence[str] = field(repr=False)
    """The model's names, by label."""
    width: int
    height: int
    device: str
    """What ran it: `cuda:N` is the TensorRT engine, and `cpu` the reference executor."""
    keypoints: NDArray[np.float32] | None = None
    """[n, P, 2 or 3]: x, y, and the probability that the point is visible."""
    angles: NDArray[np.float32] | None = None
    """[n]: radians by which each box is turned about its centre, clockwise in the picture."""
    probabilities: NDArray[np.float32] | None = None
    """[C], by label. `filter` leaves it whole."""
    notes: tuple[str, ...] = ()
    """What was left out of the image, such as an animation's other frames."""
    _masks: Masks | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name for each of `labels`."""
        return [self.class_names[label] for label in self.labels]

    @functools.cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """[n, height, width], made on first use. `to_dict` and `draw` do without it."""
        return None if self._masks is None else self._masks.dense()

    @property
    def corners(self) -> NDArray[np.float32] | None:
        """[n, 4, 2]: x, y around each turned box. They may lie outside the picture."""
        if self.angles is None:
            return None
        low, high = self.boxes[:, None, :2], self.boxes[:, None, 2:]
        cos, sin = np.cos(self.angles), np.sin(self.angles)
        turns = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
        return np.asarray((low + high + (_CORNER_SIGNS * (high - low)) @ turns) / 2, np.float32)

    def filter(
        self, *, conf: float | None = None, labels: Iterable[int | str] | int | str | None = None
    ) -> Self:
        """Only the detections or classes that score above `conf` and have one of `labels`: numbers or names."""
        kept = np.ones(len(self), bool) if conf is None else self.scores > conf
        if labels is not None:
            kept &= np.isin(self.labels, labels_of(labels, self.class_names))
        per_row = ["scores", "labels"]
        if self.probabilities is None:
            per_row += ["boxes", "keypoints", "angles", "_masks"]
        parts = {name: part[kept] for name in per_row if (part := getattr(self, name)) is not None}
        return dataclasses.replace(self, **parts)

    def to_dict(self) -> dict[str, Any]:
        """As the HTTP service returns it."""
        about: dict[str, Any] = {"width": self.width, "height": self.height}
        if self.notes:
            about["notes"] = list(self.notes)
        ranked = {"score": _rounded(self.scores, 5), "label": self.labels.tolist(), "name": self.names}
        if self.probabilities is not None:
            classes = _records({key: column[:TOP_CLASSES] for key, column in ranked.items()})
            probabilities = _rounded(self.probabilities, 5)
            return {**about, "detections": [], "classes": classes, "probabilities": probabilities}
        columns = {"box": _rounded(self.boxes, 3), **ranked}
        if self._masks is not None:
            columns["mask"] = self._masks.encoded()
        if self.keypoints is not None:
            columns["keypoints"] = _rounded(self.keypoints, 3)
        if self.angles is not None:
            columns |= {"angle": _rounded(self.angles, 5), "corners": _rounded(self.corners, 3)}
        return {**about, "detections": _records(columns)}

    def draw(self, image: ImageInput) -> Picture:
        """A copy of `image`, as an RGB array, with the result and its captions drawn on it."""
        picture, labels = read_image(image), self.labels.tolist()
        if self._masks is not None:
            picture = tint(picture, self._masks, labels)
        sketch = Sketch(picture)
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]
        if self.probabilities is not None:
            sketch.legend(captions[:TOP_CLASSES], labels[:TOP_CLASSES])
            return sketch.picture()
        corners = self.corners
        for index in reversed(range(len(self))):  # the best ends up on top
            if self.keypoints is not None:
                sketch.pose(self.keypoints[index])
            if corners is None:
                sketch.box(self.boxes[index], captions[index], labels[index])
            else:
                sketch.turned_box(corners[index], captions[index], labels[index])
        return sketch.picture()


def labels_of(classes: Iterable[int | str] | int | str, names: Sequence[str]) -> list[int]:
    """Each class is a name or a label. Text that is both is the name, and a name stands for all that have it."""
    labels = []
    for wanted in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
        found = (
            [label for label, name in enumerate(names) if name == wanted] if isinstance(wanted, str) else []
        )
        found = found or _as_label(wanted, len(names))
        if not found:
            close = difflib.get_close_matches(wanted[:80], names, n=1) if isinstance(wanted, str) else []
            raise InputError(
                f"{wanted!r:.80} is not one of the model's class names, or a label from 0 to {len(names) - 1}."
                + (f" Did you mean {close[0]!r:.80}?" if close else "")
            )
        labels += found
    return labels


def _as_label(wanted: Any, count: int) -> list[int]:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        is_whole = wanted.isdecimal() if isinstance(wanted, str) else wanted == int(wanted)
        if is_whole and 0 <= int(wanted) < count:
            return [int(wanted)]
    return []


def gives_results(manifest: Manifest) -> bool:
    """False for an engine whose outputs are raw tensors."""
    return manifest.letterbox is not None and (manifest.task == "classify" or manifest.options.nms != "none")


def result_of(
    outputs: Mapping[str, NDArray[Any]], index: int, at: Placement, manifest: Manifest, device: str = "cpu"
) -> Result:
    """One item of an engine's batch, in its picture's own pixels."""
    make = functools.partial(
        Result,
        class_names=manifest.names,
        width=at.width,
        height=at.height,
        device=device,
        notes=(_FIRST_FRAME,) if at.first_frame else (),
    )
    if manifest.task == "classify":
        probabilities = outputs["probabilities"][index]
        labels = np.argsort(-probabilities, kind="stable").astype(np.int32)
        no_boxes = np.empty((0, 4), np.float32)
        return make(boxes=no_boxes, scores=probabilities[labels], labels=labels, probabilities=probabilities)
    boxes, scores, labels = unpadded(outputs, index)
    boxes, count = at.restore(boxes, clip=manifest.task != "obb"), len(scores)
    extras: dict[str, Any] = {}
    if manifest.task == "segment":
        coefficients = outputs["mask_coefficients"][index, :count]
        extras["_masks"] = Masks(coefficients, outputs["prototypes"][index], boxes, at)
    elif manifest.task == "pose":
        points = outputs["keypoints"][index, :count]
        extras["keypoints"] = np.concatenate([at.restore(points[..., :2]), points[..., 2:]], axis=2)
    elif manifest.task == "obb":
        extras["angles"] = outputs["angles"][index, :count]
    return make(boxes=boxes, scores=scores, labels=labels, **extras)


def unpadded(
    outputs: Mapping[str, NDArray[Any]], index: int
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Boxes, scores and labels of one item of an engine's batch."""
    count = int(outputs["num_dets"][index, 0])
    return (
        outputs["bboxes"][index, :count],
        outputs["scores"][index, :count],
        outputs["labels"][index, :count],
    )


def _rounded(values: Any, digits: int) -> Any:
    return values.astype(float).round(digits).tolist()


def _records(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
