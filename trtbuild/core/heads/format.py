"""`HeadFormat`: how one family of ONNX models takes images, and what its outputs mean.

A format decodes by adding ONNX nodes, so TensorRT and ONNX Runtime run the same arithmetic.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from trtbuild.core.errors import InputError

Tensor: TypeAlias = Any
"""A value in an ONNX graph."""
_INT32 = 6  # ONNX's number for the type
IMAGENET = {"mean": (0.485, 0.456, 0.406), "deviation": (0.229, 0.224, 0.225)}
_ROUNDING = 0.01


class Write(Protocol):
    """Adds a node to the model and returns its result, as in `write("Add", x, 1.0)`."""

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> Tensor: ...

    def part(self, x: Tensor, axis: int, start: int, end: int = ...) -> Tensor: ...

    def as_float(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class RawOutputs:
    """What a format is shown of a model, to recognise its layout."""

    shapes: Mapping[str, tuple[int, ...]]
    """By name, for an input of `size`."""
    size: tuple[int, int]
    ops: Collection[str]
    """Every type of node in the model."""
    widest_step: int
    """The largest stride of a convolution. A vision transformer's patches have more than 2."""
    labels: int
    """How many classes the model chooses among, if its graph shows that it gives labels; otherwise 0."""
    run: Callable[[], Mapping[str, NDArray[Any]]]
    """The outputs for a drawn image. The model runs at the first call."""
    parts: Mapping[str, int]
    """For each output, how many tensors its last node concatenates; otherwise 1."""
    classes: int
    """How many class names there are, or 0 if none is known."""
    extra: str | None
    """What the file says that each box has after its scores, in `extra_columns` columns."""
    extra_columns: int
    corners: bool
    """The file says that its boxes are corners."""
    has_metadata: bool
    """Its exporter described it, so it has that exporter's layout."""

    @property
    def tables(self) -> dict[str, tuple[int, ...]]:
        """The outputs that have three axes, as rows of candidates do."""
        return {name: shape for name, shape in self.shapes.items() if len(shape) == 3}


class Adapter(BaseModel):
    """Where a detector's own outputs keep their boxes and scores, as recognised and as a manifest records it.

    A row is a box, the objectness if it has one, the classes' scores, and then any extra.
    """

    model_config = ConfigDict(frozen=True)

    output: str
    classes: int
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    """What makes probabilities of the scores. A softmax has a last class that means no object."""
    box_output: str | None = None
    """The boxes, if the rows hold only scores."""
    label_output: str | None = None
    """The labels, if the rows hold only their scores."""
    prototypes: str | None = None
    transposed: bool = False
    """The output is [batch, columns, rows]."""
    corners: bool = False
    """Otherwise a box is its centre, width and height."""
    relative: bool = False
    """Boxes are shares of the input's size, not pixels."""
    strides: tuple[int, ...] = ()
    """YOLOX's levels, if a box is still an offset from its cell and the logarithm of its size, in strides."""
    objectness: bool = False
    ranked: bool = False
    """Each row has one score and a label in place of the classes' scores."""
    overlapping: bool = False
    """It is `ranked` and yet has a row for every anchor, so it needs NMS."""

    @property
    def score_columns(self) -> int:
        """How many columns lie between a row's box and its extra."""
        return 2 if self.ranked else self.objectness + self.classes + (self.activation == "softmax")

    def table(self, outputs: RawOutputs) -> NDArray[Any]:
        """The rows that the model gives for a drawn image, without any that only pad."""
        parts = [outputs.run()[name][0] for name in (self.box_output, self.output, self.label_output) if name]
        rows = np.column_stack([part.T if self.transposed else part for part in parts]).astype(np.float32)
        return np.asarray(rows[rows.any(axis=1)] if rows.any() else rows)


class RawRows(NamedTuple):
    """A detector's own tensors, in FP32, as [batch, rows, columns]."""

    boxes: Tensor
    rest: Tensor
    """The columns after the box."""
    size: tuple[int, int]
    """The input's height and width at the opt profile."""


class HeadFormat(ABC):
    """Subclass `DetectorFormat` or `OutputFormat`, and list it in `HEAD_FORMATS`."""

    name: str
    task: str
    """A key of `TASKS`."""
    layout: str
    """Its outputs in words, for the message about a model that does not fit."""
    preprocessing: ClassVar[Mapping[str, Any]]
    """Its own tool's, as fields of `Preprocess`, for a file that does not state them."""
    thresholds: ClassVar[Mapping[str, Any]] = {}
    """Its own tool's `conf`, `iou`, `max_det` and `agnostic`, where they differ from the options' defaults."""
    fp32_convolutions = False
    """FP16 convolutions harm its answers, so they stay in FP32."""


class OutputFormat(HeadFormat):
    """A head that gives one tensor for each image. The engine gains an output in the form that its task reads."""

    output: str
    is_map = False

    def chosen(self, outputs: list[str]) -> str | None:
        """Which of the model's own outputs it reads, if that is clear."""
        return outputs[0] if len(outputs) == 1 else None

    @abstractmethod
    def finish(self, write: Write, raw: Tensor, last_op: str, sigmoid: bool) -> tuple[Tensor, str]:
        """`output` from the model's own, which `last_op` made, and what was done in words.

        `sigmoid` says that the classes do not exclude each other.
        """

    @abstractmethod
    def count_classes(
        self, shapes: Mapping[str, tuple[int, ...]], last_op: str, size: tuple[int, int]
    ) -> int | None:
        """`None` if the engine's outputs, for an input of `size`, do not have this layout."""


