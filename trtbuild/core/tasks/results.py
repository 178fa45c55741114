"""What a model found in one image."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ..aliases import explains_attributes
from ..errors import InputError
from .fields import BOXES, IMAGE_FIELDS, RANKING, TRACK_IDS, Column, rows_of
from .table import TASK_FIELDS, TASKS
from .task import Task

if TYPE_CHECKING:
    from ..images.decode import ImageInput, Pixels
    from ..images.runs import Runs

    _TaskFields = object
else:
    _STORED = [(x.name, Any, None) for x in TASK_FIELDS if not x.derived]
    _TaskFields = dataclasses.make_dataclass("_TaskFields", _STORED, frozen=True, eq=False, kw_only=True)

_CORNER_SIGNS = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)], np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseResult(_TaskFields):
    """The fields that the library's `Result` and the client's share.

    It inherits one for each that a task declares. Naming one again here only tells editors its type.
    """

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
    semantic_mask: NDArray[np.uint8 | np.uint16] | None = None
    """[height, width]: each pixel's label."""
    depth: NDArray[np.float32] | None = None
    """[height, width], in the model's own unit."""
    embedding: NDArray[np.float32] | None = None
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
    secondary: list[Self | None] | None = None
    """With a secondary model: its result on each row's crop, or `None` for a row outside `secondary_classes`."""
    _masks: Runs | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __bool__(self) -> bool:
        """Whether it holds anything. A depth or an embedding has no rows, and is still an answer."""
        rowless = (x for x in TASKS.values() if x.fields and not (x.has_boxes or x.has_classes))
        return len(self) > 0 or any(getattr(self, x.fields[0].name) is not None for x in rowless)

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


@explains_attributes(
    plot="result.draw(image), which takes and returns RGB",
    orig_img="your own image, or model.stream(source, with_frames=True)",
    orig_shape="result.height and result.width",
    probs="result.probabilities",
    obb="result.corners",
)
@dataclass(frozen=True, eq=False, kw_only=True)
class Result(BaseResult):
    """Detections, or a classifier's classes, best first. What belongs to another task is `None`."""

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

    def filter(
        self, *, conf: float | None = None, labels: Iterable[int | str] | int | str | None = None
    ) -> Self:
        """Only the detections or classes that score above `conf` and have one of `labels`: numbers or names."""
        kept = np.ones(len(self), bool) if conf is None else self.scores > conf
        if labels is not None:
            kept &= np.isin(self.labels, labels_of(labels, self.class_names))
        return self._taken(kept)

    def _taken(self, rows: NDArray[Any]) -> Self:
        cut = {x.name: getattr(self, x.name)[rows] for x in self._columns() if not x.derived}
        if self.secondary is not None:
            cut["secondary"] = [self.secondary[row] for row in np.arange(len(self))[rows]]
        return dataclasses.replace(self, **cut)

    def to_dict(self) -> dict[str, Any]:
        """As the HTTP service returns it."""
        record = {x.key: x.to_json(y) for x in IMAGE_FIELDS if (y := getattr(self, x.name)) not in (None, ())}
        task = self._tasks[-1]
        shown = self if task.shown_rows is None else self[: task.shown_rows]
        rows = rows_of({x.key: x.to_json(getattr(shown, x.name)) for x in self._columns()})
        record |= {"detections": [], "classes": rows} if task.has_classes else {"detections": rows}
        for x in TASK_FIELDS:
            if not isinstance(x, Column) and (value := getattr(self, x.name)) is not None:
                record[x.key] = x.to_json(value)
        if self.secondary is not None:
            record["secondary"] = [None if x is None else x.to_dict() for x in self.secondary]
        return record

    @classmethod
    def from_dict(
        cls, record: Mapping[str, Any], class_names: Sequence[str] | None = None, device: str = "unknown"
    ) -> Self:
        """The reverse of `to_dict`. Without `class_names`, a class that has no row is named by its label."""
        from .records import fields_of

        return cls(device=device, **fields_of(record, lambda x: cls.from_dict(x, None, device), class_names))

    def to_coco(
        self, image_id: int | str, category_ids: Sequence[int] | Mapping[int, int] | None = None
    ) -> list[dict[str, Any]]:
        """Entries of a COCO results file. `category_ids` are by label, and default to the labels."""
        from .exports import coco_annotations

        return coco_annotations(self, image_id, category_ids)

    def to_yolo(self, *, scores: bool = False) -> str:
        """The text of a YOLO label file. With `scores`, each line ends in its score."""
        from .exports import yolo_lines

        return yolo_lines(self, bool(scores))

    def to_supervision(self) -> Any:
        """A `supervision.Detections`. That package is installed separately."""
        from .exports import supervision_detections

        return supervision_detections(self)

    def crops(self, image: ImageInput) -> list[Pixels]:
        """An RGB array for each box, cut from `image`. A rotated box comes out level."""
        from ..images.decode import read_image
        from .exports import crops

        return crops(self, read_image(image))

    def draw(self, image: ImageInput) -> Pixels:
        """A copy of `image`, as an RGB array, with the result and its captions drawn on it."""
        from ..images.decode import read_image
        from ..images.draw import Sketch

        sketch = Sketch(self._tasks[0].backdrop(self, read_image(image)))
        for task in self._tasks:
            task.draw(self, sketch)
        return sketch.image()

    @functools.cached_property
    def _tasks(self) -> list[Task]:
        """The tasks whose fields are set. There may be several, because a program may add to a result."""
        own = [x for x in TASKS.values() if x.fields and getattr(self, x.fields[0].name) is not None]
        return own or [TASKS["detect"]]

    def _columns(self) -> list[Column]:
        """The fields that have a value for each of this result's rows, in the JSON's order."""
        columns = [BOXES, *RANKING] if self._tasks[-1].has_boxes else [*RANKING]
        columns += [x for task in self._tasks for x in task.fields if isinstance(x, Column)]
        return columns if self.track_ids is None else [*columns, TRACK_IDS]


def labels_of(classes: Iterable[int | str] | int | str, names: Sequence[str]) -> list[int]:
    """The labels of classes given by name or label. Text that could be either is a name, which several may share."""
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
