"""What a model found in one image."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.errors import InputError

if TYPE_CHECKING:
    from trtbuild.core.images.decode import ImageInput, Pixels
    from trtbuild.core.images.runs import Runs
    from trtbuild.core.tasks.task import Task

_CORNER_SIGNS = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)], np.float32)
_OF_VIDEO = ("source", "frame", "time", "dropped")


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """Detections, or a classifier's classes, best first. What belongs to another task is `None`."""

    boxes: NDArray[np.float32]
    """[n, 4]: x1, y1, x2, y2 in the upright image's own pixels, before any turn. A classifier has no rows."""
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
    """[n]: radians by which each box is turned about its centre, clockwise in the image."""
    probabilities: NDArray[np.float32] | None = None
    """[C], by label. `filter` leaves it whole."""
    notes: tuple[str, ...] = ()
    """What was left out of the image, such as an animation's other frames."""
    frame: int | None = None
    """The frame's number in its video, from 0. This and the next four are `None` outside video."""
    time: float | None = None
    """Seconds from the start of the video."""
    source: int | str | None = None
    """Which of the streams the frame came from."""
    dropped: int | None = None
    """How many of that stream's frames have been dropped so far."""
    track_ids: NDArray[np.int64] | None = None
    """[n], when tracking: the same number for an object in every frame, and -1 while it is unconfirmed."""
    _masks: "Runs | None" = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: int | slice | Sequence[int] | NDArray[Any]) -> Self:
        """By a row's number, a slice, several numbers or a boolean array. One row is still a result."""
        chosen: Any = rows if isinstance(rows, slice) else np.asarray(rows)
        if not isinstance(chosen, slice) and not chosen.size:
            chosen = chosen.astype(int)  # an empty list would be floats
        if (taken := np.arange(len(self))[chosen]).ndim > 1:
            raise IndexError("A result has one axis: give a number, a slice, or a flat list or array.")
        return self._taken(np.atleast_1d(taken))

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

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
        """[n, 4, 2]: x, y around each turned box. They may lie outside the image."""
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
        return self._taken(kept)

    def _taken(self, rows: NDArray[Any]) -> Self:
        per_row = {name for task in self._tasks for name in task.per_row}
        per_row |= set() if self.track_ids is None else {"track_ids"}
        return dataclasses.replace(self, **{name: getattr(self, name)[rows] for name in per_row})

    def to_dict(self) -> dict[str, Any]:
        """As the HTTP service returns it."""
        about: dict[str, Any] = {"width": self.width, "height": self.height}
        about |= {name: value for name in _OF_VIDEO if (value := getattr(self, name)) is not None}
        if self.notes:
            about["notes"] = list(self.notes)
        columns = {key: column for task in self._tasks for key, column in task.columns(self).items()}
        if self.track_ids is not None:
            columns["track_id"] = self.track_ids.tolist()
        return about | self._tasks[-1].describe(self, columns)

    @classmethod
    def from_dict(
        cls, record: Mapping[str, Any], class_names: Sequence[str] | None = None, device: str = "unknown"
    ) -> Self:
        """The reverse of `to_dict`. Without `class_names`, a class that has no row is named by its label."""
        from trtbuild.core.tasks.records import fields_of

        return cls(device=device, **fields_of(record, class_names))

    def to_coco(
        self, image_id: int | str, category_ids: Sequence[int] | Mapping[int, int] | None = None
    ) -> list[dict[str, Any]]:
        """Entries of a COCO results file. `category_ids` are by label, and default to the labels."""
        from trtbuild.core.tasks.exports import coco_annotations

        return coco_annotations(self, image_id, category_ids)

    def to_yolo(self, *, scores: bool = False) -> str:
        """The text of a YOLO label file. With `scores`, each line ends in its score."""
        from trtbuild.core.tasks.exports import yolo_lines

        return yolo_lines(self, bool(scores))

    def to_supervision(self) -> Any:
        """A `supervision.Detections`. That package is installed separately."""
        from trtbuild.core.tasks.exports import supervision_detections

        return supervision_detections(self)

    def crops(self, image: "ImageInput") -> "list[Pixels]":
        """An RGB array for each box, cut from `image`. A rotated box comes out level."""
        from trtbuild.core.images.decode import read_image
        from trtbuild.core.tasks.exports import crops

        return crops(self, read_image(image))

    def draw(self, image: "ImageInput") -> "Pixels":
        """A copy of `image`, as an RGB array, with the result and its captions drawn on it."""
        from trtbuild.core.images.decode import read_image
        from trtbuild.core.images.draw import Sketch

        sketch = Sketch(self._tasks[0].backdrop(self, read_image(image)))
        for task in self._tasks:
            task.draw(self, sketch)
        return sketch.image()

    @functools.cached_property
    def _tasks(self) -> "list[Task]":
        """By the fields that are set, because a program may make or add to a result."""
        from trtbuild.core.tasks import TASKS

        own = [task for task in TASKS.values() if getattr(self, task.field, None) is not None]
        return own or [TASKS["detect"]]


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