class DetectorFormat(HeadFormat):
    """A head that gives rows of candidates. The selection kernel chooses among them."""

    task = "detect"
    extra: str | None = None
    """What each box has after its scores, in a file that does not say."""
    end_to_end = False
    """It gives one box for each object, and so needs no NMS."""
    multi_label = True
    """Where there is no NMS, a box is reported once for each class that passes."""
    may_have_nms = False
    """Ultralytics can export it with NMS in the graph, which is cut off."""

    @abstractmethod
    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        """Where the boxes and scores are, or `None` if the outputs do not have this layout."""

    def faults(self, outputs: RawOutputs, adapter: Adapter) -> Iterator[str]:
        """Why a model cannot have this head, though its shapes fit. Each completes "This model has"."""
        rows = adapter.table(outputs)
        boxes, scores = rows[:, :4], rows[:, 4 : 5 if adapter.ranked else 4 + adapter.score_columns]
        if adapter.activation == "none" and not _within(scores, -_ROUNDING, 1 + _ROUNDING):
            yield f"scores {_span(scores)}, which are not probabilities"
        if adapter.relative and not _within(boxes, -1, 2):
            yield f"boxes {_span(boxes)}, which are not shares of the input"
        in_pixels = not (adapter.relative or adapter.strides)
        if in_pixels and boxes.any() and boxes.max() < min(outputs.size) / 8:
            yield f"boxes {_span(boxes)}, which are not the input's pixels"
        if adapter.ranked and not _within(rows[:, 5], -1, adapter.classes - 1):
            yield f"labels {_span(rows[:, 5])}, for {adapter.classes} classes"

    def colours(self, outputs: RawOutputs) -> Mapping[str, Any] | None:
        """Where this file's fields differ from `preprocessing`. `None` if only its user can know `mean` and `std`."""
        return {}

    def boxes(self, write: Write, rows: RawRows, adapter: Adapter) -> Tensor:
        """Each row's x1, y1, x2, y2: in the input's pixels, or as shares of it if `adapter.relative`."""
        if adapter.corners:
            return rows.boxes
        return corners(write, write.part(rows.boxes, 2, 0, 2), write.part(rows.boxes, 2, 2))

    def scores(self, write: Write, rows: RawRows, adapter: Adapter) -> Tensor:
        """Each row's probability of each class."""
        if adapter.ranked:  # Equal takes no floats before opset 11
            labels = write("Cast", write.part(rows.rest, 2, 1, 2), to=_INT32)
            chosen = write("Equal", labels, np.arange(adapter.classes, dtype=np.int32).reshape(1, 1, -1))
            return write("Mul", write.part(rows.rest, 2, 0, 1), write.as_float(chosen))
        scores = write.part(rows.rest, 2, 0, adapter.score_columns)
        if adapter.activation == "softmax":
            return write.part(write("Softmax", scores, axis=2), 2, 0, adapter.classes)
        if adapter.activation == "sigmoid":
            scores = write("Sigmoid", scores)
        if adapter.objectness:
            scores = write("Mul", write.part(scores, 2, 0, 1), write.part(scores, 2, 1))
        return scores


def corners(write: Write, centres: Tensor, sides: Tensor) -> Tensor:
    half = write("Mul", sides, 0.5)
    return write("Concat", write("Sub", centres, half), write("Add", centres, half), axis=2)


def one_table(outputs: RawOutputs, *, objectness: bool = False, rows_last: bool = False) -> Adapter | None:
    """Recognise one output in which each row has a box, its scores and any extra. The rows may be either axis.

    `rows_last` decides when both axes would fit.
    """
    if len(outputs.tables) != 1:
        return None
    ((name, (_, *sides)),) = outputs.tables.items()
    others = 4 + objectness + outputs.extra_columns
    if sides[1] == 6 + outputs.extra_columns and _ends_in_labels(outputs, name, objectness):
        chosen = "TopK" in outputs.ops
        # Ultralytics' head gives corners once it has chosen its rows, unless they are rotated.
        are_corners = outputs.corners or (chosen and outputs.extra != "angles")
        if not (chosen or outputs.has_metadata):
            are_corners = are_ordered(outputs.run()[name][0])
        return Adapter(
            output=name,
            classes=count_labels(outputs),
            ranked=True,
            overlapping=not chosen,
            corners=are_corners,
        )
    classes = outputs.classes or min(sides) - others
    if classes < 1 or others + classes not in sides:
        return None
    transposed = sides[0] == others + classes and (rows_last or sides[0] != sides[1])
    return Adapter(
        output=name, classes=classes, transposed=transposed, corners=outputs.corners, objectness=objectness
    )


def count_labels(outputs: RawOutputs) -> int:
    if not (classes := outputs.classes or outputs.labels):
        raise InputError(
            "This head gives labels, and not a score for each class. Give names, to say how many."
        )
    return classes


def are_ordered(rows: NDArray[Any]) -> bool:
    """Whether the boxes are corners. A centre and a size seldom come in that order."""
    boxes = rows[rows[:, :4].any(axis=1)]
    return bool((boxes[:, 2:4] >= boxes[:, :2]).all(axis=1).sum() >= 0.75 * len(boxes))


def _ends_in_labels(outputs: RawOutputs, name: str, objectness: bool) -> bool:
    """A score and a label are as wide as two scores, which are joined to the boxes as one part."""
    if outputs.parts[name] > 2 and (outputs.labels or ("TopK" in outputs.ops and not objectness)):
        return True
    if outputs.has_metadata:
        return False
    last = outputs.run()[name][0, :, 5]
    are_scores = last.max() <= 1 and outputs.classes in (0, 2 - objectness)
    return bool((last == last.round()).all() and not are_scores)


def _within(values: NDArray[Any], low: float, high: float) -> bool:
    return bool(((low <= values) & (values <= high)).all())


def _span(values: NDArray[Any]) -> str:
    return f"from {values.min():.3g} to {values.max():.3g}"
